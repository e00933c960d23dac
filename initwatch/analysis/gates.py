"""Gates: values between 0 and 1 that decide how much of an earlier signal is kept."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from initwatch.analysis.graph import LOOK_AHEAD, PASS_THROUGH, Graph
from initwatch.dataflow import WEIGHTED_KINDS, Node, Weight

GATE_ACTIVATIONS = frozenset({"sigmoid", "hardsigmoid", "softplus"})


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


def bias_of(graph: Graph, gate: Node) -> Weight | None:
    """The vector that is added just before the activation `gate`, if all of it goes there."""
    source = gate
    for _ in range(LOOK_AHEAD):
        if not source.inputs or source.kind in WEIGHTED_KINDS:
            break
        sources = [graph.nodes[index] for index in source.inputs]
        if any(node.size != gate.size or (node.constant or 1) < 0 for node in sources):
            break
        if biases := [weight for node in sources for weight in graph.weights_of(node, ["bias", "shift"])]:
            return biases[0]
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


def _gated_terms(graph: Graph, total: Node) -> Iterator[tuple[Carry, Node]]:
    operands = [graph.nodes[index] for index in total.inputs]
    if total.operation == "lerp" and len(operands) == 3 and operands[2].operation == "sigmoid":
        yield Carry(total, operands[2], is_complement=True), operands[0]
        yield Carry(total, operands[2], is_complement=False), operands[1]
    # With one term not gated, it is a residual block, which keeps all of its input.
    elif total.operation == "add" and len(operands) == 2 and all(n.operation == "mul" for n in operands):
        for product in operands:
            factors = [graph.nodes[index] for index in product.inputs]
            for gate, term in (factors, factors[::-1]) if len(factors) == 2 else ():
                is_complement = gate.operation in ("rsub", "sub") and len(gate.inputs) == 1
                sigmoid = graph.nodes[gate.inputs[0]] if is_complement else gate
                if sigmoid.operation == "sigmoid":
                    yield Carry(total, sigmoid, is_complement), term
