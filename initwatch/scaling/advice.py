"""Code that makes the activations and the updates the same at every size."""

from __future__ import annotations

import inspect
import math
from collections.abc import Collection, Iterator, Mapping

import torch

from initwatch.dataflow import Weight
from initwatch.findings import Advice
from initwatch.planning.code import INDENT, bracketed, code_for, literal
from initwatch.planning.plans import LARGER, LEVEL_ENOUGH, SMALLER, Planner, Remedy
from initwatch.planning.schemes import Schemes
from initwatch.scaling.sweep import Sweep, output_factor

LIKE_ADAM = (torch.optim.Adam, torch.optim.AdamW, torch.optim.Adamax, torch.optim.NAdam, torch.optim.RMSprop)
"""They move every entry by about the learning rate, so a matrix's update grows in proportion to its fan-in."""
STEEPEST = 2.0


def for_activations(sweep: Sweep, slopes: Mapping[str, float]) -> tuple[Advice, ...]:
    direction = SMALLER if max(slopes.values(), key=abs) > 0 else LARGER
    graph = sweep.largest.graph
    if sweep.is_deeper:
        remedy = Remedy(direction, shrinks_branches=True, rest_gain=LEVEL_ENOUGH)
        if plan := next(Planner(graph, [remedy]).plans(protect=True), None):
            message = f"Start each layer so that it keeps the signal's size. For size {sweep.sizes[-1]:g}:"
            return (Advice(plan.action or direction, message, code_for(plan.edits)),)
    powers = {}
    for weight in {weight for weights in sweep.matrices.values() for weight in weights}:
        power = -_to_halves(sweep.weight_slope(weight, lambda _, counterpart: counterpart.gain))
        may_fade = weight.name in graph.head_weights or graph.node_of(weight).index in graph.branch_ends
        if power < 0 or (power and not may_fade):
            powers[weight.name] = power
    lines = list(_output_multipliers(sweep, slopes))
    if powers:
        lines += _factors(sweep, powers)
        lines += ["with torch.no_grad():", f"{INDENT}for name, factor in factors.items():"]
        lines += [f"{2 * INDENT}model.get_parameter(name).mul_(factor)"]
    if not lines or sweep.is_deeper:
        return (Advice(direction, "Look for a constant factor, or a sum over features, that changes with the size."),)
    message = (
        f"Scale each matrix with 1 / sqrt(fan_in). Run this on a new model; it leaves size {sweep.sizes[0]:g} as it is:"
    )
    return (Advice(direction, message, "\n".join(["import torch", "", _growth(sweep)[0], *lines])),)


def for_updates(sweep: Sweep, slopes: Mapping[str, float], named_before: Collection[str]) -> tuple[Advice, ...]:
    """A tied head that is `named_before`, by the finding about activations, already has its multiplier."""
    sample, schemes = sweep.largest, Schemes(sweep.largest.graph)
    follows_fan_in = not sweep.is_deeper and all(issubclass(kind, LIKE_ADAM) for kind, _ in sample.optimizers)
    powers = {}
    for layer, weights in sweep.matrices.items():
        for weight in (weight for weight in weights if weight.name in sample.rates and not schemes.is_tied(weight)):
            slope = _predicted_slope(sweep, weight) if follows_fan_in else slopes.get(layer, 0.0)
            if power := -_to_halves(slope):
                powers[weight.name] = power
    lines = list(
        _output_multipliers(sweep, {layer: slope for layer, slope in slopes.items() if layer not in named_before})
    )
    if powers:
        lines += [*_factors(sweep, powers), *_plain_optimizer(sweep)]
        lines += [
            "by_id = {id(model.get_parameter(name)): factor for name, factor in factors.items()}",
            "groups = [",
            f'{INDENT}{{**group, "params": [p], "lr": group["lr"] * by_id.get(id(p), 1)}}',
            f"{INDENT}for group in optimizer.param_groups",
            f'{INDENT}for p in group["params"]',
            "]",
            "optimizer = type(optimizer)(groups)",
        ]
    if not lines:
        return (
            Advice("scale-learning-rate", "The rates already follow the fan-in. Try a lower one, and check again."),
        )
    message = f"Tune the learning rate at size {sweep.sizes[0]:g}, and scale it for each layer:"
    return (Advice("scale-learning-rate", message, "\n".join(["import torch", "", _growth(sweep)[0], *lines])),)


def _predicted_slope(sweep: Sweep, weight: Weight) -> float:
    """Under Adam. A measured slope is flattened wherever the widest model's steps have already overshot."""
    return sweep.weight_slope(
        weight,
        lambda s, w: (
            w.fan_in * s.rates.get(w.name, 0.0) * output_factor(s.graph, s.graph.node_of(w)) * (w.multiplier or 1.0)
        ),
    )


def _output_multipliers(sweep: Sweep, slopes: Mapping[str, float]) -> Iterator[str]:
    """A head that shares the embedding's weight cannot have a scale or a rate of its own, so its input is scaled."""
    graph = sweep.largest.graph
    for head in graph.heads:
        is_tied = any(map(Schemes(graph).is_tied, graph.weights_of(head)))
        if is_tied and head.layer and slopes.get(head.layer, 0.0) > 0 and not sweep.is_deeper:
            yield f"model.get_submodule({literal(head.layer)}).register_forward_pre_hook("
            yield f"{INDENT}lambda _, inputs, divisor={_power_of_growth(sweep, 1.0)}: (inputs[0] / divisor,)"
            yield ")"


def _growth(sweep: Sweep) -> tuple[str, float]:
    """The line that sets `growth`, from the model itself where it gets wider, and growth's slope against the size."""
    for weight, axis, base in () if sweep.is_deeper else sweep.growing_axes():
        slope = math.log(weight.shape[axis] / base) / math.log(sweep.sizes[-1] / sweep.sizes[0])
        return f"growth = model.get_parameter({literal(weight.path or weight.name)}).shape[{axis}] / {base}", slope
    return f"growth = {sweep.sizes[-1]:g} / {sweep.sizes[0]:g}  # for size {sweep.sizes[-1]:g}", 1.0


def _power_of_growth(sweep: Sweep, power: float) -> str:
    exponent = f"{power / _growth(sweep)[1]:.2g}"
    return {"1": "growth", "-1": "1 / growth"}.get(exponent, f"growth**{exponent}")


def _factors(sweep: Sweep, powers: Mapping[str, float]) -> Iterator[str]:
    weights = sweep.largest.graph.weights
    for position, power in enumerate(sorted(set(powers.values()))):
        names = [literal(w.path or name) for name, w in weights.items() if powers.get(name) == power]
        yield from bracketed("names = [", names, "]")
        yield f"factors {'|=' if position else '='} dict.fromkeys(names, {_power_of_growth(sweep, power)})"


def _plain_optimizer(sweep: Sweep) -> Iterator[str]:
    """The user's optimizer, where one line can say it."""
    (kind, groups), *others = sweep.smallest.optimizers
    is_plain = not others and len(groups) == 1 and getattr(torch.optim, kind.__name__, None) is kind
    if not is_plain or groups != sweep.largest.optimizers[0][1]:
        yield "# `optimizer` is the one that you have made for this model."
        return
    defaults = {name: parameter.default for name, parameter in inspect.signature(kind).parameters.items()}
    chosen = {key: value for key, value in groups[0].items() if key != "lr" and defaults.get(key, value) != value}
    options = "".join(f", {key}={value!r}" for key, value in {"lr": float(groups[0]["lr"]), **chosen}.items())
    yield f"optimizer = torch.optim.{kind.__name__}(model.parameters(){options})  # or your own"


def _to_halves(slope: float) -> float:
    return round(2 * max(min(slope, STEEPEST), -STEEPEST)) / 2
