"""What people do with a model while it is being watched."""

import copy
import io
from functools import partial

import pytest
import torch
from setups import harness
from setups.harness import Net, Run, assert_works, batch, plain_step, sgd
from torch.optim.swa_utils import AveragedModel

import initwatch


def loop(interlude):
    """`interlude(model)` runs before each step, and between its backward pass and its update."""

    def train(run):
        optimizer = sgd(run.model)
        with run.watch(run.model, optimizer):
            for data in run.batches():
                with torch.random.fork_rng():
                    interlude(run.model)
                optimizer.zero_grad()
                harness.plain_backward(run.model, data)
                with torch.random.fork_rng():
                    interlude(run.model)
                optimizer.step()

    return train


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    assert b"initwatch" not in file.getvalue()
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, AveragedModel, saved_and_loaded])
def test_a_copy_is_not_watched(duplicate):
    def train_a_copy(model):
        twin = duplicate(model)
        harness.assert_detached(twin)
        harness.plain_backward(twin, batch(99))

    assert_works(loop(train_a_copy))


EXPORTS = {
    "export": lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    "strict-export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "script": lambda model, x: torch.jit.script(model),
    "trace": lambda model, x: torch.jit.trace(model, x),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", EXPORTS)
def test_export(kind):
    def export(model):
        x = batch(99)[0]
        exported = EXPORTS[kind](model, x)
        with torch.no_grad():
            torch.testing.assert_close(exported(x), model(x))

    def train(run):
        optimizer = sgd(run.model)
        with run.watch(run.model, optimizer):
            for step, data in enumerate(run.batches()):
                if step in (0, 4):
                    export(run.model)
                plain_step(run.model, optimizer, data)

    assert_works(train, harness.sequential)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_evaluation_is_not_recorded(mode):
    def evaluate(model):
        with mode():
            model.eval()(batch(99)[0] * 100)
        model.train()

    assert_works(loop(evaluate))


def test_check_inside_a_watch():
    reports = []
    assert_works(loop(lambda model: reports.append(initwatch.check(model, partial(harness.loss_of, model, batch(9))))))
    assert (reports[0].ok, reports[-1].ok) == (True, False)


@pytest.mark.parametrize("first_to_close", [0, 1])
def test_two_watchers_on_one_model(first_to_close):
    def train(run):
        optimizer = sgd(run.model)
        make_other = partial(initwatch.watch, run.model, optimizer, log_dir="other", every=1)
        other = make_other() if run.watched and first_to_close == 0 else None
        with run.watch(run.model, optimizer):
            other = make_other() if run.watched and first_to_close == 1 else other
            for step, data in enumerate(run.batches()):
                plain_step(run.model, optimizer, data)
                if other and step == 2:
                    other.close()
                    assert other.report() == run.watcher.report()
        harness.assert_detached(run.model, optimizer)

    assert_works(train)


def test_two_watchers_on_two_models():
    healthy, faulty = Run(harness.batchwise_net), Run(harness.batchwise_net, faulty=True)
    first, second = sgd(healthy.model), sgd(faulty.model)
    with healthy.watch(healthy.model, first), faulty.watch(faulty.model, second):
        for data in healthy.batches():
            first.zero_grad(), second.zero_grad()
            (harness.loss_of(healthy.model, data) + harness.loss_of(faulty.model, data)).backward()
            first.step(), second.step()
    harness.assert_silent(healthy.watcher)
    harness.assert_step_figures(healthy, 4, harness.batchwise_net)
    harness.assert_init_fault(faulty.watcher)


def test_deepspeed_is_refused_once(caplog):
    class DeepSpeedEngine(Net):
        """DeepSpeed is known by this name, and its optimizers are not torch's."""

    model = DeepSpeedEngine()
    with initwatch.watch(model, object()) as watcher:
        harness.assert_detached(model)
        plain_step(model, sgd(model), batch(0))
    assert not watcher.report().ok
    assert len(watcher.report().notes) == caplog.text.count("DeepSpeed cannot be measured") == 1


def test_resumed_loop_continues_the_log():
    def train(run):
        optimizer = sgd(run.model)
        for steps in (range(3), range(3, 5)):
            with run.watch(run.model, optimizer, start_step=steps.start, every=1):
                for data in run.batches(steps):
                    plain_step(run.model, optimizer, data)

    run = harness.assert_unchanged(train)
    assert harness.logged(run.log_dir).recorded_steps == [0, 1, 2, 3, 4]
    harness.assert_step_figures(run, 3)


def test_resumed_weights_are_not_judged_as_an_initialisation():
    run = Run(Net, faulty=True)
    optimizer = sgd(run.model)
    with run.watch(run.model, optimizer, start_step=1001):
        plain_step(run.model, optimizer, batch(0))
    assert run.watcher.report().step == 1001
    assert [finding for finding in run.watcher.findings if finding.cause == "init"] == []
