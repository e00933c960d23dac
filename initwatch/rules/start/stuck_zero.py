"""A zero weight that can never move."""

from __future__ import annotations

from initwatch.analysis.zeros import is_second_factor, stuck_weights
from initwatch.findings import Finding
from initwatch.planning.plans import Remedy
from initwatch.planning.schemes import Schemes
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
    return Finding("stuck-zero", "warning", "init", message, layers_of(stuck), evidence={"stuck_tensors": len(stuck)})


def remedy(context: RuleContext) -> Remedy:
    """Give the stuck weights values. Of two zero factors the second stays, as it moves once the first is drawn."""
    graph = context.graph
    stuck = [weight for weight in stuck_weights(graph) if not is_second_factor(graph, weight)]
    # A zero gain that is stuck suggests that every tensor was zeroed, the running statistics too.
    roles = ("embedding", "running-variance") if any(weight.role == "gain" for weight in stuck) else ("embedding",)
    zeroed = [weight for weight in graph.weights.values() if weight.is_zero and weight.role in roles]
    return Remedy(edits=list(map(Schemes(graph).edit, stuck + zeroed)))


RULES = (Rule("stuck-zero", check, "start", Rank.START + 15, leads_to=("stall",), remedy=remedy),)
