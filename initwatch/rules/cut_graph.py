"""Trainable layers that the loss's gradient never reaches."""

from __future__ import annotations

from initwatch.findings import Advice, Finding
from initwatch.rules.phrases import layers_listed
from initwatch.rules.situation import Situation

RECONNECT = Advice(
    "reconnect-graph",
    "Search the code that follows the last of these layers for .detach(), .data, .item(), .numpy(), torch.tensor(x) or an argmax. If "
    "they are meant to stay as they are, freeze them with requires_grad_(False).",
)


def check(situation: Situation) -> Finding | None:
    graph, starved = situation.graph, set(situation.record.without_gradient)
    # Under no_grad it is deliberate, and off the trunk it is an unused head or a teacher.
    nodes = [node for node in graph.nodes if node.layer in starved and node.weights and node.tracks_gradient]
    unheld = set(situation.record.optimizer.outside if situation.record.optimizer else ())
    nodes = [node for node in nodes if node.layer not in unheld]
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
