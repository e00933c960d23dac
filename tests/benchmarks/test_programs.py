"""The benchmark of whole programs: its catalogue, and that each of its marks can pass and fail."""

import linecache
import re
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args

import pytest

from benchmarks.programs import scoring
from benchmarks.programs.catalogue import PROGRAMS
from benchmarks.programs.program import MARKER
from initwatch.findings import Cause

BY_NAME = {program.name: program for program in PROGRAMS}
WRONG_SIGN, MISSING_VALUE = BY_NAME["log_likelihood_without_its_minus"], BY_NAME["one_missing_measurement"]


def missed(marks):
    return {mark.question for mark in marks if not mark.passed and not mark.question.startswith("named:")}


def alarm(**fields):
    usual = {
        "rule": "any",
        "cause": "code",
        "step": 0,
        "message": "Wrong sign.",
        "source": min(WRONG_SIGN.marked_lines),
    }
    return SimpleNamespace(**(usual | fields))


def test_every_program_is_declared_soundly():
    assert len(BY_NAME) == len(PROGRAMS)
    for program in PROGRAMS:
        assert set(program.causes) <= set(get_args(Cause))
        assert bool(program.causes) == (not re.search(program.pattern, ""))
        for source in program.marked_lines:
            path, _, line = source.rpartition(":")
            assert MARKER in linecache.getline(path, int(line))


def test_labels_hold_only_where_training_bears_them_out():
    assert missed(scoring.labels(WRONG_SIGN, 0)) == set()
    assert missed(scoring.labels(replace(WRONG_SIGN, body=lambda trial: 0.1), 0)) == {"the mistake hurts"}
    assert missed(scoring.labels(replace(WRONG_SIGN, body=lambda trial: 1 + trial.bug), 0)) == {
        "learns without a mistake"
    }


@pytest.mark.parametrize(
    ("found", "misses"),
    [
        ([alarm()], set()),
        ([], {"named", "line given"}),
        ([alarm(source="elsewhere.py:1")], {"line given"}),
        ([alarm(message="The loss fell.")], {"named", "line given"}),
        ([alarm(cause="unknown")], {"named", "line given"}),
        ([alarm(cause="init"), alarm()], {"named", "line given", "not sent the wrong way"}),
    ],
)
def test_the_first_alarm_is_marked(found, misses):
    assert missed(scoring.judge(WRONG_SIGN, found)) == misses


@pytest.mark.parametrize(("late", "misses"), [(3, set()), (4, {"named"}), (-4, {"named"})])
def test_a_mid_run_fault_must_be_dated(late, misses):
    found = alarm(cause="data", message="An input is NaN.", step=MISSING_VALUE.step + late)
    assert missed(scoring.judge(MISSING_VALUE, [found])) == misses


def test_a_program_is_watched_with_and_without_its_mistake():
    assert missed(scoring.diagnose(MISSING_VALUE, 0)) == set()
