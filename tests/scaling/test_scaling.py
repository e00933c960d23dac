"""`check_scaling()` measures the known slopes, gives the right cause, and its code levels them."""

import pytest
import torch
import torch.nn.functional as F
from nets import Apply, batch, he, loss_of, mlp, normal
from torch import nn

import initwatch
from initwatch.display.scaling import scaling_figure

WIDTHS = [32, 128, 512]


def wide(width):
    return mlp(3, width=width)


def adam(model):
    return torch.optim.Adam(model.parameters(), 1e-4)


def scaling_of(build=wide, optimizer=adam, run=loss_of, sizes=WIDTHS, **options):
    return initwatch.check_scaling(build, run, sizes, optimizer=optimizer, **options)


def following(finding, model, **names):
    namespace = {"model": model, **names}
    exec(finding.advice[0].code, namespace)
    return namespace


def of_linear_layers(scaling, statistic):
    return [getattr(scaling.slopes[layer], statistic) for layer in "024"]


def test_an_mlp_under_adam_has_the_known_slopes():
    state, scaling = torch.get_rng_state(), scaling_of()
    assert of_linear_layers(scaling, "update") == pytest.approx([0, 1, 1], abs=0.2)
    assert of_linear_layers(scaling, "activation") == pytest.approx([0, 0, 0], abs=0.2)
    assert [(f.cause, f.layers) for f in scaling.findings] == [("learning-rate", ("2", "4"))] and not scaling.ok
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("multiplies_output", [False, True])
def test_mup_is_level_with_its_small_output(multiplies_output):
    def build(width):
        model = mlp(3, width=width, draw=he)
        nn.init.normal_(model[4].weight, std=1 if multiplies_output else 1 / width)
        return model.append(Apply(lambda logits: logits / width)) if multiplies_output else model

    def optimizer(model):
        scaled = [model[2].weight, *[model[4].weight] * (not multiplies_output)]
        rest = [p for p in model.parameters() if all(p is not other for other in scaled)]
        return torch.optim.Adam([{"params": scaled, "lr": 0.01 / model[2].in_features}, {"params": rest}], 1e-3)

    scaling = scaling_of(build, optimizer)
    assert scaling.ok and scaling.findings == []
    if not multiplies_output:
        assert of_linear_layers(scaling, "update") == pytest.approx([0, 0, 0], abs=0.2)
        assert scaling.slopes["4"].activation == pytest.approx(-0.5, abs=0.15)


def test_the_update_is_the_change_of_the_weight_times_its_input():
    models = []

    def build(width):
        models.append(nn.Linear(16, width))
        return models[-1]

    def one_step(model):
        return torch.optim.SGD(model.parameters(), 0.1)

    x = batch()[0]
    scaling = scaling_of(build, one_step, lambda model: model(x).sum(), [4, 8], steps=1, repeats=1)
    expected = (x @ (0.1 * x.sum(0))).square().mean().sqrt().item()
    assert scaling.series[""].update == pytest.approx([expected] * 2, rel=1e-4)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda model: torch.optim.AdamW(model.parameters(), 1e-4, betas=(0.8, 0.9)),
        lambda model: torch.optim.SGD([{"params": layer.parameters()} for layer in model[::2]], 1e-3),
    ],
    ids=["adamw", "sgd-in-groups"],
)
def test_the_optimizers_code_levels_the_updates(optimizer):
    [finding] = scaling_of(optimizer=optimizer).findings
    assert scaling_of(optimizer=lambda model: following(finding, model, optimizer=optimizer(model))["optimizer"]).ok


def test_a_fixed_std_is_the_fault_of_the_initialisation_and_its_code_levels_it():
    def build(width):
        return mlp(3, width=width, draw=normal(0.05))

    finding = scaling_of(build).findings[0]
    assert (finding.cause, finding.layers, finding.advice[0].action) == ("init", ("2", "4"), "decrease-variance")
    levelled = scaling_of(lambda width: following(finding, build(width))["model"])
    assert of_linear_layers(levelled, "activation") == pytest.approx([0, 0, 0], abs=0.2)


def test_a_tied_head_gets_a_multiplier():
    def build(width):
        model = nn.Sequential(
            nn.Embedding(50, width), nn.Linear(width, width), nn.LayerNorm(width), nn.Linear(width, 50)
        )
        model[3].weight = model[0].weight
        return model

    def run(model):
        ids = torch.arange(32)
        return F.cross_entropy(model(ids), ids + 1)

    findings = scaling_of(build, run=run).findings
    assert [(finding.cause, finding.layers) for finding in findings] == [
        ("init", ("3",)),
        ("learning-rate", ("1", "3")),
    ]

    def advised_optimizer(model):
        return [following(finding, model) for finding in findings][-1]["optimizer"]

    def advised_model(width):
        model = build(width)
        model.optimizer = advised_optimizer(model)
        return model

    assert scaling_of(advised_model, lambda model: model.optimizer, run).ok


@pytest.mark.parametrize(("draw", "causes"), [(he, []), (normal(0.3), ["init"]), (normal(0.1), ["init"])])
def test_depth(draw, causes):
    scaling = scaling_of(lambda depth: mlp(depth, width=64, draw=draw), sizes=[3, 6, 12])
    assert [finding.cause for finding in scaling.findings][:1] == causes
    if causes:
        assert "20" in scaling.findings[0].layers and "kaiming_normal_" in scaling.findings[0].advice[0].code


def test_an_optimizer_that_moves_nothing_is_no_all_clear():
    scaling = scaling_of(optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.0), repeats=1)
    assert [finding.cause for finding in scaling.findings] == ["code"]


def test_updates_that_overflow_are_an_alarm():
    scaling = scaling_of(optimizer=lambda model: torch.optim.SGD(model.parameters(), 1e15), repeats=1)
    assert [finding.cause for finding in scaling.findings] == ["learning-rate"] and "inf" in repr(scaling)


def test_it_prints_and_plots_names_as_text():
    def build(width):
        model = wide(width)
        model.add_module("<b>x</b>", nn.Linear(5, 5))
        return model

    scaling = scaling_of(build, repeats=1)
    assert "! 2 " in repr(scaling) and "<b>x</b>" in repr(scaling) and "<b>x</b>" not in scaling._repr_html_()
    lines = scaling_figure(scaling, "update").data
    assert [line.y for line in lines] == [scaling.series[name].update for name in ("0", "2", "4", "<b>x</b>")]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"sizes": [64]}, ValueError, "factor of at least 2"),
        ({"sizes": [0, 64]}, ValueError, "positive numbers"),
        ({"steps": 0}, ValueError, "steps must be"),
        ({"build": wide(8)}, TypeError, "build must be a function"),
        ({"build": lambda width: wide(8)}, ValueError, "no parameter grew"),
        ({"build": lambda width: None}, TypeError, "build must return"),
        ({"optimizer": adam(wide(8))}, TypeError, "optimizer must be a function"),
        ({"run": lambda model: model(batch()[0])}, ValueError, "run must return the loss"),
    ],
)
def test_wrong_arguments(options, error, words):
    with pytest.raises(error, match=words):
        scaling_of(**options)
