"""An activation on the output that keeps it from the values that the loss asks for."""

from __future__ import annotations

import math
from statistics import fmean

from initwatch.analysis.axes import has_features
from initwatch.analysis.bounds import Bounds
from initwatch.analysis.loss import LossGraph
from initwatch.dataflow import RECTIFIERS, Comparison, Node
from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.loss.loss_input import NEED_LOGITS
from initwatch.rules.mistakes import mistake
from initwatch.rules.phrases import ACTIVATION_NAMES
from initwatch.rules.rule import Rank, Rule

NARROW_LOGITS = 2.0
"""Logits that differ by no more than this give no class of ten a probability above 0.45."""
SEVERAL_LABELS = 1.25
"""Targets that add up to more than this for each sample are no distribution."""

REMOVE = Advice("remove-activation", "Remove that activation, or scale the targets into its range.")
REMOVE_FROM_LOGITS = Advice("remove-activation", "Remove that activation: logits must be free to take any value.")
USE_SIGMOID = Advice("remove-activation", "For several labels a sample, pass the logits to BCEWithLogitsLoss.")


def beyond_reach(context: RuleContext) -> Finding | None:
    loss = context.loss_graph
    for node, target in loss.comparisons:
        bounds = loss.bounds.get(target.prediction)
        is_distance = (node, target) in loss.distances
        if bounds is None or not (target.is_given and target.values) or not (is_distance or _is_binary(node)):
            continue
        if (share := _unreachable(target, bounds)) > context.limits.unreachable:
            message = (
                f"Targets beyond the output's reach: after {_name(bounds)} it {_range(bounds)}, and the targets range "
                f"from {target.lowest:.3g} to {target.highest:.3g}."
            )
            return mistake("output-range", bounds.by, message, REMOVE, unreachable=share)
        is_whole = bounds.are_probabilities and bounds.by.size == math.prod(target.shapes[0])
        span = bounds.by.span if bounds.by.operation == "softmax" and is_whole else None
        if (
            span
            and has_features(span.along)
            and (total := fmean(target.values) * span.width) > SEVERAL_LABELS
            and span.width <= 64
        ):
            message = (
                f"Targets beyond the output's reach: after softmax it adds up to 1, and a sample's targets add up to "
                f"about {total:.2g}."
            )
            return mistake("output-range", bounds.by, message, USE_SIGMOID, total=total)
    return None


def narrow_logits(context: RuleContext) -> Finding | None:
    return _bounded_logits(context.loss_graph, certain=True)


def rectified_logits(context: RuleContext) -> Finding | None:
    return _bounded_logits(context.loss_graph, certain=False)


def _bounded_logits(loss: LossGraph, *, certain: bool) -> Finding | None:
    """Logits of a softmax may all be positive, as long as every class gets a gradient."""
    for node in loss.tail:
        bounds = loss.bounds.get(node.inputs[0]) if node.operation in NEED_LOGITS and node.inputs else None
        if bounds is None or bounds.are_probabilities or not _feeds_loss(loss, node):
            continue
        is_activation = bounds.by.kind == "activation"
        is_narrow = is_activation and bounds.high - bounds.low <= NARROW_LOGITS
        is_one_sided = NEED_LOGITS[node.operation] == "sigmoid" and not bounds.low < 0 < bounds.high
        is_rectified = bounds.by.operation in RECTIFIERS and (bool(bounds.by.dead) or not certain)
        if is_narrow or is_rectified or (is_one_sided and (is_activation or bounds.by.operation == "log_softmax")):
            message = (
                f"Logits with a limited range: after {_name(bounds)} the input of {node.operation} {_range(bounds)}, "
                "so the model cannot become sure of its answers."
            )
            return mistake("output-range", bounds.by, message, REMOVE_FROM_LOGITS)
    return None


def _feeds_loss(loss: LossGraph, node: Node) -> bool:
    """Unlike a gate or an attention weight."""
    return any(node.index in (other.index, target.prediction) for other, target in loss.comparisons)


def _is_binary(node: Node) -> bool:
    return node.operation == "binary_cross_entropy"


def _unreachable(target: Comparison, bounds: Bounds) -> float:
    """The least squared error that the bounds allow, over that of a constant guess."""
    mean = fmean(target.values)
    variance = fmean((value - mean) * (value - mean) for value in target.values)
    gaps = [max(bounds.low - value, value - bounds.high, 0.0) for value in target.values]
    return fmean(gap * gap for gap in gaps) / variance if 0 < variance < math.inf else 0.0


def _name(bounds: Bounds) -> str:
    return ACTIVATION_NAMES.get(bounds.by.operation, bounds.by.operation)


def _range(bounds: Bounds) -> str:
    if bounds.high == math.inf:
        return "is never negative" if bounds.low == 0 else f"is never below {bounds.low:.3g}"
    if bounds.low == -math.inf:
        return f"is never above {bounds.high:.3g}"
    return f"lies between {bounds.low:.3g} and {bounds.high:.3g}"


RULES = (
    Rule("output-range", beyond_reach, "traced", Rank.MISTAKE + 40),
    Rule("output-range", narrow_logits, "traced", Rank.MISTAKE + 41),
    Rule("output-range", rectified_logits, "suspect", Rank.SUSPECT + 30, leads_to=("stall",)),
)
