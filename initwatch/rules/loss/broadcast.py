"""A prediction and a target whose shapes make the loss compare every sample with every other."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import zip_longest

from initwatch.analysis.axes import has_features
from initwatch.analysis.loss import DISTANCE_LOSSES, LINEAR_STEPS, LossGraph
from initwatch.dataflow import DISTANCES, Comparison, Node, is_named_loss
from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.mistakes import mistake
from initwatch.rules.rule import Rank, Rule

ELEMENTWISE_LOSSES = DISTANCE_LOSSES | {"kl_div", "poisson_nll_loss", "gaussian_nll_loss"}
MATCH_SHAPES = Advice(
    "match-shapes",
    "Give both the same shape before they meet, with squeeze(-1) on the one or unsqueeze(-1) on the other.",
    "assert prediction.shape == target.shape",
)


def certain(context: RuleContext) -> Finding | None:
    loss = context.loss_graph
    return next((_finding(*found) for found in _broadcasts(loss) if _is_only_averaged(loss, *found)), None)


def suspected(context: RuleContext) -> Finding | None:
    return next((_finding(*found) for found in _broadcasts(context.loss_graph)), None)


def class_numbers(context: RuleContext) -> Finding | None:
    """An ensemble's outputs are rightly compared with one target, but that is no number of a class."""
    for node, target in context.loss_graph.distances:
        prediction, shape = target.shapes
        is_spread = len(prediction) == 2 and shape == (prediction[0], 1) and has_features(target.layout[1])
        classes = set(target.values)
        if is_spread and len(classes) > 2 and classes <= set(range(prediction[1])) and is_named_loss(node.operation):
            message = (
                f"Broadcast in the loss: {node.operation} compares each of {prediction[1]} outputs with the number of "
                "the sample's class. Class labels need cross_entropy, or a one-hot target."
            )
            return mistake("broadcast", node, message, MATCH_SHAPES)
    return None


def _broadcasts(loss: LossGraph) -> Iterator[tuple[Node, Comparison]]:
    for node, comparison in loss.comparisons:
        prediction, target = comparison.shapes
        if node.operation in ELEMENTWISE_LOSSES or node.kind in ("sum", "scale", "product"):
            joint = _joint(comparison)
            lengths = [size for size in prediction if size > 1]
            is_same = lengths == [size for size in target if size > 1]
            # The target itself may have been blown up, as when a column of values is added to a row of rewards.
            is_square = len(lengths) == 1 and [size for size in joint if size > 1] == 2 * lengths
            is_distance = (node, comparison) in loss.distances
            if math.prod(joint) > math.prod(prediction) and (is_same or (is_square and is_distance)):
                yield node, comparison


def _is_only_averaged(loss: LossGraph, node: Node, comparison: Comparison) -> bool:
    """A loss over pairs ranks them, takes the nearest, or sets them against pairs of predictions."""
    if is_named_loss(node.operation):
        return True
    if any(len(other.inputs) > 1 and _pairs_up(loss, other) for other in loss.tail if other is not node):
        return False
    for other in loss.below([node], loss.tail):
        is_linear = other.operation in LINEAR_STEPS or other.kind in ("sum", "scale")
        is_elementwise = other.size == node.size and not (
            node.kind == "sum" and (other.kind == "activation" or other.operation == "exp")
        )
        is_last = other.size == 1 and (other.operation in DISTANCES or other.kind == "spread")
        if other.span is not None or not (is_linear or is_elementwise or is_last):
            return False
    return node.kind != "sum" or not any("clamp" in other.operation for other in loss.below([node], loss.tail))


def _pairs_up(loss: LossGraph, node: Node) -> bool:
    parts = loss.inputs_of(node)
    return node.kind == "sum" and all(part.differentiable and part.size < node.size for part in parts)


def _joint(comparison: Comparison) -> tuple[int, ...]:
    return tuple(map(max, zip_longest(*map(reversed, comparison.shapes), fillvalue=1)))[::-1]


def _finding(node: Node, comparison: Comparison) -> Finding:
    prediction, target = comparison.shapes
    message = (
        f"Broadcast in the loss: in {node.operation}, a prediction of shape {prediction} meets a target of shape "
        f"{target}, which makes {_joint(comparison)}. Each prediction is compared with every sample's target, so the "
        "model can only learn their mean."
    )
    return mistake("broadcast", node, message, MATCH_SHAPES)


RULES = (
    Rule("broadcast", certain, "traced", Rank.MISTAKE + 35),
    Rule("broadcast", class_numbers, "traced", Rank.MISTAKE + 36),
    Rule("broadcast", suspected, "suspect", Rank.SUSPECT + 20, leads_to=("stall",)),
)
