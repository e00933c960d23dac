"""A zero weight that can never move."""

from __future__ import annotations

from initwatch.analysis.zeros import stuck_weights
from initwatch.findings import Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_of, listed
from initwatch.rules.rule import Rank, Rule


def check(context: RuleContext) -> Finding | None:
    stuck = stuck_weights(context.graph) if context.graph.trunks else []
    if not stuck:
        return None
    message = (
        f"Stuck at zero: {listed([weight.name for weight in stuck])} can never get a gradient. A zero weight moves "
        "only if its input is not zero and a gradient reaches its output, and a ReLU passes none back at zero."
    )
    return Finding("stuck-zero", "warning", "init", message, layers_of(stuck), evidence={"weights": len(stuck)})


RULES = (Rule("stuck-zero", check, "start", Rank.START + 15, leads_to=("stall",)),)
