"""Inputs far from unit scale, with nothing in the model to bring them back."""

from __future__ import annotations

import math
from statistics import median_high

from initwatch.analysis.graph import Stage, ratio
from initwatch.dataflow import Node
from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.mistakes import levels_off_above, mistake
from initwatch.rules.phrases import NORMALISE_INPUTS, layer, number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import LEFT_OVER, MADE_UP, SOUND_SCALE

FEW_FEATURES = 32
"""Where more than these are large, as the middle pixels of images are, they are the usual ones."""
USE_REAL_BATCH = Advice("use-real-data", "Check the data loader, and give check() a real batch.")
NORMALISE_FEATURES = Advice(
    "normalize-inputs",
    "Standardise each feature with its own mean and standard deviation.",
    "x = (x - train_x.mean(0)) / train_x.std(0)",
)


def check(context: RuleContext) -> Finding | None:
    graph, limits, adaptive = context.graph, context.limits, context.is_adaptive
    if graph.inputs and all(node.rms == 0 for node in graph.inputs):
        message = "Inputs off scale: every input is zero, so nothing can be said about the weights."
        return Finding(
            "input-scale", "warning", "data", message, evidence={"input_size": 0.0}, advice=(USE_REAL_BATCH,)
        )
    if finding := _one_feature(context):
        return finding
    large = context.large_input
    if large is not None:
        saturates = any((node.saturated or 0.0) > limits.saturated_alone for node in large.nodes)
        limit = limits.large_inputs_adaptive if adaptive and not saturates else limits.large_inputs
        if (large.start.rms or 0.0) > limit:
            return _finding(large, f"have size {number(large.start.rms or 0)}, where about 1 is expected")
    limit = limits.small_inputs_adaptive if adaptive else limits.small_inputs
    for first, *_ in graph.trunks:
        # Both as they arrive and after the first stage, in which a norm or a large weight may make up for it.
        shares = [ratio(node.signal, max(node.rms or 0.0, 1.0)) for node in (first.start, first.end)]
        if shares[0] and shares[0] < limit and shares[1] is not None and shares[1] < MADE_UP * limit:
            return _finding(first, f"differ by only {number(first.start.signal or 0)} from sample to sample")
    return None


def _one_feature(context: RuleContext) -> Finding | None:
    """A norm after the first layer does not help, as that feature has drowned the others by then."""
    limit = context.limits.off_scale_feature
    for node in context.graph.nodes:
        sizes = [size for size in node.feature_sizes if size > 0]
        if len(sizes) < 2 or not math.isfinite(sum(sizes)):
            continue
        largest, usual = max(sizes), sorted(sizes)[max((len(sizes) - 1) // 2, len(sizes) - FEW_FEATURES)]
        is_passed_on = node.kind == "recurrent" or (node.rms or 0.0) > SOUND_SCALE
        if largest > limit * max(usual, 1.0) and is_passed_on:
            return _feature_finding(node, largest, usual, "drowns")
    return None


def small_feature(context: RuleContext) -> Finding | None:
    for node in context.loss_graph.nodes:
        sizes = [size for size in node.feature_sizes if size > 0]
        if 1 < len(sizes) <= 2 * FEW_FEATURES and min(sizes) * context.limits.off_scale_feature**1.5 < (
            usual := median_high(sizes)
        ):
            return _feature_finding(node, min(sizes), usual, "is drowned by")
    return None


def small_feature_once_level(context: RuleContext) -> Finding | None:
    return small_feature(context) if levels_off_above(context, LEFT_OVER) else None


def _feature_finding(node: Node, size: float, usual: float, effect: str) -> Finding:
    column = node.feature_sizes.index(size)
    message = (
        f"One feature off scale: of the values that reach {layer(node.layer)}, feature {column} has size "
        f"{number(size)} where the usual column has {number(usual)}, so it {effect} the others."
    )
    return mistake("input-scale", node, message, NORMALISE_FEATURES, "data", feature=column, feature_size=size)


def _finding(stage: Stage, problem: str) -> Finding:
    message = f"Inputs off scale: the values that reach {layer(stage.weighted[0].layer)} {problem}."
    evidence = {"input_size": stage.start.rms or 0.0, "input_mean": stage.start.mean or 0.0}
    return mistake("input-scale", stage.weighted[0], message, NORMALISE_INPUTS, "data", **evidence)


RULES = (
    Rule("input-scale", check, "traced", Rank.DATA),
    Rule("input-scale", small_feature, "suspect", Rank.SUSPECT + 45, leads_to=("stall",)),
    Rule("input-scale", small_feature_once_level, "later", Rank.SUSPECT + 46, leads_to=("stall",)),
)
