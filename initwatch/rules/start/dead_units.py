"""ReLU units that give zero for every sample get no gradient, and so stay dead."""

from __future__ import annotations

from initwatch.dataflow import Node
from initwatch.findings import Finding
from initwatch.planning.plans import LARGER, LEVEL_ENOUGH, Remedy
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layer, layers_of
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import FEWEST_DEAD_VALUES


def dead_nodes(context: RuleContext) -> list[Node]:
    """Dead layers that the signal has no way around. One fed with exact zeros is behind a gate, not dead."""
    graph = context.graph
    dead = [
        node
        for node in graph.nodes
        if (node.dead or 0.0) >= context.limits.dead and node.size >= FEWEST_DEAD_VALUES and node.inputs
        if graph.nodes[node.inputs[0]].rms and graph.depth[node.index] and node.layer in graph.selected
    ]
    return dead if graph.blocks(dead) else []


def at_start(context: RuleContext) -> Finding | None:
    dead = dead_nodes(context)
    if not dead or context.large_input:
        return None
    source = context.graph.nodes[dead[0].inputs[0]]
    share = dead[0].dead or 0.0
    message = (
        f"Dead units: {share:.0%} of the units after {layer(source.layer)} give zero for every sample, as what they "
        f"receive has mean {source.mean:.2g}."
    )
    layers = layers_of(context.graph.nodes[node.inputs[0]] for node in dead)
    return Finding("dead-units", "warning", "init", message, layers, evidence={"dead_fraction": share})


def remedy(context: RuleContext) -> Remedy:
    return Remedy(LARGER, rest_gain=LEVEL_ENOUGH)


RULES = (Rule("dead-units", at_start, "start", Rank.START + 40, leads_to=("stall",), remedy=remedy),)
