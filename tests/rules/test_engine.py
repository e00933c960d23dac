"""The engine, with rules that say what the test tells them to."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from initwatch import Finding, LayerStats, StepRecord
from initwatch.records import Origin
from initwatch.rules.engine import Engine
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import Thresholds


def scripted(name, steps, rank, when="recorded", cause="code", **options):
    """It fires in `steps`, which may give each step's severity."""
    severities = steps if isinstance(steps, dict) else dict.fromkeys(steps, "warning")

    def check(context):
        severity = severities.get(context.record.step)
        return severity and Finding(name, severity, cause, f"Symptom of {name}. Its reason.", (name,))

    return Rule(name, check, when, rank, **options)


def judged(steps, *rules, non_finite=()):
    engine = Engine(SimpleNamespace(active=rules, limits=Thresholds()), is_fresh=True)
    record = StepRecord(0, {"layer": LayerStats()})
    records = (replace(record, step=n, origin=Origin("unknown") if n in non_finite else None) for n in range(steps))
    news = [[finding.rule for finding in engine.judge(own)] for own in records]
    return engine.findings, news


def test_the_lowest_rank_leads_whatever_the_order_of_the_rules():
    symptom = scripted("symptom", [1], Rank.SYMPTOM, cause="unknown", symptom_of="stall")
    [finding], news = judged(2, symptom, scripted("mistake", [0, 1], Rank.MISTAKE))
    [consequence] = finding.consequences
    assert (finding.rule, news) == ("mistake", [["mistake"], []])
    assert (consequence.step, consequence.layers, consequence.cause) == (1, ("symptom",), "code")
    assert consequence.message == "Symptom of symptom."


@pytest.mark.parametrize(("outcome", "leaders"), [("stall", ["slow"]), ("blow-up", ["slow", "later"])])
def test_a_symptom_only_goes_under_a_fault_that_can_lead_to_it(outcome, leaders):
    slow = scripted("slow", [0, 1], Rank.LOOP, leads_to=("stall",))
    findings, _ = judged(2, slow, scripted("later", [1], Rank.SYMPTOM, symptom_of=outcome))
    assert [finding.rule for finding in findings] == leaders


def test_a_suspect_waits_for_a_symptom_and_lasts_as_long():
    suspect = scripted("suspect", range(9), Rank.SUSPECT, "suspect")
    [finding], news = judged(5, suspect, scripted("symptom", [2, 3], Rank.SYMPTOM, symptom_of="stall"))
    assert (finding.rule, finding.step, finding.cleared_step) == ("suspect", 2, 4)
    assert news == [[], [], ["suspect"], [], ["suspect"]]


def test_severity_rises_and_is_announced():
    [finding], news = judged(3, scripted("grows", {0: "info", 1: "warning", 2: "warning"}, Rank.LOOP))
    assert (finding.severity, finding.step, news) == ("warning", 0, [["grows"], ["grows"], []])


def test_an_alarm_does_not_clear_while_the_run_is_failing():
    [finding], _ = judged(4, scripted("fault", [0], Rank.LOOP), non_finite=[1, 2])
    assert finding.cleared_step == 3


def test_an_alarm_that_comes_back_is_reopened_and_each_event_stands_alone():
    event = scripted("event", {1: "info", 2: "info"}, Rank.SYMPTOM, is_event=True)
    findings, news = judged(3, event, scripted("fault", [0, 2], Rank.LOOP))
    assert [(f.rule, f.step, f.is_active) for f in findings] == [
        ("fault", 0, True),
        ("event", 1, True),
        ("event", 2, True),
    ]
    assert news[2] == ["event"]
