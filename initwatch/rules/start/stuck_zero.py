"""A zero weight that can never move."""

from __future__ import annotations

from initwatch.analysis.zeros import is_second_factor, stuck_weights
from initwatch.dataflow import RECTIFIERS
from initwatch.findings import Finding
from initwatch.planning.edits import restored
from initwatch.planning.plans import Remedy
from initwatch.planning.schemes import Schemes
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_of, listed
from initwatch.rules.rule import Rank, Rule


def check(context: RuleContext) -> Finding | None:
    graph = context.graph
    stuck = stuck_weights(graph) if graph.trunks else []
    if not stuck:
        return None
    message = (
        f"Stuck at zero: {listed([weight.name for weight in stuck])} can never get a gradient. A zero weight moves "
        "only if its input is not zero and a gradient reaches its output."
    )
    if any((met := graph.follower(graph.node_of(w)).activation) and met.operation in RECTIFIERS for w in stuck):
        message += " The ReLU that follows passes none back at zero."
    return Finding("stuck-zero", "warning", "init", message, layers_of(stuck), evidence={"stuck_tensors": len(stuck)})


def remedy(context: RuleContext) -> Remedy:
    """Give the stuck weights values. Of two zero factors the second stays, as it moves once the first is drawn."""
    graph = context.graph
    stuck = [weight for weight in stuck_weights(graph) if not is_second_factor(graph, weight)]
    weights = graph.weights.values()
    edits = list(map(Schemes(graph).edit, stuck + [w for w in weights if w.is_zero and w.role == "embedding"]))
    if any(weight.role == "gain" for weight in stuck):  # every tensor may have been zeroed, the statistics too
        edits += filter(None, (restored(w) for w in weights if w.is_zero and w.role == "running-variance"))
    return Remedy(edits=edits)


RULES = (Rule("stuck-zero", check, "start", Rank.START + 15, leads_to=("stall",), remedy=remedy),)
