"""Units that start the same and get the same gradient stay the same for ever."""

from __future__ import annotations

from initwatch.analysis.graph import Graph
from initwatch.analysis.zeros import ends_side_branch
from initwatch.dataflow import Node
from initwatch.findings import Finding
from initwatch.planning.plans import Remedy
from initwatch.planning.schemes import Schemes
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_listed, layers_of
from initwatch.rules.rule import Rank, Rule


def check(context: RuleContext) -> Finding | None:
    graph = context.graph
    culprits = [
        weight
        for weight in graph.weights.values()
        if weight.identical_units and weight.trainable and weight.layer in graph.selected and not weight.like
        if _stays_symmetric(graph, graph.node_of(weight))
    ]
    if not culprits:
        return None
    layers = layers_of(culprits)
    message = (
        f"Identical units: all units of {layers_listed(layers)} have the same weights, and the next layer treats them "
        "alike, so they get the same gradient. Each such layer can learn only one feature."
    )
    return Finding("identical-units", "warning", "init", message, layers, evidence={"layers": len(layers)})


def _stays_symmetric(graph: Graph, node: Node) -> bool:
    """Whatever reads the units must be constant too; a skip or a random layer tells them apart."""
    if node.kind == "recurrent":
        return all(weight.is_constant for weight in graph.weights_of(node))
    pending, readers = [node], []
    while pending:
        for below in graph.consumers[pending.pop().index]:
            if below.kind == "dense":
                readers.append(below)
            elif len(set(below.inputs)) > 1 or any(not w.is_constant for w in graph.weights_of(below, ["shift"])):
                return False
            else:
                pending.append(below)
    return bool(readers) and all(weight.is_constant for reader in readers for weight in graph.weights_of(reader))


def remedy(context: RuleContext) -> Remedy:
    """Redraw the matrices whose units are alike, except for zeros that end a side branch."""
    graph = context.graph
    alike = (weight for weight in graph.weights.values() if weight.identical_units)
    kept = {
        w.name
        for w in graph.weights.values()
        if w.is_zero and (graph.node_of(w).index in graph.branch_ends or ends_side_branch(graph, w))
    }
    schemes = Schemes(graph)
    return Remedy(edits=[schemes.edit(weight) for weight in alike if weight.name not in kept])


RULES = (Rule("identical-units", check, "start", Rank.START + 20, remedy=remedy),)
