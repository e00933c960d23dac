"""A fault of initwatch's own, wherever it strikes, stops the watcher and never the run."""

import subprocess
import sys

import pytest
import torch
from nets import batch, bits, he, mlp, sgd, train, watched
from torch import nn

import initwatch
from initwatch.capture.guard import Guard


def test_the_first_fault_trips_it():
    faults = []
    guard = Guard(faults.append)
    assert [guard.run(int, text) for text in ("1", "x", "2", "y")] == [1, None, None, None]
    assert len(faults) == 1
    with pytest.raises(ValueError, match="invalid literal"):
        Guard().run(int, "x")


@pytest.mark.parametrize(
    "victim",
    [
        "capture.model.placement.Placement.place",
        "capture.loop.call_tracker.take_reading",
        "capture.loop.call_tracker.Call",
        "capture.loop.backward_pass.GradientSink.listen",
        "capture.stats.logits.LogitSample.take_gradient",
        "capture.trace.tracer.Tracer.leave",
        "capture.loop.loss.Loss.of",
        "capture.process_hooks.Backward",
        "capture.loop.sentinels.Sentinels.sizes",
        "capture.stats.updates.Updates.after",
        "rules.engine.Engine.judge",
        "logbook.Logbook.add_point",
    ],
)
def test_training_keeps_its_bits(victim, monkeypatch):
    def run(train_it):
        torch.manual_seed(0)
        model = mlp(3, draw=he)
        return train_it(model), bits(model)

    def fail(*args, **kwargs):
        raise KeyError("planted")

    _, expected = run(lambda model: train(model, sgd(model), 5))
    monkeypatch.setattr(f"initwatch.{victim}", fail)
    watcher, got = run(lambda model: watched(model, 5))
    assert got == expected and torch._C._len_torch_function_stack() == 0
    assert not watcher.report().ok and ["planted" in note for note in watcher.report().notes] == [True]
    [logged] = initwatch.read(watcher.log_dir).values()
    assert not logged.report().ok


def test_private_names_that_torch_has_dropped():
    script = """
import torch
del torch._C._current_graph_task_id, torch._C._DisableTorchDispatch, torch._lazy_clone
import initwatch
model = torch.nn.Linear(2, 2)
with initwatch.watch(model) as watcher:
    model(torch.ones(2)).sum().backward()
assert model.bias.grad.all() and not watcher.report().ok and "_current_graph_task_id" in watcher.report().notes[0]
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_deepspeed_behind_accelerates_wrapper_is_refused():
    class DeepSpeedOptimizerWrapper:
        """accelerate's class of this name holds an optimizer that is not torch's."""

    model = nn.Linear(16, 5)
    with initwatch.watch(model, DeepSpeedOptimizerWrapper()) as watcher:
        model(batch()[0]).sum().backward()
    assert "DeepSpeed cannot be measured" in watcher.report().notes[0]
