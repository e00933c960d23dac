"""Mistakes of the loop, the settings and the evaluation are named, and sound loops like them are left alone."""

import copy
import inspect
import linecache
import re
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from rules.loops import MISTAKES, SOUND, batches, clusters, drop, fit, net, norm, start

import initwatch
from initwatch.rules.phrases import number


@pytest.fixture(autouse=True)
def no_earlier_failure(monkeypatch):
    """pytest leaves one there, which reads as a run that was cut short."""
    monkeypatch.delattr("sys.last_value", raising=False)


def alarms_of(program, seed=0):
    watchers = []
    torch.manual_seed(seed)
    with ExitStack() as stack:
        program(lambda *arguments: watchers.append(stack.enter_context(initwatch.watch(*arguments))))
    assert not any("fault of its own" in note for watcher in watchers for note in watcher.report().notes)
    return [finding for watcher in watchers for finding in watcher.findings if finding.is_alarm]


@pytest.mark.parametrize("program", MISTAKES, ids=lambda program: program.__name__)
def test_a_mistake_is_the_one_alarm(program):
    alarms = alarms_of(program)
    assert [alarm.rule for alarm in alarms] == [program.rule]
    assert re.search(program.words, alarms[0].message)
    if "# source" in inspect.getsource(program):
        path, _, line = alarms[0].source.rpartition(":")
        assert "# source" in linecache.getline(path, int(line))


@pytest.mark.parametrize("program", SOUND, ids=lambda program: program.__name__)
def test_a_sound_loop_is_silent(program):
    assert alarms_of(program) == []


@pytest.mark.parametrize(
    ("make", "rule"),
    [
        (lambda: (net(norm(), depth=14).eval(), {}), "eval-mode"),
        (lambda: (net(drop(1.0)), {}), "dropout"),
        (lambda: (net(), {"eps": 10.0}), "epsilon"),
        (lambda: (net(), {"weight_decay": 1.0}), "weight-decay"),
        (lambda: (net(), {"maximize": True}), "gradient-ascent"),
    ],
)
def test_one_batch_shows_it_and_fix_leaves_the_weights_alone(make, rule):
    (model, options), (x, y) = make(), next(batches(1))
    optimizer, before = torch.optim.Adam(model.parameters(), **options), copy.deepcopy(model.state_dict())
    repair = initwatch.fix(model, lambda: F.cross_entropy(model(x), y), optimizer=optimizer)
    assert [finding.rule for finding in repair.before.findings] == [rule]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("is_given", [True, False], ids=["optimizer given", "not given"])
@pytest.mark.parametrize(
    ("kind", "options", "rate"),
    [
        (torch.optim.SGD, {}, 30.0),
        (torch.optim.SGD, {"momentum": 0.9}, 1e-6),
        (torch.optim.Adam, {}, 1.0),
        (torch.optim.RMSprop, {}, 1e-7),
        (torch.optim.Adadelta, {}, 1e-4),
    ],
)
def test_the_suggested_rate_works_at_the_first_try(kind, options, rate, is_given):
    def train(watch, rate, steps):
        model, optimizer = start(watch, kind=kind, lr=rate, **options)
        fit(model, optimizer, steps)
        return F.cross_entropy(model(clusters()[0]), clusters()[1])

    [alarm] = alarms_of(lambda watch: train(lambda model, own: watch(model, own if is_given else None), rate, 40))
    suggested = alarm.evidence["suggested_learning_rate"]
    assert (alarm.cause, number(suggested) in alarm.advice[0].message) == ("learning-rate", True)
    assert train(lambda *_: None, suggested, 150) < 0.3


def test_a_run_that_is_cut_short_in_its_warm_up_is_not_blamed():
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1e-4, total_iters=10_000)
    with pytest.raises(KeyboardInterrupt), initwatch.watch(model, optimizer) as watcher:
        fit(model, optimizer, 160, after_step=scheduler.step)
        raise KeyboardInterrupt
    assert watcher.findings == []
