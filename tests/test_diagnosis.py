"""Causes are named rightly, along the real dataflow, and what is deliberate passes in silence."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from nets import Apply, alarms, batch, he, loss_of, mlp, rules_of, sgd, train
from torch import nn

import initwatch
from benchmarks.accuracy import CASES

NOT_VISIBLE_AT_THE_START = {"open-forget-gates/shut", "loop-rnn-tanh/recurrent-std-0.01", "norm-tower/no-skips"}
"""See "What it misses" in docs/accuracy.md."""


@pytest.mark.parametrize("case", [c for c in CASES if c.name not in NOT_VISIBLE_AT_THE_START], ids=lambda c: c.name)
def test_the_benchmarks_cases(case):
    run = case.build(0)
    before = alarms(initwatch.check(run.model, run.first_loss, optimizer=run.optimizer).findings)
    if case.cause == "init":
        assert [finding.cause for finding in before] == ["init"]
        return
    with initwatch.watch(run.model, run.optimizer) as watcher:
        run.train(watcher.observe)
    during = alarms(watcher.findings)
    assert watcher.report().notes == ()
    if case.cause == "healthy":
        assert not before and not during
    else:
        assert during[0].cause in (case.cause, *["unknown"] * case.undecidable)
        assert "init" not in [finding.cause for finding in before + during]


def test_rules_follow_the_dataflow_and_not_the_declared_order():
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(16, 5)
            self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(24))

        def forward(self, x):
            for layer in reversed(self.layers):
                x = torch.tanh(layer(x))
            return self.head(x)

    report = initwatch.check(Backwards(), batch()[0])
    [finding] = report.findings
    assert next(iter(report.layers)) == finding.layers[0] == "layers.23"
    assert "Linear + Tanh" in finding.message and finding.advice[0].action == "xavier"


def test_it_says_where_the_decay_begins():
    model = mlp(16, draw=he)
    with torch.no_grad():
        for layer in model[16::2]:
            layer.weight.mul_(0.2)
    [finding] = initwatch.check(model, batch()[0]).findings
    assert finding.layers[0] == "16" and "from layer 16 on" in finding.message
    assert finding.evidence["gain_per_layer"] == pytest.approx(0.2, rel=0.3)


@given(st.integers(2, 30), st.sampled_from([32, 64, 200]), st.integers(0, 999))
def test_he_networks_never_alarm(depth, width, seed):
    torch.manual_seed(seed)
    model = mlp(depth, width=width, draw=he)
    assert initwatch.check(model, lambda: loss_of(model)).ok


class LateFault(nn.Module):
    """Applies `function` to a batch that is marked by a first value of 77."""

    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.head = function, nn.Linear(16, 24), nn.Linear(24, 5)
        self.middle = Apply(lambda h, marked: self.function(h) if marked else h)

    def forward(self, x):
        return self.head(self.middle(self.first(x.clamp(max=3)).relu(), bool(x[0, 0] == 77)))


def marked_at_13(step):
    x, y = batch(step)
    x[0, 0] = 77 if step == 13 else 0
    return x, y


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (torch.log, "log in layer middle"),
        (lambda h: h / (0 * h), "div in layer middle"),
        (lambda h: (h - h.detach()).abs().sqrt() + h, "the gradient of sqrt in layer middle"),
        (lambda h: h.masked_fill(h >= 0, -math.inf).softmax(-1) + h, "softmax in layer middle"),
    ],
)
def test_the_origin_of_a_nan_in_a_step_that_is_not_recorded(function, words):
    model = LateFault(function)
    optimizer = sgd(model)
    with initwatch.watch(model, optimizer) as watcher:
        train(model, optimizer, 40, marked_at_13)
    [finding] = watcher.findings
    assert (finding.rule, finding.cause, finding.step, finding.layers) == ("non-finite", "code", 13, ("middle",))
    assert words in finding.message and finding.consequences == () and finding.is_active


@pytest.mark.parametrize(
    ("poisoned", "shown", "cause"), [("targets", True, "data"), ("targets", False, "unknown"), ("loss", True, "code")]
)
def test_targets_are_told_from_the_loss_only_where_the_batch_is_seen(poisoned, shown, cause):
    model = mlp(3)
    optimizer = sgd(model)
    with initwatch.watch(model, optimizer) as watcher:
        for step in range(9):
            x, targets = batch(step)[0], torch.full((32, 5), math.nan if (step, poisoned) == (6, "targets") else 1.0)
            loss = F.mse_loss(model(x), targets)
            watcher.observe(batch=(x, targets) if shown else None)
            optimizer.zero_grad()
            ((-loss).sqrt() if (step, poisoned) == (6, "loss") else loss).backward()
            optimizer.step()
    assert [(f.rule, f.cause, f.step) for f in watcher.findings] == [("non-finite", cause, 6)]


def test_an_overflow_is_folded_under_the_start_that_caused_it():
    model = mlp(8, draw=nn.init.normal_)
    optimizer = sgd(model)
    with initwatch.watch(model, optimizer) as watcher:
        assert math.isnan(train(model, optimizer, 20)[-1])
    [finding] = watcher.findings
    assert (finding.rule, finding.severity, finding.is_active) == ("exploding", "error", True)
    assert "non-finite" in rules_of(finding)


def test_a_plateau_after_a_marginal_start_is_put_down_to_it():
    model = mlp(6)
    optimizer = sgd(model, 0.003)
    with initwatch.watch(model, optimizer) as watcher:
        train(model, optimizer, 160)
    [finding] = watcher.findings
    assert (finding.rule, finding.cause, finding.step, finding.advice[0].action) == ("plateau", "init", 150, "he")


def test_a_step_function_cuts_the_graph():
    model = nn.Sequential(nn.Linear(16, 16), Apply(torch.round), nn.Linear(16, 5))
    [finding] = initwatch.check(model, batch()[0]).findings
    assert (finding.rule, finding.layers) == ("cut-graph", ("1",))


def test_a_loss_that_is_cut_off_from_the_model():
    model = mlp(3)
    optimizer = sgd(model)
    with initwatch.watch(model, optimizer) as watcher:
        for _ in range(5):
            loss_of(model).detach().requires_grad_().backward()
            optimizer.step()
    assert [(f.rule, f.cause) for f in watcher.findings] == [("cut-graph", "code")]
    assert initwatch.check(model, lambda: loss_of(model).detach()).findings[0].rule == "cut-graph"


def test_a_batch_of_zeros_proves_nothing_about_the_weights():
    report = initwatch.check(mlp(6, draw=he), torch.zeros(8, 16))
    assert [finding.cause for finding in report.findings] == ["data"]


def test_ids_that_the_model_computes_from_floats_are_followed():
    model = nn.Sequential(Apply(lambda x: x.argmax(1)), nn.Embedding(16, 16), *mlp(20))
    assert initwatch.check(model, batch()[0]).findings[0].rule == "vanishing"


def test_a_nan_that_depends_on_dropout_is_reproduced():
    model = LateFault(lambda h: h)
    model.middle = Apply(lambda h, marked: (F.dropout(h + 1, 0.002) + (not marked)).log())
    optimizer = sgd(model)
    with initwatch.watch(model, optimizer) as watcher:
        losses = train(model, optimizer, 15, marked_at_13)
    assert math.isfinite(losses[12]) and not math.isfinite(losses[13])
    assert [(f.cause, f.step, f.layers) for f in watcher.findings] == [("code", 13, ("middle",))]


@pytest.mark.parametrize(("first", "x"), [(nn.Embedding(16, 16), batch()[1]), (nn.Linear(16, 16), batch()[0])])
def test_inputs_that_come_in_an_object_of_the_users_own(first, x):
    model = nn.Sequential(Apply(lambda box: box.x), first, *mlp(20))
    assert initwatch.check(model, (SimpleNamespace(x=x),)).findings[0].rule == "vanishing"
