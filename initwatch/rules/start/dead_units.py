"""ReLU units that give zero for every sample get no gradient, and so stay dead."""

from __future__ import annotations

from initwatch.dataflow import Node
from initwatch.findings import Finding
from initwatch.planning.plans import LARGER, LEVEL_ENOUGH, Remedy
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import damage_advice, damage_reason, layer, layers_of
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


def in_mid_run(context: RuleContext) -> Finding | None:
    graph, layers = context.first_graph, context.record.layers
    dead = {name: stats.dead_fraction or 0.0 for name, stats in layers.items()}
    dead = {name: share for name, share in dead.items() if share >= context.limits.dead}
    if graph is None or not dead:
        return None
    nodes = [
        node
        for node in graph.nodes
        if node.dead is not None and node.dead < context.limits.dead and node.size >= FEWEST_DEAD_VALUES and node.inputs
        if node.layer in dead or graph.nodes[node.inputs[0]].layer in dead
    ]
    if not graph.blocks(nodes) or context.is_solved:
        return None
    name, cause = next(iter(dead)), context.blame_for_damage()
    message = f"Dead units: {dead[name]:.0%} of {layer(name)} has died since the start. {damage_reason(cause)}"
    evidence = {"dead_fraction": dead[name], "largest_update": context.peak_update}
    return Finding("dead-units", "warning", cause, message, tuple(dead), evidence=evidence, advice=damage_advice(cause))


def remedy(context: RuleContext) -> Remedy:
    return Remedy(LARGER, rest_gain=LEVEL_ENOUGH)


RULES = (
    Rule("dead-units", at_start, "start", Rank.START + 40, leads_to=("stall",), remedy=remedy),
    Rule("dead-units", in_mid_run, "later", Rank.SYMPTOM + 50, symptom_of="stall", leads_to=("stall",)),
)
