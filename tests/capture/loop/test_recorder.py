"""The step machine in loops as people write them."""

import gc
import math
import subprocess
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from nets import Net, alarms, assert_matches, batch, he, loss_of, mlp, reference, sgd, train, watched
from torch import nn
from torch.nn.utils import parametrizations, prune

import initwatch


def series(watcher):
    [run] = initwatch.read(watcher.log_dir).values()
    return run.steps


@pytest.mark.parametrize("divides", [True, False])
@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("scale", [None, 64.0])
def test_every_steps_loss_and_rate_are_the_users(divides, micro_batches, scale):
    model, expected = mlp(3), []
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", scale or 1.0, enabled=scale is not None)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    with initwatch.watch(model, optimizer) as watcher:
        for step in range(7):
            optimizer.zero_grad()
            losses = [loss_of(model, batch(10 * step + part)) for part in range(micro_batches)]
            for loss in losses:
                scaler.scale(loss / micro_batches if divides else loss).backward()
            scaler.step(optimizer)
            scaler.update()
            expected += [step, sum(losses).item() / micro_batches, schedule.get_last_lr()[0]]
            schedule.step()
    assert [row[key] for row in series(watcher) for key in ("step", "loss", "learning_rate")] == pytest.approx(expected)


def test_no_loss_is_quoted_where_there_is_none():
    model = mlp(3)
    with initwatch.watch(model) as watcher:
        model(batch()[0]).backward(torch.ones(32, 5))
    assert [row["loss"] for row in series(watcher)] == [None] and watcher.report().ok


@pytest.mark.parametrize("tower", range(3))
def test_a_nan_in_the_gradient_of_any_branch_is_seen_at_once(tower):
    def forward(m, x, spoilt):
        hidden = [first(x) for first in m.firsts]
        hidden[tower] = hidden[tower] + (hidden[tower] * (not spoilt)).square().add(float(not spoilt)).sqrt()
        return sum(last(h) for last, h in zip(m.lasts, hidden, strict=True))

    model = Net(
        forward,
        firsts=nn.ModuleList(nn.Linear(16, 300, bias=False) for _ in range(3)),
        lasts=nn.ModuleList(nn.Linear(300, 5) for _ in range(3)),
    )
    watcher = watched(model, 14, lambda step: F.cross_entropy(model(batch(step)[0], step == 13), batch(step)[1]))
    [finding] = watcher.findings
    assert (finding.step, finding.cause, "sqrt" in finding.message) == (13, "code", True)
    assert "sqrt()" in finding.source_line
    assert watcher.report().step == 13 and watcher.report().layers["firsts.0"].activation_std > 0


@pytest.mark.parametrize(
    "change",
    [
        lambda model: prune.l1_unstructured(model[0], "weight", 0.3),
        lambda model: parametrizations.weight_norm(model[0]),
        lambda model: model[0].requires_grad_(False),
        lambda model: model.insert(1, nn.LayerNorm(48)),
        lambda model: model.__delitem__(1),
    ],
    ids=["pruned", "weight norm", "frozen", "inserted", "removed"],
)
def test_changes_in_mid_run_are_followed(change):
    model = mlp(3, draw=he)
    optimizer = sgd(model)
    with initwatch.watch(model, optimizer) as watcher:
        train(model, optimizer, 6)
        optimizer.zero_grad()
        change(model)
        optimizer = sgd(model)
        train(model, optimizer, 3)
        assert watcher.report().ok and len(watcher.report().layers) == len(model)
        gradients = [p.grad for name, p in model[0].named_parameters() if "weight" in name and p.grad is not None]
        wanted = torch.cat([g.flatten() for g in gradients]).norm().item() if gradients else None
        assert watcher.report().layers["0"].weight_grad_norm == (wanted and pytest.approx(wanted, rel=1e-3))
        train(model, optimizer, 3, lambda step: (batch()[0] * (math.nan if step == 1 else 1), batch()[1]))
    assert [(f.cause, f.step) for f in watcher.findings] == [("data", 10)]


def test_a_new_optimizer_takes_over():
    model = mlp(3, draw=he)
    first = sgd(model)
    with initwatch.watch(model, first) as watcher:
        train(model, first, 5)
        train(model, torch.optim.Adam(model.parameters(), 0.002), 4)
    assert (watcher.report().step, series(watcher)[-1]["learning_rate"]) == (8, pytest.approx(0.002))
    assert watcher.findings == []


class Wrapper(torch.optim.Optimizer):
    """Like Lookahead and PostLocalSGD, it never calls `Optimizer.__init__`."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups
        self.step, self.zero_grad = inner.step, inner.zero_grad


class CallsItsBase(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("make", [lambda model: Wrapper(sgd(model)), lambda model: CallsItsBase(model.parameters())])
def test_optimizers_around_others_count_once(make):
    model = mlp(3, draw=he)
    sgd(model)
    watcher = watched(model, 9, optimizer=make(model))
    assert (watcher.steps_seen, watcher.report().ok) == (9, True)


@pytest.mark.parametrize("is_given", [False, True])
def test_optimizers_that_step_during_the_backward_pass(is_given):
    model = mlp(3, draw=he)
    optimizers = {parameter: torch.optim.Adam([parameter]) for parameter in model.parameters()}
    expected = reference(model, loss_of)
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step() or optimizers[p].zero_grad())
    with initwatch.watch(model, list(optimizers.values()) if is_given else None) as watcher:
        loss_of(model).backward()
        assert_matches(watcher.report().layers, expected)
        for step in range(8):
            loss_of(model, batch(step)).backward()
    assert (watcher.steps_seen, watcher.findings) == (9, [])


def assign(model, loss):
    for parameter, gradient in zip(model.parameters(), torch.autograd.grad(loss, [*model.parameters()]), strict=True):
        parameter.grad = gradient


def clear_through_data(model, loss):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.zero_()
    loss.backward()


@pytest.mark.parametrize("make_gradients", [assign, clear_through_data])
def test_other_ways_to_make_gradients(make_gradients):
    model = mlp(3, draw=he)
    optimizer = sgd(model)
    with initwatch.watch(model, optimizer) as watcher:
        for step in range(9):
            make_gradients(model, loss_of(model, batch(step)))
            optimizer.step()
    assert watcher.findings == []
    assert watcher.report().layers["0"].weight_grad_norm == pytest.approx(model[0].weight.grad.norm().item(), 1e-3)


def test_each_optimizer_has_its_own_scaler_and_autocast_is_inside():
    def in_float16(m, x):
        with torch.autocast("cpu", torch.float16):
            return m.body(x).float()

    networks = {name: Net(in_float16, body=mlp(2, draw=he)) for name in ("a", "b")}
    optimizers = [sgd(network) for network in networks.values()]
    with initwatch.watch(networks, optimizers) as watcher:
        for network, optimizer, scale in zip(networks.values(), optimizers, (512.0, 8.0), strict=True):
            scaler = torch.amp.GradScaler("cpu", scale)
            scaler.scale(loss_of(network)).backward()
            scaler.step(optimizer)
    for name, network in networks.items():
        stats = watcher.report().layers[f"{name}.body.0"]
        assert stats.weight_grad_norm == pytest.approx(network.body[0].weight.grad.norm().item(), 1e-2)
        assert 0.01 < stats.grad_norm < 1


def test_a_step_that_raises_leaves_it_watching():
    model = mlp(3, draw=he)
    optimizer = sgd(model)
    with initwatch.watch(model, optimizer) as watcher:
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        train(model, optimizer, 5)
    assert watcher.report().step == 4


def test_another_threads_calls_are_not_mixed_in():
    def elsewhere(module, args, output):
        if threading.current_thread() is threading.main_thread():
            jobs = [
                lambda: model(batch()[0] * 1e3),
                lambda: watched(mlp(20), 2),
                lambda: initwatch.check(mlp(2), batch()[0]),
            ]
            for job in jobs:
                thread = threading.Thread(target=job)
                thread.start(), thread.join()

    model = mlp(3, draw=he)
    expected = reference(model, loss_of)
    model[1].register_forward_hook(elsewhere)
    report = watched(model, 1).report()
    assert_matches(report.layers, expected)
    assert report.ok


@pytest.mark.parametrize("steps", [0, 3, 4])
@pytest.mark.parametrize("is_closed", [False, True])
def test_a_watcher_keeps_no_model_alive(steps, is_closed):
    def keeps_its_output(m, x):
        m.latest = m.body(x)
        return m.latest

    model = Net(keeps_its_output, body=mlp(2))
    optimizer = sgd(model)
    watcher = initwatch.watch(model, optimizer)
    train(model, optimizer, steps)
    if is_closed:
        watcher.close()
    alive = weakref.ref(model)
    del model, optimizer
    gc.collect()
    assert alive() is None and watcher.closed and watcher.steps_seen == steps


@pytest.mark.parametrize(("has_backward", "megabytes"), [(True, 12), (False, 44)])
def test_a_step_holds_a_bounded_amount_of_inputs(has_backward, megabytes):
    model, inputs, outputs = nn.Sequential(nn.AdaptiveAvgPool1d(16), mlp(2)), [], []
    with initwatch.watch(model, sgd(model)):
        for _ in range(24):
            x = torch.randn(128, 8192)
            inputs.append(weakref.ref(x))
            outputs.append(model(x).sum())
            if has_backward:
                outputs.pop().backward()
        assert sum(kept() is not None for kept in inputs) * 4 <= megabytes


@pytest.mark.parametrize("direction", [1, -1])
def test_a_step_holds_only_the_targets_of_its_worst_and_its_last_batch(direction):
    model, targets = nn.Linear(4, 4), []
    with initwatch.watch(model, sgd(model)):
        for size in range(10, 30)[::direction]:
            y = torch.full((8, 4), float(size))
            targets.append(weakref.ref(y))
            nn.functional.mse_loss(model(torch.randn(8, 4)), y).backward()
        assert [index for index, kept in enumerate(targets) if kept() is not None] == (
            [19] if direction > 0 else [0, 19]
        )


def test_a_very_long_graph_is_freed_and_an_open_watcher_closes_at_exit():
    script = """
import torch, initwatch
cell = torch.nn.Linear(2, 2)
initwatch.watch(cell, log_dir="run", every=1)
for calls in (1, 50_000):
    x = torch.ones(1, 2)
    for _ in range(calls):
        x = cell(x)
    x.sum().backward()
    del x
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "watched 2 steps" in done.stderr


def test_unread_outputs_are_not_called_sound():
    model = Net(lambda m, x: torch.vmap(m.body)(x), body=mlp(3))
    for report in (initwatch.check(model, batch()[0]), watched(model, 2).report()):
        assert not report and not alarms(report.findings) and "could not be read" in report.notes[0]


def test_a_replica_uses_its_own_weights():
    model = nn.Linear(16, 5)
    with initwatch.watch(model):
        replica = model._replicate_for_data_parallel()
        replica.weight, replica.bias = torch.zeros(5, 16), None
        assert not replica(batch()[0]).any()


def test_repeated_blocks_are_measured_beside_the_layers():
    blocks = [Net(lambda m, x: x + m.inner(x), inner=nn.Linear(16, 16)) for _ in range(2)]
    model = nn.Sequential(*blocks, nn.Linear(16, 5))
    wanted = blocks[0](batch()[0]).std().item()
    report = watched(model, 1).report()
    assert list(report.layers) == ["0.inner", "1.inner", "2"]
    assert list(report.blocks) == ["0", "1"] and report.blocks["0"].activation_std == pytest.approx(wanted, 1e-3)


def test_a_unit_is_dead_only_if_no_accumulated_batch_wakes_it():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.ReLU(), nn.Linear(4, 2))
    nn.init.eye_(model[0].weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with initwatch.watch(model, optimizer) as watcher:
        for _ in range(2):
            optimizer.zero_grad()
            for unit in range(3):
                model(2 * torch.eye(4)[[unit, unit]] - 1).square().mean().backward()
            optimizer.step()
    assert watcher.report().layers["1"].dead_fraction == 0.25
