"""Mistakes that one batch cannot prove are named once the run bears them out, and sound runs stay silent."""

import pytest
import torch
import torch.nn.functional as F
from nets import alarms
from rules.mistakes import Net, mlp
from torch import nn

import initwatch


def draw(step):
    x = torch.randn(32, 4)
    return x, x[:, :1] * x[:, 1:2]


def findings_of(model, loss, data=draw, steps=160, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 5e-3)
    with initwatch.watch(model, optimizer) as watcher:
        for step in range(steps):
            x, y = data(step)
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
    return alarms(watcher.findings)


def regression(data, steps=160, **options):
    return findings_of(mlp(1, inputs=4), F.mse_loss, data, steps, **options)


def scaled(inputs=1.0, targets=1.0):
    return lambda step: ((pair := draw(step))[0] * inputs, pair[1] * targets)


def reseeded(bug):
    return regression(lambda step: (torch.manual_seed(0 if bug else step), draw(step))[1], 40)


def one_sample_repeated(bug):
    return regression(lambda step: (draw(step)[0][[0] * 32], draw(step)[1]) if bug else draw(step), 40)


def sorted_by_a_real_target(bug):
    x = torch.randn(640, 4)
    chosen = (x[:, 0].argsort() if bug else torch.arange(640)).split(16)
    return regression(lambda step: (x[chosen[step]], x[chosen[step], :1]), 40)


def targets_of_other_inputs(bug):
    return regression(lambda step: (draw(step)[0], draw(step)[1]) if bug else draw(step))


def large_targets_under_adam(bug):
    return regression(scaled(targets=1e5 if bug else 1.0))


def tiny_targets(bug):
    return regression(scaled(targets=1e-5 if bug else 1.0), 260)


def tiny_features(bug):
    return regression(scaled(inputs=torch.tensor([1e-4 if bug else 1.0, 1, 1, 1])))


def activation_thrown_away(bug):
    def forward(m, x):
        hidden = m.first(x)
        bent = hidden.relu()
        return m.head(hidden if bug else bent)

    return findings_of(Net(forward, first=nn.Linear(4, 24), head=nn.Linear(24, 1)), F.mse_loss)


def heavy_penalty_on_the_weights(bug):
    model = mlp(1, inputs=4)
    weight = 1.0 if bug else 1e-4
    return findings_of(
        model, lambda out, y: F.mse_loss(out, y) + weight * sum(p.abs().sum() for p in model.parameters())
    )


def penalty_with_the_wrong_sign(bug):
    sign = -1 if bug else 1
    return findings_of(
        mlp(2, inputs=4), lambda out, y: F.mse_loss(out[:, :1], y) + sign * out[:, 1].exp().mean(), steps=160
    )


def cross_entropy_without_a_logarithm(bug):
    def loss(out, y):
        return -(out if bug else out.log_softmax(1)).gather(1, (y > 0).long()).mean()

    model = mlp(2, inputs=4)
    return findings_of(model, loss, optimizer=torch.optim.Adam(model.parameters(), 0.03))


def frozen_bottleneck(bug):
    trunk = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1)).requires_grad_(not bug)
    return findings_of(nn.Sequential(trunk, nn.Linear(1, 1)), F.mse_loss)


@pytest.mark.parametrize(
    ("program", "rule", "words"),
    [
        (reseeded, "batch-order", "Identical batches"),
        (one_sample_repeated, "batch-order", "Identical samples"),
        (sorted_by_a_real_target, "batch-order", "Sorted batches"),
        (targets_of_other_inputs, "unrelated-targets", "shuffled"),
        (large_targets_under_adam, "target-scale", "Targets off scale"),
        (tiny_targets, "target-scale", "Targets off scale"),
        (tiny_features, "input-scale", "feature 0"),
        (activation_thrown_away, "no-activation", "first, head"),
        (heavy_penalty_on_the_weights, "swamped-term", "penalty on the weights"),
        (penalty_with_the_wrong_sign, "loss-sign", "runs off"),
        (cross_entropy_without_a_logarithm, "loss-input", "no lower bound"),
        (frozen_bottleneck, "cut-graph", "frozen"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_cause_comes_before_any_symptom(program, rule, words):
    torch.manual_seed(0)
    findings = program(True)
    assert [finding.rule for finding in findings] in ([rule], [rule, "non-finite"]), findings
    assert words in findings[0].message
    assert program(False) == []


@pytest.mark.parametrize("rows", [slice(None), slice(900)], ids=["whole", "training split"])
def test_the_whole_data_set_at_every_step_is_no_repeated_batch(rows):
    x = torch.randn(1000, 4)
    assert regression(lambda _: (x[rows], x[rows, :1]), 40) == []


def test_one_batch_may_be_overfitted_on_purpose():
    pair = draw(0)
    assert regression(lambda _: pair, 40) == []


def test_a_rare_class_is_not_taken_for_sorted_batches():
    def rare(_):
        x = torch.randn(8, 4)
        return x, (x[:, 0] > 1.8).long()

    assert findings_of(mlp(2, inputs=4), F.cross_entropy, rare, 110) == []


def test_a_nan_in_the_loss_gets_its_line_in_a_step_that_is_not_traced():
    def loss(out, y):
        error = (out - y).square()
        return error.mean() + (y.mean() + 50 + 0 * out).log().mean()  # here

    def data(step):
        x, y = draw(step)
        return x, y - 100 * (step == 21)

    [finding] = findings_of(mlp(1, inputs=4), loss, data, 24)
    assert (finding.rule, finding.step) == ("non-finite", 21) and finding.source_line.endswith("# here")


@pytest.mark.parametrize(("rate", "rules"), [(0.5, []), (-0.5, ["loss-sign"])])
def test_updates_by_hand_may_climb_a_score(rate, rules):
    model = mlp(2, inputs=4)
    with initwatch.watch(model) as watcher:
        for step in range(40):
            x, _ = draw(step)
            model.zero_grad()
            model(x).softmax(1).gather(1, (x[:, :1] > 0).long()).mean().backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter += rate * parameter.grad
    assert [finding.rule for finding in alarms(watcher.findings)][:1] == rules


def test_labels_that_are_mostly_noise_still_belong_to_their_inputs():
    def noisy(_):
        x = torch.randn(64, 4)
        return x, x.argmax(1).where(torch.rand(64) < 0.3, torch.randint(4, (64,)))

    assert "unrelated-targets" not in [f.rule for f in findings_of(mlp(4, inputs=4), F.cross_entropy, noisy, 210)]
