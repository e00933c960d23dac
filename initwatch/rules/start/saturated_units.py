"""Tanh and sigmoid units driven into their flat ends."""

from __future__ import annotations

from initwatch.findings import Finding
from initwatch.planning.plans import SMALLER, Remedy
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layer, layers_of, number
from initwatch.rules.rule import Rank, Rule


def check(context: RuleContext) -> Finding | None:
    graph, limits = context.graph, context.limits
    for trunk in graph.trunks:
        stages = [stage for stage in trunk[bool(context.large_input) :] if graph.is_fresh(stage.weighted)]
        nodes = [node for stage in stages for node in stage.nodes if (node.saturated or 0.0) > limits.saturated]
        worst = max(nodes, key=lambda node: node.saturated or 0.0, default=None)
        if worst is None or not graph.blocks(nodes):
            continue
        share, source = worst.saturated or 0.0, graph.nodes[worst.inputs[0]]
        if len(nodes) > 1 or share > limits.saturated_alone:
            message = (
                f"Saturated units: {share:.0%} of the {worst.operation} values after {layer(source.layer)} lie where "
                f"the curve is flat, as what they receive has size {number(source.rms or 0)}."
            )
            layers = layers_of(graph.nodes[node.inputs[0]] for node in nodes)
            return Finding(
                "saturated-units", "warning", "init", message, layers, evidence={"saturated_fraction": share}
            )
    return None


RULES = (Rule("saturated-units", check, "start", Rank.START + 45, remedy=lambda _: Remedy(SMALLER)),)
