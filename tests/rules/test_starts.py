"""The starts of today's models are named by the right rule, at once or when the run stalls."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from nets import Apply, alarms
from torch import nn

import initwatch
from benchmarks.accuracy import CASES
from benchmarks.accuracy.models import dense, trained
from benchmarks.case import adam

CASE = {case.name: case for case in CASES}
CASE["norm-tower/32-layers"] = replace(
    CASE["norm-tower/no-skips"], model=lambda: dense.NormTower(False, 32), optimizer=adam(3e-4)
)


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("norm-tower/no-skips", "stacked-norms"),
        ("towers/torch-default", "vanishing"),
        ("highway/unbiased-gates", "open-gates"),
        ("sinusoids/tokens-std-0.02", "drowned-input"),
        ("activated-branches/zero-gains", "stuck-zero"),
        ("long-pause/torch-default", "short-memory"),
        ("heat-map/no-prior", "rare-positives"),
        ("relu-output/negative-bias", "dead-output"),
        ("tanh-output/bias-6", "dead-output"),
        ("more-classes/rows-std-1", "new-rows"),
    ],
)
def test_named_in_the_first_step_with_code_that_clears_it(name, rule):
    run = replace(CASE[name], steps=1).build(0)
    with initwatch.watch(run.model, run.optimizer) as watcher:
        run.train()
    [finding] = alarms(watcher.findings)
    assert (finding.rule, finding.cause) == (rule, "init")
    exec(finding.advice[0].code, {"model": run.model})
    assert initwatch.check(run.model, run.first_loss).ok


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("open-forget-gates/shut", "short-memory"),
        ("loop-rnn-tanh/recurrent-std-0.01", "short-memory"),
        ("gated-average/gates-open", "short-memory"),
        ("linear-recurrence/fast-decay", "short-memory"),
        ("selective-scan/large-steps", "short-memory"),
        ("norm-tower/32-layers", "stacked-norms"),
    ],
)
def test_a_suspect_is_named_once_the_run_stalls(name, rule):
    run = replace(CASE[name], steps=170).build(0)
    with initwatch.watch(run.model, run.optimizer) as watcher:
        run.train()
    finding = alarms(watcher.findings)[0]
    assert (finding.rule, finding.cause) == (rule, "init") and finding.step > 0 and finding.advice[0].code


def one_in(count, bias=0.0, **options):
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, count))
    nn.init.constant_(model[2].bias, bias)
    x, y = torch.randn(32, 16), F.one_hot(torch.randint(count, (32,)), count).float()
    return model, lambda: F.binary_cross_entropy_with_logits(model(x), y, **options)


def test_the_rate_of_positives_is_measured():
    [finding] = initwatch.check(*one_in(800, reduction="sum")).findings
    assert finding.evidence["positive_rate"] == pytest.approx(1 / 800)


@pytest.mark.parametrize(
    ("count", "options"),
    [(20, {}), (800, {"bias": -5.0}), (800, {"pos_weight": torch.tensor(800.0)}), (800, {"reduction": "mean"})],
)
def test_rare_positives_that_are_no_alarm(count, options):
    assert initwatch.check(*one_in(count, **{"reduction": "sum"} | options)).ok


@pytest.mark.parametrize(("loss", "ok"), [(F.binary_cross_entropy, True), (F.mse_loss, False)])
def test_a_saturated_sigmoid_is_dead_unless_the_loss_undoes_it(loss, ok):
    model, x = nn.Sequential(nn.Linear(16, 4), nn.Sigmoid()), torch.randn(32, 16)
    nn.init.constant_(model[0].bias, -9.0)
    assert initwatch.check(model, lambda: loss(model(x), (x[:, :4] > 0).float())).ok == ok


def test_a_dead_head_with_no_bias_is_revived():
    model, x = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1, False), nn.ReLU()), torch.randn(32, 16)
    nn.init.uniform_(model[2].weight, -0.2, 0.0)
    repair = initwatch.fix(model, lambda: F.mse_loss(model(x), x[:, :1].abs()))
    assert repair.changed == ("2.weight",) and repair.is_proven


def test_only_the_new_rows_change():
    run = CASE["more-classes/rows-std-1"].build(0)
    old = run.model[6].weight[:10].clone()
    initwatch.fix(run.model, run.first_loss)
    assert run.model[6].weight[:10].equal(old)
    assert (run.model[6].weight[10:] - old.mean(0)).std() < 0.2 * old.std()


@pytest.mark.parametrize(("shift", "ok"), [(0.0, True), (-8.0, False)])
def test_zero_rows_outbid_trained_logits_only_if_those_lie_far_below_zero(shift, ok):
    model, x = trained.with_more_classes(), CASE["more-classes"].build(0).batches[0][0]
    with torch.no_grad():
        model[6].weight[:10] += shift / model[:6](x).mean() / 4
        model[6].weight[10:] = 0
    report = initwatch.check(nn.Sequential(model, Apply(lambda logits: logits.log_softmax(1))), x)
    assert ("new-rows" not in [finding.rule for finding in report.findings]) == ok


def test_the_first_loss_that_is_quoted_is_the_users():
    model, x, y = nn.Linear(16, 500), torch.randn(32, 16), torch.randint(500, (32,))
    nn.init.normal_(model.weight, std=4.0)
    [finding] = initwatch.check(model, lambda: F.cross_entropy(model(x), y, reduction="sum")).findings
    assert finding.evidence["loss"] == pytest.approx(F.cross_entropy(model(x), y, reduction="sum").item())


@pytest.mark.parametrize(
    "mix",
    [
        lambda x, new, t: t * new + (1 - t) * x,
        lambda x, new, t: x + t * (new - x),
        lambda x, new, t: torch.lerp(x, new, t),
    ],
    ids=["sum", "step", "lerp"],
)
def test_the_gate_in_a_fused_projection_is_biased_alone(mix):
    def highway():
        def forward(x):
            new, gate = layer.both(x).chunk(2, -1)
            return mix(x, new.relu(), gate.sigmoid())

        layer = Apply(forward)
        layer.both = nn.Linear(16, 32)
        return layer

    model = nn.Sequential(*(highway() for _ in range(30)), nn.Linear(16, 4))
    before = model[3].both.bias.clone()
    assert initwatch.fix(model, torch.randn(32, 16)).before.findings[0].rule == "open-gates"
    assert model[3].both.bias[:16].equal(before[:16]) and model[3].both.bias[16:].max() < -3
