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

NOT_VISIBLE_AT_THE_START = {
    "open-forget-gates/shut",
    "loop-rnn-tanh/recurrent-std-0.01",
    "gated-average/gates-open",
    "linear-recurrence/fast-decay",
    "selective-scan/large-steps",
}
"""See "What it misses" in docs/accuracy.md."""


def marked(cases):
    miss = pytest.mark.xfail(reason="one batch does not show it", strict=True)
    return [pytest.param(case, id=case.name, marks=[miss] * (case.name in NOT_VISIBLE_AT_THE_START)) for case in cases]


@pytest.mark.parametrize("case", marked(CASES))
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
    ("poisoned", "shown", "cause"),
    [("targets", True, "data"), ("targets", False, "data"), ("loss", True, "code"), ("loss", False, "code")],
)
def test_targets_are_told_from_the_loss(poisoned, shown, cause):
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


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(16))

    def forward(self, x):
        self.mean.lerp_(x.detach().mean(0), 0.1)
        return x


@pytest.mark.parametrize("keeps_statistics", [lambda: nn.BatchNorm1d(16), RunningMean])
def test_statistics_that_a_bad_first_batch_spoils_are_not_garbage(keeps_statistics):
    model, x = nn.Sequential(nn.Linear(16, 16), keeps_statistics(), nn.Linear(16, 5)), batch()[0].clone()
    x[0, 0] = math.nan
    [finding] = initwatch.check(model, x).findings
    assert finding.cause == "data" and "garbage" not in rules_of(finding)
    next(model.buffers()).fill_(math.nan)
    assert any("garbage" in rules_of(finding) for finding in initwatch.check(model, batch()[0]).findings)


@pytest.mark.parametrize(("std", "factor", "cause"), [(1.0, 1, "init"), (0.25, 1000, "code")])
def test_an_exponential_that_overflows_is_put_down_to_what_made_its_operand_large(std, factor, cause):
    model = nn.Sequential(*mlp(4, width=32, draw=lambda w: nn.init.normal_(w, std=std)))
    model.append(Apply(lambda logits: (factor * logits).exp()))
    [finding] = initwatch.check(model, batch()[0]).findings
    assert finding.cause == cause and "non-finite" in rules_of(finding) and finding.advice


@pytest.mark.parametrize("is_given", [False, True], ids=["buffer", "input"])
def test_an_adjacency_between_a_layer_and_its_activation_is_looked_through(is_given):
    class GraphNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("adjacency", 0.9 * torch.eye(8) + 0.1 / 8)
            self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(16))

        def forward(self, x, adjacency=None):
            for layer in self.layers:
                x = ((self.adjacency if adjacency is None else adjacency) @ layer(x)).relu()
            return x

    model = GraphNetwork()
    [finding] = initwatch.check(model, (torch.randn(16, 8, 32), *[model.adjacency.clone()] * is_given)).findings
    assert (finding.rule, finding.advice[0].action) == ("vanishing", "he")


@pytest.mark.parametrize(("gates", "optimizer", "ok"), [(2, "SGD", True), (3, "SGD", False), (3, "Adam", True)])
def test_zero_gains_in_a_row_wait_for_each_other(gates, optimizer, ok):
    blocks = [nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()) for _ in range(4)]
    model = nn.Sequential(*blocks, nn.Linear(16, 5))
    for block in blocks[:gates]:
        nn.init.zeros_(block[1].weight)
    repair = initwatch.fix(model, batch()[0], optimizer=getattr(torch.optim, optimizer)(model.parameters()))
    assert repair.before.ok == ok and repair.after.ok
    assert repair.changed == (() if ok else ("0.1.weight", "1.1.weight", "2.1.weight"))


@pytest.mark.parametrize(("std", "ok"), [(None, True), (0.003, False)])
def test_the_layers_of_a_stacked_lstm_are_not_one_gate(std, ok):
    model = nn.LSTM(8, 32, num_layers=4, batch_first=True)
    for weight in model.parameters() if std else ():
        nn.init.normal_(weight, std=std)
    assert initwatch.check(model, torch.randn(16, 8, 8), optimizer=sgd(model)).ok == ok


@pytest.mark.parametrize(
    ("tokens", "positions", "ok"), [(0.02, 1, False), (1, 1, True), (1e-4, 0.02, True), (0.07, 1, False)]
)
def test_a_position_table_that_drowns_the_tokens(tokens, positions, ok):
    class Embedded(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.positions, self.norm = nn.Embedding(50, 32), nn.Embedding(12, 32), nn.LayerNorm(32)
            self.head = nn.Linear(32, 50)

        def forward(self, ids):
            return self.head(self.norm(self.tokens(ids) + self.positions(torch.arange(12))))

    model = Embedded()
    nn.init.normal_(model.tokens.weight, std=tokens)
    nn.init.normal_(model.positions.weight, std=positions)
    repair = initwatch.fix(model, torch.randint(50, (16, 12)))
    assert repair.before.ok == ok and repair.after.ok
    assert repair.changed == (() if ok else ("positions.weight",))


@pytest.mark.parametrize("activation", [nn.GELU, nn.Hardswish, nn.Hardtanh])
def test_any_activation_can_be_held_where_it_is_flat(activation):
    model = mlp(4, activation, draw=he)
    for layer in model[:-1:2]:
        nn.init.constant_(layer.bias, -12.0)
    repair = initwatch.fix(model, batch()[0])
    assert repair.before.findings[0].advice[0].action == "reset-bias" and repair.after.ok


def test_a_recurrent_matrix_of_one_sign():
    model = nn.RNN(8, 64, batch_first=True)
    nn.init.uniform_(model.weight_hh_l0)
    repair = initwatch.fix(model, torch.randn(16, 8, 8))
    assert "weight_hh_l0" in repair.changed and repair.after.ok


def test_a_learnt_scale_that_is_far_too_large_is_reset():
    scale = Apply(lambda x: x * scale.factors)
    scale.factors = nn.Parameter(torch.full((16,), 1000.0))
    repair = initwatch.fix(nn.Sequential(*mlp(2, width=16, draw=he)[:2], scale, *mlp(2, draw=he)), batch()[0])
    assert repair.changed == ("2.factors",) and repair.before.findings[0].advice[-1].action == "decrease-variance"


def test_a_plateau_with_layers_left_out_of_the_optimizer_names_them():
    model = mlp(4, width=4)
    optimizer = sgd(model[-1])
    with initwatch.watch(model, optimizer) as watcher:
        train(model, optimizer, 160)
    assert [(f.rule, f.cause, f.layers) for f in alarms(watcher.findings)] == [("plateau", "code", ("0", "2", "4"))]


@pytest.mark.parametrize("depth", [24, 60, 300])
@pytest.mark.parametrize(("activation", "gain"), [(nn.ReLU, 6**-0.5), (nn.Tanh, 3**-0.5)])
def test_the_gain_per_layer_is_right_after_rounding_has_erased_the_signal(depth, activation, gain):
    [finding] = initwatch.check(mlp(depth, activation, width=64), batch()[0]).findings
    assert finding.evidence["gain_per_layer"] == pytest.approx(gain, rel=0.1)
