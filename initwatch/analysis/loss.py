"""Follows the dataflow back from the loss: what it depends on, what its gradient reaches, and what it adds up."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from initwatch.analysis.bounds import Bounds, bounds_of
from initwatch.analysis.graph import Graph
from initwatch.dataflow import Comparison, Dataflow, Layout, Node, is_named_loss, is_weighted

DISTANCE_LOSSES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
LINEAR_STEPS = frozenset({"mean", "sum", "nanmean", "neg", "negative", "stack", "cat"})


@dataclass(frozen=True)
class Term:
    """One of the values that the loss adds up."""

    node: Node
    total: Node
    """The sum that it goes into."""
    value: float
    """Its share of the loss, without its sign."""
    factor: float
    """The plain number that the code multiplies it by."""
    is_supervised: bool


class LossGraph:
    """The dataflow as the loss sees it. Where the loss was not followed, the model's outputs stand in for it."""

    def __init__(self, graph: Graph, dataflow: Dataflow) -> None:
        self.graph, self.nodes, self._layouts = graph, dataflow.nodes, dataflow.roots
        self.roots = [self.nodes[index] for index in dataflow.roots]

    def above(self, nodes: Iterable[Node], passes: Callable[[Node], bool] = lambda node: True) -> list[Node]:
        """The nodes and all that feed them, in execution order, going no further than a node that does not pass."""
        pending = list(nodes)
        seen = {node.index for node in pending}
        for node in pending:
            for index in node.inputs if passes(node) else ():
                if index not in seen:
                    seen.add(index)
                    pending.append(self.nodes[index])
        return [self.nodes[index] for index in sorted(seen)]

    def below(self, nodes: Iterable[Node], among: Iterable[Node]) -> list[Node]:
        """Those of `among`, which are in execution order, that the nodes feed by way of `among` alone."""
        seen, found = {node.index for node in nodes}, []
        for node in among:
            if not seen.isdisjoint(node.inputs):
                seen.add(node.index)
                found.append(node)
        return found

    def inputs_of(self, node: Node) -> list[Node]:
        return [self.nodes[index] for index in node.inputs]

    @cached_property
    def used(self) -> list[Node]:
        """All that the value of the loss depends on."""
        return self.above(self.roots)

    @cached_property
    def live(self) -> list[Node]:
        """Those on a path along which the gradient goes back to a weight."""
        return [node for node in self.above(self.roots, carries_gradient) if carries_gradient(node)]

    @cached_property
    def tail(self) -> list[Node]:
        """The live nodes between the last layers and the loss: the output's activation, and the loss function."""
        return [node for node in self._ending if not _is_layer(node)]

    @cached_property
    def heads(self) -> list[Node]:
        """The layers that feed the tail."""
        return [node for node in self._ending if _is_layer(node)]

    def tail_above(self, node: Node) -> list[Node]:
        """The node, and those that feed it as far back as the last layers, which are included."""
        return self.above([node], lambda above: not _is_layer(above))

    @cached_property
    def comparisons(self) -> list[tuple[Node, Comparison]]:
        return [(node, node.comparison) for node in self.tail if node.comparison is not None]

    @cached_property
    def distances(self) -> list[tuple[Node, Comparison]]:
        """The comparisons that pull a prediction towards the target's own values."""
        return [
            (node, comparison)
            for node, comparison in self.comparisons
            if node.operation in DISTANCE_LOSSES
            or ("sub" in node.operation and comparison.slope is not None and not self._is_rewarded(node))
        ]

    @cached_property
    def target_size(self) -> float:
        """The largest value that a prediction is pulled towards; 0 if the loss has no such target."""
        sizes = (max(comparison.highest, -comparison.lowest) for _, comparison in self.distances if comparison.is_given)
        return max(filter(math.isfinite, sizes), default=0.0)

    @cached_property
    def predictions(self) -> list[Layout]:
        """The layouts of what is compared with targets, or else of the outputs."""
        return [comparison.layout for _, comparison in self.comparisons] or list(self._layouts.values())

    @cached_property
    def bounds(self) -> dict[int, Bounds]:
        """For the nodes of the tail that cannot take every value."""
        return bounds_of(self.tail, self.nodes)

    @cached_property
    def additive(self) -> list[Node]:
        """The live nodes that the loss is a weighted sum of, and those that add them up."""
        return [node for node in self.above(self.roots, self._is_additive) if node.differentiable]

    @cached_property
    def terms(self) -> list[Term]:
        """The loss taken apart into what each target gives and the penalties beside that. Empty if it is one piece."""
        compared = [node for node, _ in self.comparisons if is_named_loss(node.operation) or node.comparison.slope]  # type: ignore[union-attr]
        supervised = {node.index for node in (*compared, *self.below(compared, self.tail))}
        terms, seen = [], set()
        pending: list[tuple[Node, Node | None, float]] = [(root, None, 1.0) for root in self.roots]
        for node, total, factor in pending:
            if node.index in seen:
                continue
            seen.add(node.index)
            parts = [part for part in self.inputs_of(node) if part.differentiable]
            if node.index in supervised and self._is_additive(node) and node not in compared:
                # A penalty on the weights has no node of its own, and may have been computed before the model ran.
                adds_number = any(number is not None for number in node.numbers)
                has_penalty = node.kind == "sum" and node.size == len(node.inputs) == 1 and not adds_number
                if has_penalty:
                    penalty = (node.mean or 0.0) - sum(part.mean or 0.0 for part in parts)
                    terms.append(Term(node, node, _share(node, penalty), 1.0, False))
                scaled = factor * abs(node.constant or 1.0) if total else factor
                pending += [(part, node if len(parts) > 1 or has_penalty else total, scaled) for part in parts]
            elif total is not None:
                terms.append(Term(node, total, _share(node, node.mean or 0.0), factor, node.index in supervised))
        return terms

    @cached_property
    def _ending(self) -> list[Node]:
        found = self.above(self.roots, lambda node: carries_gradient(node) and not _is_layer(node))
        return [node for node in found if carries_gradient(node)]

    def _is_rewarded(self, node: Node) -> bool:
        """It is weighted by more than a mask, as the log-density of a policy's action is."""
        factors = (other.comparison for other in self.below([node], self.tail) if other.kind == "scale")
        return any(factor is not None and (factor.lowest < 0 or factor.highest > 1) for factor in factors)

    def _is_additive(self, node: Node) -> bool:
        is_scale = node.kind == "scale" and (node.constant is not None or node.size == 1)
        return node.differentiable and (node.kind == "sum" or is_scale or node.operation in LINEAR_STEPS)


def carries_gradient(node: Node) -> bool:
    return node.differentiable or node.in_custom_function


def _is_layer(node: Node) -> bool:
    return is_weighted(node.kind, node.operation)


def _share(node: Node, mean: float) -> float:
    """Each of a term's values has the same gradient, which is its weight in the loss."""
    return abs(mean) * (node.grad_norm or 0.0) * math.sqrt(node.size)
