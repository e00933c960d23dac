"""Works out the range of values that an output can take, from the operations that make it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from initwatch.dataflow import SQUASHERS, Node

INF = math.inf
RANGES: dict[str, tuple[float, float]] = {
    **SQUASHERS,
    **dict.fromkeys(("relu", "softplus", "exp", "abs", "square", "sqrt"), (0.0, INF)),
    **dict.fromkeys(("softsign", "sin", "cos", "normalize"), (-1.0, 1.0)),
    "log_sigmoid": (-INF, 0.0),
    "relu6": (0.0, 6.0),
    "gelu": (-0.17, INF),
    "silu": (-0.28, INF),
    "mish": (-0.31, INF),
    "hardswish": (-0.38, INF),
    "selu": (-1.76, INF),
}
KEEP_RANGE = ("mean", "stack", "cat", "index", "gather", "interpolate", "max_pool", "avg_pool", "adaptive_", "amax")
"""Beginnings of the names of functions that pick or average values."""


class Bounds(NamedTuple):
    low: float
    high: float
    by: Node
    """The operation that sets them."""

    @property
    def are_probabilities(self) -> bool:
        """They span 0 to 1, give or take an epsilon or a clamp."""
        return abs(self.low) < 0.01 and abs(self.high - 1) < 0.01


def bounds_of(tail: Sequence[Node], nodes: Sequence[Node]) -> dict[int, Bounds]:
    """`tail` is in execution order. A node that is not in the result may take any value."""
    found: dict[int, Bounds] = {}
    for node in tail:
        if (bounds := _bounds(node, found, nodes)) is not None:
            found[node.index] = bounds
    return found


def is_softmax(node: Node, nodes: Sequence[Node]) -> bool:
    """Torch's, an exponential divided by its own sum, or the exponential of a log_softmax."""
    if "div" in node.operation and len(node.inputs) == 2:
        return nodes[node.inputs[0]].operation == "exp" and nodes[node.inputs[1]].span is not None
    is_undone_log = node.operation == "exp" and bool(node.inputs) and is_log_softmax(nodes[node.inputs[0]], nodes)
    return is_undone_log or node.operation == "softmax"


def is_log_softmax(node: Node, nodes: Sequence[Node]) -> bool:
    """Torch's, or values less their own logsumexp, as torch.distributions has it."""
    if node.operation == "sub" and len(node.inputs) == 2:
        total = nodes[node.inputs[1]]
        return total.operation == "logsumexp" and total.inputs == node.inputs[:1]
    return node.operation == "log_softmax"


def _bounds(node: Node, found: Mapping[int, Bounds], nodes: Sequence[Node]) -> Bounds | None:
    name = node.operation
    if is_softmax(node, nodes):
        return Bounds(0.0, 1.0, node)
    if is_log_softmax(node, nodes):
        return Bounds(-INF, 0.0, node)
    if name in RANGES:
        return Bounds(*RANGES[name], node)
    inputs = [found.get(index, Bounds(-INF, INF, node)) for index in node.inputs]
    if not inputs or node.weights:
        return None
    low, high, by = inputs[0]
    first, second, third = node.numbers or (None, None, None)
    number = second if first is None else first
    if name.startswith(("clamp", "clip", "hardtanh")):
        floor, ceiling = (None, second) if name == "clamp_max" else (second, third)
        floor, ceiling = -INF if floor is None else floor, INF if ceiling is None else ceiling
        low, high = min(max(low, floor), ceiling), min(max(high, floor), ceiling)
    elif name.startswith(KEEP_RANGE):
        low, high = min(bounds.low for bounds in inputs), max(bounds.high for bounds in inputs)
    elif name in ("add", "iadd") and len(inputs) == 2:
        low, high = low + inputs[1].low, high + inputs[1].high
    elif node.kind == "sum" and number is not None:
        shift = -number if name in ("sub", "isub") else number
        low, high = (number - high, number - low) if name == "rsub" else (low + shift, high + shift)
    elif name == "neg" or (node.kind == "scale" and node.constant):
        low, high = sorted((low * (node.constant or -1.0), high * (node.constant or -1.0)))
    elif name in ("rdiv", "reciprocal") and low > 0 and (number or 1.0) > 0:
        low, high, by = (number or 1.0) / high, (number or 1.0) / low, node
    elif name == "log" and low >= 0 and high > 0:
        low, high = math.log(low) if low else -INF, math.log(high)
    else:
        return None
    return None if (low, high) == (-INF, INF) else Bounds(low, high, by)
