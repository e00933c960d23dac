"""Turn the slopes of a sweep into findings."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import median

from initwatch.findings import Advice, Finding
from initwatch.rules.phrases import layers_listed, number
from initwatch.scaling import advice
from initwatch.scaling.measure import Sample
from initwatch.scaling.sweep import Reading, Sweep, output_factor

ACTIVATION_LIMIT, UPDATE_LIMIT = 0.25, 0.3
"""A wrong scaling gives a slope of 0.5 or more. Narrow models and a few steps move a level one by up to 0.2."""
DRIFT_WITH_DEPTH = 3.0
"""Sound layers multiply up their random gains, so over a range of depths they may drift by this factor."""
NO_UPDATES = Advice("rebuild-optimizer", "Give the optimizer the model's parameters and a learning rate above zero.")


def activation(sample: Sample, layer: str) -> float | None:
    return sample.activations.get(layer)


def update(sample: Sample, layer: str) -> float | None:
    return sample.updates.get(layer)


def findings(sweep: Sweep) -> Iterator[Finding]:
    graph = sweep.largest.graph
    # A small head, or a small residual branch, is how wide and deep models are meant to start.
    may_fade = {node.layer for node in graph.nodes if node in graph.heads or node.index in graph.branch_ends}
    slopes = _off_level(sweep, activation, ACTIVATION_LIMIT)
    activations = {layer: slope for layer, slope in slopes.items() if slope > 0 or layer not in may_fade}
    if activations:
        yield Finding(
            "activation-scaling",
            "warning",
            "init",
            f"Activations change with size. At the start, {_trend(sweep, 'output', activations)}",
            tuple(activations),
            evidence={"slope": max(activations.values(), key=abs)},
            advice=advice.for_activations(sweep, activations),
        )

    # The updates of residual branches add up, so each must shrink as their number grows.
    adds_up = sweep.is_deeper and bool(graph.residual_sums)
    updates = {
        layer: slope for layer, slope in _off_level(sweep, update, UPDATE_LIMIT).items() if slope > 0 or not adds_up
    }
    if updates:
        message = (
            f"Updates change with size, so the best learning rate does too. After training, "
            f"{_trend(sweep, 'change in the output', updates)}"
        )
        yield Finding(
            "update-scaling",
            "warning",
            "learning-rate",
            message + " The initialisation affects this: change that first, and check again." * bool(activations),
            tuple(updates),
            evidence={"slope": max(updates.values(), key=abs)},
            advice=advice.for_updates(sweep, updates, activations),
        )
    elif all(sweep.slope(layer, update) is None for layer in sweep.largest.updates):
        message = "No weight moved in training, so nothing is known about the updates."
        yield Finding("update-scaling", "warning", "code", message, advice=(NO_UPDATES,))


def _off_level(sweep: Sweep, read: Reading, limit: float) -> dict[str, float]:
    """The layers with a matrix whose slope is beyond `limit`, with any constant that scales their output."""

    def as_used(sample: Sample, layer: str) -> float | None:
        value, nodes = read(sample, layer), sample.graph.weighted_by_layer.get(layer)
        return value and value * (output_factor(sample.graph, nodes[-1]) if nodes else 1.0)

    if sweep.is_deeper:
        limit = max(limit, math.log(DRIFT_WITH_DEPTH) / math.log(sweep.sizes[-1] / sweep.sizes[0]))
    slopes = {layer: sweep.slope(layer, as_used) for layer in sweep.matrices}
    return {layer: slope for layer, slope in slopes.items() if slope is not None and abs(slope) > limit}


def _trend(sweep: Sweep, what: str, slopes: dict[str, float]) -> str:
    clauses = []
    for verb, sign in (("grows", 1), ("fades", -1)):
        if layers := [layer for layer, slope in slopes.items() if slope * sign > 0]:
            typical = median(slopes[layer] for layer in layers)
            clauses.append(f"the {what} of {layers_listed(layers)} {verb} with size to the power {number(typical)}")
    return f"{', and '.join(clauses)}, from size {sweep.sizes[0]:g} to {sweep.sizes[-1]:g}."
