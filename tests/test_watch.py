"""The plain-loop interface: steps, announcements, options and bad input."""

import itertools
import logging
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nets import alarms, batch, he, loss_of, mlp, normal, sgd, train, watched
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

import initwatch
from initwatch.capture.loop.schedule import Schedule, is_default_step


def recorded_steps(watcher):
    return [event.step for event in EventAccumulator(watcher.log_dir).Reload().Scalars("initwatch.activation_std/0")]


def footprint(model, optimizer):
    tables = [(sorted(vars(module)), len(module._forward_hooks)) for module in model.modules()]
    registrations = len(nn.modules.module._global_module_registration_hooks)
    hooks = len(_global_optimizer_pre_hooks), len(_global_optimizer_post_hooks)
    patched = torch.autograd._engine_run_backward, torch.amp.GradScaler.step, nn.Module._compiled_call_impl
    return tables, registrations, hooks, patched, torch._C._len_torch_function_stack()


def first_step_by_check(model):
    return initwatch.check(model, lambda: loss_of(model)).findings


@pytest.mark.parametrize("diagnose", [first_step_by_check, lambda model: watched(model, 1).findings])
@pytest.mark.parametrize(
    ("draw", "rule", "direction"),
    [
        (None, "vanishing", "increase-variance"),
        (nn.init.zeros_, "vanishing", "increase-variance"),
        (normal(0.01), "vanishing", "increase-variance"),
        (normal(1.0), "exploding", "decrease-variance"),
    ],
)
def test_a_deep_relu_network_is_told_to_use_he(diagnose, draw, rule, direction):
    [finding] = diagnose(mlp(20, draw=draw))
    assert (finding.rule, finding.cause, finding.step) == (rule, "init", 0)
    assert [advice.action for advice in finding.advice] == ["he", direction]


def test_the_default_schedule_and_every():
    assert recorded_steps(watched(mlp(3), 102, log_dir="a")) == [0, 1, 2, 4, 8, 16, 32, 50, 100]
    assert recorded_steps(watched(mlp(3), 12, every=5, log_dir="b")) == [0, 5, 10]
    assert recorded_steps(watched(mlp(3), 502, start_step=5000, log_dir="c")) == [5000, 5500]


def test_without_an_optimizer_each_backward_pass_is_a_step():
    model = mlp(3)
    with initwatch.watch(model, every=1) as watcher:
        train(model, sgd(model), 4)
    assert recorded_steps(watcher) == [0, 1, 2, 3]


def test_a_sound_start_gets_one_line_and_a_fault_one_announcement(caplog):
    model = mlp(20, draw=he)
    watched(model, 60, optimizer=sgd(model, 0.003))
    opening, closing = caplog.records
    assert {(r.levelno, "\n" in r.message) for r in caplog.records} == {(logging.INFO, False)}
    assert "sound" in opening.message and "watched 60 steps" in closing.message and "No alarm" in closing.message
    caplog.clear()
    watched(mlp(20), 60)
    finding, closing = caplog.records
    assert finding.levelno == logging.WARNING and "kaiming_normal_" in finding.message and "1 alarm" in closing.message


def test_a_finding_that_clears_is_marked(caplog):
    model = mlp(20)
    optimizer = sgd(model, 0.001)
    with initwatch.watch(model, optimizer) as watcher:
        train(model, optimizer, 3)
        initwatch.initialize(model, batch()[0], "he")
        train(model, optimizer, 6)
    assert [(f.rule, f.step, f.cleared_step) for f in watcher.findings] == [("vanishing", 0, 4)]
    assert watcher.report().ok and "cleared at step 4" in caplog.text


def test_a_watcher_that_saw_no_step_says_so(caplog):
    watcher = watched(mlp(3), 0)
    assert not watcher.report().ok and "No training step" in caplog.text and "No training step" in str(watcher.report())


def test_stop_on():
    with pytest.raises(initwatch.TrainingStopped, match="Vanishing") as stop:
        watched(mlp(20), 5, stop_on="warning")
    assert stop.value.finding.step == 0
    assert watched(mlp(20), 5, stop_on="error").report().step == 4


@pytest.mark.parametrize("failing_step", [0, 1, 3, None])
def test_nothing_stays_attached(failing_step):
    model = mlp(3)
    optimizer = sgd(model)
    before = footprint(model, optimizer)

    def data(step):
        x, y = batch(step)
        return x[:, :3] if step == failing_step else x, y

    try:
        with initwatch.watch(model, optimizer):
            train(model, optimizer, 5, data)
        assert failing_step is None
    except RuntimeError as error:
        assert "shapes cannot be multiplied" in str(error)
    assert footprint(model, optimizer) == before


def test_a_fault_of_its_own_detaches_and_leaves_training_going(monkeypatch, caplog):
    model = mlp(3)
    optimizer = sgd(model)
    before = footprint(model, optimizer)
    watcher = initwatch.watch(model, optimizer, every=1)
    train(model, optimizer, 2)
    monkeypatch.setattr("initwatch.capture.stats.summary.statistics", None)
    assert len(train(model, optimizer, 3)) == 3
    assert footprint(model, optimizer)[0] == before[0] and not watcher.report().ok
    assert caplog.text.count("Watching stopped") == 1
    assert "Watching stopped at step 2" in watcher.report().notes[0]


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")
def test_a_full_disk_costs_the_logs_and_not_the_training(tmp_path):
    script = """
import resource, signal, torch, initwatch
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with initwatch.watch(model, optimizer, every=1, log_dir="logs") as watcher:
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    for step in range(400):
        optimizer.zero_grad()
        (model(torch.randn(8, 4)).square().mean() * (float("nan") if step == 390 else 1)).backward()
        optimizer.step()
print(watcher.findings[0].rule, watcher.findings[0].step)
"""
    run = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout == "non-finite 390\n" and run.stderr.count("initwatch: The logs in") == 1
    assert "the start is sound" in run.stderr


def test_include_and_exclude():
    model = nn.Sequential(mlp(2), nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)))
    assert list(watched(model, 2, include="1").report().layers) == ["1.0", "1.1"]
    assert list(initwatch.check(model, batch()[0], exclude=["*.0", "1.*"]).layers) == ["0.1", "0.2"]


def test_a_rule_of_ones_own_and_one_that_raises():
    def loud(record):
        if record.layers["0"].activation_std > 0.1:
            return initwatch.Finding("loud", "warning", "data", "Loud.")

    def broken(record):
        raise KeyError("mine")

    watcher = watched(mlp(3), 5, rules=[broken, loud])
    assert [(finding.rule, finding.step) for finding in watcher.findings] == [("loud", 0)]
    assert watcher.report().step == 4 and "KeyError('mine')" in watcher.report().notes[0]


def test_thresholds_can_be_changed():
    assert not alarms(watched(mlp(5), 1).findings)
    assert alarms(watched(mlp(5), 1, rules=initwatch.Rules(thresholds={"vanishing": 0.5})).findings)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"model": "net"}, TypeError, "model must be"),
        ({"optimizer": "adam"}, TypeError, "optimizer must be"),
        ({"include": "encoder.*"}, ValueError, "include pattern 'encoder.*' matches no layer"),
        ({"exclude": "*"}, ValueError, "no layer"),
        ({"every": 0}, ValueError, "every"),
        ({"every": 2.5}, TypeError, "every"),
        ({"start_step": -1}, ValueError, "start_step"),
        ({"stop_on": "fatal"}, ValueError, "stop_on"),
        ({"scaler": 1024}, TypeError, "scaler"),
        ({"rules": ["vanishing"]}, TypeError, "rules"),
        ({"log_dir": "file/below"}, OSError, "log_dir"),
    ],
)
def test_bad_arguments_raise_at_once(options, error, words, tmp_path):
    (tmp_path / "file").touch()
    model = mlp(3)
    optimizer = sgd(model)
    before = footprint(model, optimizer)
    with pytest.raises(error, match=words):
        initwatch.watch(**{"model": model, "optimizer": optimizer, **options})
    assert footprint(model, optimizer) == before and not (tmp_path / "runs").exists()


@pytest.mark.parametrize("function", [initwatch.check, initwatch.fix, initwatch.initialize])
@pytest.mark.parametrize(
    ("run", "error", "words"),
    [
        (lambda: torch.ones(()), ValueError, "never called the model"),
        ("x", TypeError, "run must"),
        (float, TypeError, "run must"),
    ],
)
def test_a_bad_run_raises(function, run, error, words):
    with pytest.raises(error, match=words):
        function(mlp(3), run)


def test_too_many_layers_are_refused(monkeypatch):
    monkeypatch.setattr("initwatch.capture.model.index.MAX_LAYERS", 4)
    with pytest.raises(ValueError, match="include="):
        initwatch.watch(mlp(5))
    assert watched(mlp(5), 1, include=["0", "2"]).report().ok


def test_example_inputs_in_each_form():
    model, x = nn.Bilinear(3, 3, 2), torch.randn(8, 3)
    by_position, by_keyword = initwatch.check(model, (x, x)), initwatch.check(model, {"input1": x, "input2": x})
    assert by_position.ok and by_position.to_dict() == by_keyword.to_dict()


def test_imports_stay_light():
    script = """
import sys, initwatch
assert "torch" not in sys.modules
initwatch.watch, initwatch.check, initwatch.fix
assert not {"lightning", "pytorch_lightning", "transformers", "plotly"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@given(st.none() | st.integers(1, 700), st.integers(0, 6000) | st.sampled_from([31, 32, 4999, 5000]))
def test_the_next_recorded_step_is_the_schedules(every, step):
    is_recorded = is_default_step if every is None else lambda number: number % every == 0
    assert Schedule(every).next_recorded(step) == next(filter(is_recorded, itertools.count(step + 1)))


def test_a_compiled_model_is_replayed_rarely_after_step_500():
    steps = itertools.accumulate(
        range(4), lambda step, _: Schedule(None).next_recorded(step, is_replayed=True), initial=400
    )
    assert list(steps) == [400, 450, 500, 1000, 1500]
    assert Schedule(50).next_recorded(500, is_replayed=True) == 550
