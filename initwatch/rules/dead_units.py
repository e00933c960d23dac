"""ReLU units that give zero for every sample get no gradient, and so stay dead."""

from __future__ import annotations

from initwatch.dataflow import Node
from initwatch.findings import Finding
from initwatch.rules.phrases import damage_advice, damage_reason, layer, layers_of
from initwatch.rules.situation import Situation
from initwatch.rules.thresholds import FEWEST_DEAD_VALUES


def dead_nodes(situation: Situation) -> list[Node]:
    """Dead layers that the signal has no way around. One fed with exact zeros is behind a gate, not dead."""
    graph = situation.graph
    dead = [
        node
        for node in graph.nodes
        if (node.dead or 0.0) >= situation.limits.dead and node.size >= FEWEST_DEAD_VALUES and node.inputs
        if graph.nodes[node.inputs[0]].rms and graph.depth[node.index] and node.layer in graph.selected
    ]
    return dead if graph.blocks(dead) else []


def at_start(situation: Situation) -> Finding | None:
    dead = dead_nodes(situation)
    if not dead or situation.large_input:
        return None
    source = situation.graph.nodes[dead[0].inputs[0]]
    share = dead[0].dead or 0.0
    message = (
        f"Dead units: {share:.0%} of the units after {layer(source.layer)} give zero for every sample, as what they "
        f"receive has mean {source.mean:.2g}."
    )
    layers = layers_of(situation.graph.nodes[node.inputs[0]] for node in dead)
    return Finding("dead-units", "warning", "init", message, layers, evidence={"dead_fraction": share})


def in_mid_run(situation: Situation) -> Finding | None:
    graph, layers = situation.first_graph, situation.record.layers
    dead = {name: stats.dead_fraction or 0.0 for name, stats in layers.items()}
    dead = {name: share for name, share in dead.items() if share >= situation.limits.dead}
    if graph is None or not dead:
        return None
    nodes = [
        node
        for node in graph.nodes
        if node.dead is not None
        and node.dead < situation.limits.dead
        and node.size >= FEWEST_DEAD_VALUES
        and node.inputs
        if node.layer in dead or graph.nodes[node.inputs[0]].layer in dead
    ]
    if not graph.blocks(nodes) or situation.is_solved:
        return None
    name, cause = next(iter(dead)), situation.blame_for_damage()
    message = f"Dead units: {dead[name]:.0%} of {layer(name)} has died since the start. {damage_reason(cause)}"
    evidence = {"dead_fraction": dead[name], "largest_update": situation.peak_update}
    return Finding("dead-units", "warning", cause, message, tuple(dead), evidence=evidence, advice=damage_advice(cause))
