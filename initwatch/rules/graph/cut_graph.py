"""Trainable layers that the loss's gradient never reaches."""

from __future__ import annotations

from initwatch.analysis.graph import Graph
from initwatch.dataflow import Node
from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layer, layers_listed, layers_of
from initwatch.rules.rule import Rank, Rule

STEP_FUNCTIONS = frozenset({"round", "floor", "ceil", "trunc", "sign", "sgn"})
RECONNECT = Advice(
    "reconnect-graph",
    "Search the code that follows the last of these layers for .detach(), .data, .item(), .numpy(), torch.tensor(x) "
    "or an argmax. If they are meant to stay as they are, freeze them with requires_grad_(False).",
)
STRAIGHT_THROUGH = Advice(
    "reconnect-graph", "Pass the gradient straight through it.", "x = x + (x.round() - x).detach()"
)


def check(context: RuleContext) -> Finding | None:
    graph, starved = context.graph, set(context.record.without_gradient)
    # Under no_grad it is deliberate, and off the trunk it is an unused head or a teacher.
    nodes = [node for node in graph.nodes if node.layer in starved and node.weights and node.tracks_gradient]
    unheld = set(context.record.optimizer.outside if context.record.optimizer else ())
    nodes = [node for node in nodes if node.layer not in unheld]
    steps = [node for node in graph.nodes if _is_flat_step(graph, node)]
    if graph.blocks(steps):
        where = steps[0].layer
        message = (
            f"Cut in the graph: {steps[0].operation} in {layer(where)} has zero slope, so no gradient gets past it."
        )
        return Finding("cut-graph", "warning", "code", message, layers_of(steps), advice=(STRAIGHT_THROUGH,))
    if not graph.blocks(nodes):
        return None
    layers = tuple(dict.fromkeys(node.layer or "" for node in nodes))
    message = (
        f"Cut in the graph: no gradient reaches {layers_listed(layers[::-1])}, though the output depends on "
        "trainable weights there."
    )
    return Finding(
        "cut-graph", "warning", "code", message, layers, evidence={"layers": len(layers)}, advice=(RECONNECT,)
    )


def _is_flat_step(graph: Graph, node: Node) -> bool:
    is_step = node.operation in STEP_FUNCTIONS and bool(node.grad_norm) and graph.depth[node.index] > 0
    return is_step and graph.nodes[node.inputs[0]].grad_norm == 0


RULES = (Rule("cut-graph", check, "traced", Rank.MISTAKE + 90, leads_to=("stall",)),)
