"""Targets that the loss is not defined for."""

from __future__ import annotations

import math

from initwatch.analysis.loss import LossGraph
from initwatch.dataflow import Comparison, Node
from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.mistakes import mistake
from initwatch.rules.phrases import number
from initwatch.rules.rule import Rank, Rule

NEED_PROBABILITIES = frozenset(
    {"binary_cross_entropy_with_logits", "multilabel_soft_margin_loss", "cross_entropy", "kl_div"}
)
NEED_SIGNS = frozenset({"soft_margin_loss", "hinge_embedding_loss", "margin_ranking_loss", "cosine_embedding_loss"})
ROUNDING = 0.05
"""Interpolated masks overshoot their range by a little."""

TO_UNIT_RANGE = Advice(
    "rescale-targets",
    "Bring the targets between 0 and 1: divide a mask by 255, and code two classes as 0 and 1.",
)
TO_PROBABILITIES = Advice(
    "rescale-targets", "Apply softmax to a teacher's logits, or tell kl_div with log_target=True."
)
TO_SIGNS = Advice("rescale-targets", "Code the two classes as -1 and 1.", "targets = 2 * targets - 1")


def check(context: RuleContext) -> Finding | None:
    loss = context.loss_graph
    for node, target in loss.comparisons:
        if target.is_index or not target.values or not math.isfinite(target.highest - target.lowest):
            continue
        is_by_hand = node.kind in ("scale", "product")
        name = "the loss" if is_by_hand else node.operation
        evidence = {"lowest": target.lowest, "highest": target.highest}
        is_outside = target.lowest < -ROUNDING or target.highest > 1 + ROUNDING
        if is_outside and (_is_binary_by_hand(loss, target) if is_by_hand else _needs_probabilities(node, target)):
            message = (
                f"Targets out of range: {name} needs targets between 0 and 1, and they run from "
                f"{target.lowest:.3g} to {target.highest:.3g}."
            )
            if node.operation in ("kl_div", "cross_entropy") and target.lowest < 0:
                message += " They look like logits or log-probabilities, not the probabilities of a softmax."
                return mistake("target-range", node, message, TO_PROBABILITIES, "code", **evidence)
            return mistake("target-range", node, message, TO_UNIT_RANGE, "data", **evidence)
        if set(target.values) == {0, 1} and (node.operation in NEED_SIGNS or (is_by_hand and _is_hinge(loss, node))):
            message = (
                f"Targets out of range: {name} needs labels of -1 and 1, and is given 0 and 1. "
                f"The {number(100 * target.values.count(0) / len(target.values))}% that are 0 are not pushed apart."
            )
            return mistake("target-range", node, message, TO_SIGNS, "data", **evidence)
    return None


def _needs_probabilities(node: Node, target: Comparison) -> bool:
    return node.operation in NEED_PROBABILITIES and not target.is_swapped


def _is_binary_by_hand(loss: LossGraph, target: Comparison) -> bool:
    """It is an 8-bit mask, or one minus it weighs the other half of a binary cross-entropy."""
    others = (other for _, other in loss.comparisons if other is not target and other.shapes == target.shapes)
    has_complement = any(math.isclose(other.lowest + target.highest, 1, abs_tol=1e-3) for other in others)
    return (has_complement and target.highest > 0) or set(target.values) == {0, 255}


def _is_hinge(loss: LossGraph, product: Node) -> bool:
    """`relu(margin - target * score)`, for a score that can have either sign."""
    assert product.comparison is not None
    margins = [node for node in loss.graph.consumers[product.index] if node.operation == "rsub"]
    after = (node.operation for margin in margins for node in loss.graph.consumers[margin.index])
    is_score = loss.nodes[product.comparison.prediction].kind == "dense"
    return is_score and any(name.startswith(("relu", "clamp", "max")) for name in after)


RULES = (Rule("target-range", check, "traced", Rank.MISTAKE + 25),)
