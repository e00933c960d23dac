"""Runs that start well and go wrong later, in steps that are not recorded."""

import math

import pytest
import torch
import torch.nn.functional as F
from nets import Net, alarms, batch, he, loss_of, mlp, sgd, watched
from torch import nn

import initwatch

STEP = 173


def summary(watcher):
    return [(f.rule, f.cause, f.step) for f in alarms(watcher.report().findings)]


def regression(strike, steps=300, loss=F.mse_loss):
    """`strike(model, optimizer, x, y)` may change any of them in place."""
    model = mlp(3, draw=he)
    optimizer = sgd(model, 0.02)

    def step_loss(step):
        x = batch(step)[0]
        y = x[:, :5].abs()
        if step == STEP:
            with torch.no_grad():
                strike(model, optimizer, x, y)
        return loss(model(x), y)

    return watched(model, steps, step_loss, optimizer)


@pytest.mark.parametrize(
    ("strike", "cause", "words"),
    [
        (lambda model, optimizer, x, y: x.mul_(300), "data", "inputs were"),
        (lambda model, optimizer, x, y: y[3].fill_(-9999), "data", "targets were"),
        (lambda model, optimizer, x, y: optimizer.param_groups[0].update(lr=3.0), "learning-rate", "from 0.02 to 3"),
        (lambda model, optimizer, x, y: model[2].weight.normal_(0, 3), "code", "weights of layer 2"),
    ],
    ids=["inputs", "targets", "rate", "weights"],
)
def test_what_set_the_run_back_is_named_with_its_step(strike, cause, words):
    watcher = regression(strike)
    assert summary(watcher) == [("setback", cause, STEP)]
    assert words in watcher.findings[0].message


def test_a_corrupt_target_in_a_loss_written_by_hand():
    by_hand = regression(lambda model, optimizer, x, y: y[3].fill_(-9999), loss=lambda a, b: ((a - b) ** 2).mean())
    assert summary(by_hand) == [("setback", "data", STEP)]


def test_a_run_that_ends_soon_after_is_still_judged_and_measured():
    report = regression(lambda model, optimizer, x, y: model[4].weight.mul_(-1), STEP + 2).report()
    assert report.ok
    model = mlp(3, draw=he)
    late = watched(model, 130, lambda step: loss_of(model, batch(step)) - (1e7 if step > 110 else 0)).report()
    assert [finding.rule for finding in late.findings] == ["divergence"]
    assert late.step == 129 and late.layers["0"].activation_std > 0


def test_a_spike_that_heals_is_a_note():
    watcher = regression(lambda model, optimizer, x, y: x.mul_(7))
    assert [(f.rule, f.severity, f.step) for f in watcher.findings] == [("spike", "info", STEP)]
    assert watcher.report().ok


@pytest.mark.parametrize(
    ("spoil", "cause", "words"),
    [
        (lambda out, y: F.mse_loss(out, y) + (out - 50).log().mean(), "code", "log in the loss"),
        (lambda out, y: ((out - y * math.nan) ** 2).mean(), "data", "targets"),
        (lambda out, y: F.mse_loss(out, (y * 0).log()), "data", "targets"),
        (lambda out, y: F.mse_loss(out, y + 1e37), "data", "target of 1e37"),
        (lambda out, y: F.cross_entropy(out, torch.full((32,), -100)), "data", "every label"),
    ],
)
def test_a_loss_that_is_not_finite_is_traced_through_its_graph(spoil, cause, words):
    model = mlp(3)
    watcher = watched(
        model, 14, lambda step: (spoil if step == 13 else F.mse_loss)(model(batch(step)[0]), torch.ones(32, 5))
    )
    assert summary(watcher) == [("non-finite", cause, 13)] and words in watcher.findings[0].message


def test_spoilt_running_statistics_are_found_though_the_loop_skipped_the_batch():
    model = nn.Sequential(nn.BatchNorm1d(16), *mlp(2))

    def loss(step):
        if step == 20:
            model(batch()[0] * math.nan)
        return loss_of(model, batch(step))

    [finding] = watched(model, 60, loss).report().findings
    assert finding.rule == "non-finite" and "running_mean for layer 0" in finding.message


def test_an_optimizer_state_that_overflowed_keeps_the_alarm_active():
    model = mlp(3)
    optimizer = torch.optim.Adam(model.parameters())
    watcher = watched(model, 60, lambda step: loss_of(model, batch(step)) * (1e30 if step == 5 else 1), optimizer)
    [finding] = watcher.report().findings
    assert finding.rule == "non-finite" and "exp_avg_sq" in finding.message


@pytest.mark.parametrize("after_backward", [False, True])
@pytest.mark.parametrize(("skipped", "ok"), [(10, True), (40, False)])
def test_a_loop_that_skips_its_nan_batches(after_backward, skipped, ok):
    model = mlp(3)
    optimizer = sgd(model)
    with initwatch.watch(model, optimizer) as watcher:
        for step in range(10 + skipped):
            optimizer.zero_grad()
            loss = loss_of(model, (batch(step)[0] * (1 if step < 10 else math.nan), batch(step)[1]))
            if after_backward or loss.isfinite():
                loss.backward()
            if loss.isfinite():
                optimizer.step()
    assert summary(watcher) == ([] if ok else [("non-finite", "data", 10)])


def test_a_loss_that_never_gets_past_a_constant_prediction():
    model, shares = mlp(2), torch.tensor([0.8, 0.05, 0.05, 0.05, 0.05])
    watcher = watched(model, 201, lambda step: F.cross_entropy(model(batch(step)[0]), shares.multinomial(32, True)))
    [finding] = watcher.findings
    [plateau] = finding.consequences
    assert (finding.rule, plateau.rule) == ("unrelated-targets", "plateau")
    assert plateau.evidence["constant_loss"] == pytest.approx(-(shares * shares.log()).sum().item(), rel=0.15)


def test_two_views_that_collapse_to_one_direction():
    model = mlp(3)

    def loss(step):
        one, other = (model(batch(step)[0] + torch.randn(32, 16)) for _ in range(2))
        return -F.cosine_similarity(one, other).mean()

    watcher = watched(model, 201, loss, torch.optim.Adam(model.parameters(), 3e-3))
    assert [finding.rule for finding in alarms(watcher.findings)] == ["collapse"]


def test_a_nan_batch_is_no_consequence_of_a_slow_start():
    model = mlp(20)
    watcher = watched(
        model, 60, lambda step: loss_of(model, (batch(step)[0] * (math.nan if step == 41 else 1), batch(step)[1]))
    )
    assert summary(watcher) == [("vanishing", "init", 0), ("non-finite", "data", 41)]


def test_an_active_alarm_is_not_traced_again_at_every_record():
    modes = []
    model = Net(lambda m, x: modes.append(torch._C._len_torch_function_stack()) or m.body(x), body=mlp(20))
    assert not watched(model, 301).report().ok
    assert [step for step, count in enumerate(modes) if count] == [0, 100]


@pytest.mark.parametrize(("is_cut", "expected"), [(False, []), (True, [("cut-graph", "code", 0)])])
def test_updates_by_hand_from_autograd_grad(is_cut, expected):
    body = mlp(3, draw=he)
    model = Net(lambda m, x: m.body[2:](m.body[:2](x).detach()) if is_cut else m.body(x), body=body)
    weights = list(model.parameters())
    with initwatch.watch(model) as watcher:
        for step in range(40):
            loss = loss_of(model, batch(step))
            for weight, gradient in zip(weights, torch.autograd.grad(loss, weights, allow_unused=True), strict=True):
                weight.data -= 0 if gradient is None else 0.05 * gradient
    assert summary(watcher) == expected


def test_a_loss_that_is_nan_from_the_start_has_no_wrong_sign():
    model = mlp(3)
    watcher = watched(model, 3, lambda step: loss_of(model, batch(step)) + (model(batch()[0]) - 50).log().mean())
    assert [rule for rule, *_ in summary(watcher)] == ["non-finite"]


def test_an_optimizer_state_that_overflows_at_once_follows_from_the_start():
    model = mlp(3, draw=lambda weight: nn.init.normal_(weight, std=1e10))
    watcher = watched(model, 3, optimizer=torch.optim.Adam(model.parameters()))
    [finding] = alarms(watcher.findings)
    assert finding.cause == "init" and any("exp_avg_sq" in later.message for later in finding.consequences)


@pytest.mark.parametrize(("rows", "is_policy"), [(5, False), (32, True)])
def test_a_value_head_on_neighbouring_states_has_not_collapsed(rows, is_policy):
    model = mlp(3, draw=he)

    def loss(step):
        states = batch(step)[0][:rows]
        values = model(states if step < 10 else states[0] + 1e-3 * states)
        error = (values - states[0, :5]).square().mean()
        return error - 0.01 * (torch.randn(rows) * values.log_softmax(1)[:, 0]).mean() if is_policy else error

    assert "collapse" not in [finding.rule for finding in watched(model, 301, loss, sgd(model, 0.01)).findings]
