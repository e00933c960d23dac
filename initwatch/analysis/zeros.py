"""Tell a zero that is a gate from a zero that can never move."""

from __future__ import annotations

from initwatch.analysis.graph import Graph, Stage
from initwatch.dataflow import RECTIFIERS, Node, Weight

FACTOR_ROLES = frozenset({"matrix", "gain", "scale"})
"""A zero in one of these blocks the signal and its gradient alike."""


def stuck_weights(graph: Graph) -> list[Weight]:
    """Zero weights that still get no gradient once every gate that can open has opened."""
    closed = {name for name, weight in graph.weights.items() if weight.is_zero and name in graph.uses}
    if not any(_is_factor(graph.weights[name]) and graph.weights[name].trainable for name in closed):
        return []
    while opened := _opening(graph, closed):
        closed -= opened
    return [
        weight
        for weight in graph.weights.values()
        if weight.name in closed and _is_stuck(graph, weight) and weight.layer in graph.selected
    ]


def gates_in_series(graph: Graph) -> list[Weight]:
    """Zero weights with no way around them, one for each stage, on the trunk that has the most."""

    def gates(trunk: list[Stage]) -> list[Weight]:
        plain = ([graph.weights[name] for node in s.nodes for name in node.weights] for s in trunk if s.is_plain)
        return [gate for own in plain if (gate := next((w for w in own if w.is_zero and _is_factor(w)), None))]

    return [gate for gate in max(map(gates, graph.trunks), key=len, default=[]) if gate.layer in graph.selected]


def ends_side_branch(graph: Graph, weight: Weight) -> bool:
    """Whether its output is only added to a live signal, as that of LoRA's B is. A zero there is deliberate."""
    below = graph.consumers[graph.node_of(weight).index]
    below = graph.consumers[below[0].index] if below and below[0].kind == "scale" else below
    return any(node.kind == "sum" and any(graph.nodes[index].rms for index in node.inputs) for node in below)


def is_second_factor(graph: Graph, weight: Weight) -> bool:
    """Whether it ends a side branch straight after another zero matrix, as LoRA's B does if A is zero too."""
    sources = (graph.nodes[index] for index in graph.node_of(weight).inputs[:1])
    follows_zero = any(w.is_zero for source in sources for w in graph.weights_of(source, ["matrix"]))
    return follows_zero and ends_side_branch(graph, weight)


def _is_factor(weight: Weight) -> bool:
    """A zero that is first computed with, as in `1 + weight`, need not block anything."""
    return weight.role in FACTOR_ROLES and weight.multiplier is not None


def _is_stuck(graph: Graph, weight: Weight) -> bool:
    """Where no gradient is tracked at all, the cause is a cut in the graph, and not the zero."""
    uses = [node for node in graph.uses[weight.name] if node.index in graph.above_end and node.grad_norm is not None]
    return _is_factor(weight) and weight.trainable and bool(uses)


def _opening(graph: Graph, closed: set[str]) -> set[str]:
    alive: list[bool] = []
    for node in graph.nodes:
        alive.append(_is_alive(graph, node, closed, alive))
    reached = [bool(node.grad_norm) for node in graph.nodes]
    opened = set()
    for node in reversed(graph.nodes):
        if not reached[node.index]:
            continue
        fed = not node.inputs or any(alive[index] for index in node.inputs)
        for weight in (graph.weights[name] for name in node.weights if name in closed):
            if weight.trainable and (fed or not _is_factor(weight) or weight.has_gradient):
                opened.add(weight.name)
        if not _is_blocked(graph, node, closed):
            for position, index in enumerate(node.inputs):
                reached[index] |= _passes_gradient(graph, node, position, alive)
    return opened


def _is_blocked(graph: Graph, node: Node, closed: set[str]) -> bool:
    return any(name in closed and _is_factor(graph.weights[name]) for name in node.weights)


def _is_alive(graph: Graph, node: Node, closed: set[str], alive: list[bool]) -> bool:
    """Whether its output is, or will become, anything but zero."""
    if node.rms:
        return True
    if _is_dead(graph, node):
        return False
    if any(name not in closed for name in node.weights if graph.weights[name].role in ("bias", "shift", "embedding")):
        return True
    inputs = [alive[index] for index in node.inputs]
    if node.kind == "attention":
        return inputs[2] if len(inputs) > 2 else any(inputs)
    fed = all(inputs) if node.kind == "product" else any(inputs) or (node.kind == "input" and node.rms is None)
    return fed and not _is_blocked(graph, node, closed)


def _is_dead(graph: Graph, node: Node) -> bool:
    """A rectifier that has input and still gives nothing: no gate's opening will change that."""
    return node.operation in RECTIFIERS and node.rms == 0 and any(graph.nodes[index].rms for index in node.inputs)


def _passes_gradient(graph: Graph, node: Node, position: int, alive: list[bool]) -> bool:
    others = [alive[index] for other, index in enumerate(node.inputs) if other != position]
    if node.operation in RECTIFIERS:
        return alive[node.inputs[position]] and not _is_dead(graph, node)
    if node.kind == "attention":
        return position >= 2 or all(others[:2])
    return all(others) if node.kind == "product" else True
