"""A loss that counts none of the batch's targets."""

from __future__ import annotations

from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.mistakes import mistake
from initwatch.rules.rule import Rank, Rule

CHECK_LABELS = Advice(
    "check-targets",
    "Look at how the labels are masked. Truncation may have cut off the part that has labels, or the mask is inverted.",
)


def check(context: RuleContext) -> Finding | None:
    loss = context.loss_graph
    if any((head.grad_norm or 0.0) > 0 for head in loss.heads):
        return None
    for node, target in loss.comparisons:
        if not target.values:
            why = (
                f"every label equals the ignore_index of {node.operation}"
                if target.ignored and all(target.shapes[1])
                else None
            )
            why = why or f"the mask leaves {node.operation} no label at all"
        elif node.kind in ("scale", "product") and target.lowest == target.highest == 0 and len(target.values) > 1:
            why = "the mask that the loss is multiplied by is zero for every label"
        else:
            continue
        message = f"Every label is ignored: {why}, so the batch has no target to learn from."
        return mistake("ignored-labels", node, message, CHECK_LABELS, "data")
    return None


RULES = (Rule("ignored-labels", check, "traced", Rank.MISTAKE - 90),)
