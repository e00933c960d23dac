"""Gates: values between 0 and 1 that decide how much of an earlier signal is kept."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from initwatch.analysis.graph import LOOK_AHEAD, PASS_THROUGH, Graph
from initwatch.dataflow import WEIGHTED_KINDS, Node, Weight

GATE_ACTIVATIONS = frozenset({"sigmoid", "hardsigmoid", "softplus"})


class Bias(NamedTuple):
    weight: Weight
    rows: tuple[int, int] | None


@dataclass(frozen=True)
class Carry:
    """A sum of a new value and a gated earlier one, as in a highway layer or a hand-written recurrent cell."""

    total: Node
    sigmoid: Node
    is_complement: bool
    """The earlier value is multiplied by one minus the sigmoid."""

    @property
    def kept(self) -> float:
        mean = self.sigmoid.mean or 0.0
        return 1 - mean if self.is_complement else mean


def carries(graph: Graph) -> list[Carry]:
    found: dict[int, Carry] = {}
    gated_sums: set[int] = set()
    for total in graph.nodes:
        options = list(_gated_terms(graph, total))
        # The carried term is the one that an earlier sum like this made, or else the one that the gate reads.
        chained = [carry for carry, term in options if term.index in gated_sums or term.rms == 0]
        read = [carry for carry, term in options if graph.descends(carry.sigmoid, term)]
        gated_sums.update(carry.total.index for carry, _ in options)
        if chained or read:
            found[total.index] = (chained or read)[0]
    return list(found.values())


def bias_of(graph: Graph, gate: Node) -> Bias | None:
    """The vector that is added just before the activation `gate`, with the part of it that goes there."""
    source = gate
    for _ in range(LOOK_AHEAD):
        sources = [graph.nodes[index] for index in source.inputs if source.kind not in WEIGHTED_KINDS]
        if not sources or any((node.constant or 1) < 0 for node in sources):
            break
        for node in sources:
            for weight in graph.weights_of(node, ["bias", "shift"]):
                length = math.prod(weight.shape)
                if gate.units and weight.shape == (length,) and gate.units[0] < gate.units[1] <= length:
                    return Bias(weight, gate.units)
                is_whole = node.size == gate.size or weight.role == "shift"
                return Bias(weight, None) if is_whole and not gate.units else None
        source = sources[0]
    return None


def is_gate(graph: Graph, node: Node) -> bool:
    """Whether its output ends up as a factor or an exponent, and not as a hidden layer's input."""
    return any(below.kind == "product" or below.operation == "exp" for below in downstream(graph, node))


def downstream(graph: Graph, node: Node) -> Iterator[Node]:
    """What its output reaches within a few operations, through nothing but plain arithmetic and gate activations."""
    frontier = [node]
    for _ in range(LOOK_AHEAD):
        frontier = list({below.index: below for above in frontier for below in graph.consumers[above.index]}.values())
        yield from frontier
        frontier = [
            below
            for below in frontier
            if below.kind in PASS_THROUGH - {"norm"} or below.operation in GATE_ACTIVATIONS
            if below.index not in graph.residual_sums
        ]


def _gated_step(graph: Graph, *operands: Node) -> tuple[Node, Node] | None:
    """The sigmoid and the old value in `old + sigmoid * (new - old)`."""
    old, product = sorted(operands, key=lambda node: node.index)
    factors = {graph.nodes[index].operation: graph.nodes[index] for index in product.inputs}
    is_step = (
        product.operation == "mul"
        and factors.keys() == {"sigmoid", "sub"}
        and factors["sub"].inputs[1:] == (old.index,)
    )
    return (factors["sigmoid"], old) if is_step else None


def _gated_terms(graph: Graph, total: Node) -> Iterator[tuple[Carry, Node]]:
    operands = [graph.nodes[index] for index in total.inputs]
    if total.operation == "lerp" and len(operands) == 3 and operands[2].operation == "sigmoid":
        yield Carry(total, operands[2], is_complement=True), operands[0]
        yield Carry(total, operands[2], is_complement=False), operands[1]
    elif total.operation == "add" and len(operands) == 2 and (step := _gated_step(graph, *operands)):
        yield Carry(total, step[0], is_complement=True), step[1]
    # With one term not gated, it is a residual block, which keeps all of its input.
    elif total.operation == "add" and len(operands) == 2 and all(n.operation == "mul" for n in operands):
        for product in operands:
            factors = [graph.nodes[index] for index in product.inputs]
            for gate, term in (factors, factors[::-1]) if len(factors) == 2 else ():
                is_complement = gate.operation in ("rsub", "sub") and len(gate.inputs) == 1
                sigmoid = graph.nodes[gate.inputs[0]] if is_complement else gate
                if sigmoid.operation == "sigmoid":
                    yield Carry(total, sigmoid, is_complement), term
