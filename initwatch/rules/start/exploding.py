"""The signal, or the gradient, grows layer by layer until one step wrecks the weights."""

from __future__ import annotations

import math

from initwatch.analysis import gains
from initwatch.analysis.gains import Chain
from initwatch.analysis.graph import Stage
from initwatch.findings import Finding
from initwatch.planning.plans import LEVEL_ENOUGH, SMALLER, Remedy
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layer, layers_of, number, typical_stage
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.start import stacked_norms
from initwatch.rules.start.large_targets import matches_large_targets
from initwatch.rules.thresholds import SOUND_SCALE


def at_start(context: RuleContext) -> Finding | None:
    if matches_large_targets(context):
        return None
    findings = (check(context, trunk) for trunk in context.graph.trunks for check in (_forward, _backward))
    return next(filter(None, findings), None)


def _size(stage: Stage) -> float:
    """Of the part that depends on the input, so that a head's bias set to the targets' mean does not count."""
    size = stage.end.signal or stage.end.rms or 0.0
    return size if math.isfinite(size) else 0.0


def _forward(context: RuleContext, trunk: list[Stage]) -> Finding | None:
    graph, limits = context.graph, context.limits
    start = max(trunk[0].start.rms or 0.0, 1.0)
    peak = max(trunk, key=_size)
    overflowed = not math.isfinite(trunk[-1].end.rms or 0.0)
    for stage, limit in (
        (peak if overflowed else trunk[-1], limits.exploding_forward),
        (peak, limits.exploding_inside),
    ):
        growth, chain = _size(stage) / start, Chain.of(trunk[: trunk.index(stage) + 1], gains.forward).watched(graph)
        growing = chain.growing()
        by_fresh = gains.is_most_of(growing.fresh(graph).total, limit)
        if growing.stages and growth > limit * (1 if by_fresh else limits.trained_allowance):
            where = layer(stage.weighted[-1].layer)
            symptom = f"Exploding activations: {where} gives {number(growth)} times the size of the input."
            return _finding(context, trunk, growing, symptom, "signal", growth)
    return None


def _backward(context: RuleContext, trunk: list[Stage]) -> Finding | None:
    graph, limits = context.graph, context.limits
    chain = Chain.of(trunk, gains.backward).watched(graph)
    growing = chain.growing()
    if not growing.stages or stacked_norms.is_their_doing(graph, growing):
        return None
    growth = chain.gradient_growth
    normalised = growing.only(lambda stage, _: stage.is_normalised)
    by_norms = gains.is_most_of(normalised.total, growing.total)
    has_skips = any(node.index in graph.residual_sums for stage in normalised.stages for node in stage.nodes)
    limit = limits.exploding_backward
    if by_norms:
        limit = limits.exploding_residual if has_skips else limits.exploding_normalised
    if growth <= limit * (1 if gains.is_most_of(growing.fresh(graph).total, limit) else limits.trained_allowance):
        return None
    first = layer(chain.stages[0].weighted[0].layer)
    symptom = f"Exploding gradients: the input of {first} gets {number(chain.total)} times the last layer's gradient."
    return _finding(context, trunk, growing, symptom, "gradient", chain.total)


def _finding(
    context: RuleContext, trunk: list[Stage], growing: Chain, symptom: str, what: str, total: float
) -> Finding:
    if gains.is_most_of(max(growing.gains) / SOUND_SCALE, growing.total):
        growing = growing.only(lambda _, gain: gain == max(growing.gains))
    first = growing.stages[0]
    if len(growing.stages) == 1:
        where = layer(first.weighted[-1].layer)
        where = where if len(first.weighted) == 1 else f"the block that ends in {where}"
        reason = f"{where[0].upper()}{where[1:]} alone multiplies the {what} by {number(growing.typical)}."
    else:
        onset = "" if first in trunk[:2] else f", from {layer(first.weighted[0].layer)} on"
        stage = typical_stage(growing.stages, context.record)
        reason = f"Each {stage} multiplies the {what} by {number(growing.typical)}{onset}."
    layers = layers_of(node for stage in growing.stages for node in stage.weighted)
    evidence = {"gain_per_layer": growing.typical, f"{what}_gain": total}
    return Finding("exploding", "warning", "init", f"{symptom} {reason}", layers, evidence=evidence)


def remedy(context: RuleContext) -> Remedy:
    return Remedy(SMALLER, shrinks_branches=True, rest_gain=LEVEL_ENOUGH)


RULES = (Rule("exploding", at_start, "start", Rank.START, remedy=remedy),)
