"""The samples of all sizes, with their layers matched up, and the slopes through them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from statistics import geometric_mean, linear_regression

from initwatch.analysis.graph import Graph
from initwatch.dataflow import Node, Weight, unnumbered
from initwatch.scaling.measure import Sample

Reading = Callable[[Sample, str], float | None]


class Sweep:
    def __init__(self, samples: Mapping[float, Sequence[Sample]]) -> None:
        """`samples` has the smallest size first."""
        self.sizes, self._samples = tuple(samples), list(samples.values())
        self.smallest, self.largest = self._samples[0][0], self._samples[-1][0]
        self.is_deeper = len(self.largest.kinds) > len(self.smallest.kinds)
        self._matches = [_counterparts(self.largest, repeats[0]) for repeats in self._samples]

    def series(self, layer: str, read: Reading) -> tuple[float | None, ...]:
        """A value for each size, averaged over its models. None where one of them has none, or zero."""
        return tuple(
            _average([read(sample, matches[layer]) for sample in repeats]) if layer in matches else None
            for matches, repeats in zip(self._matches, self._samples, strict=True)
        )

    def slope(self, layer: str, read: Reading) -> float | None:
        """Infinite if a value overflowed."""
        points = [(size, value) for size, value in zip(self.sizes, self.series(layer, read), strict=True) if value]
        if any(math.isinf(value) for _, value in points):
            return math.inf
        if len(points) < 2:
            return None
        return linear_regression([math.log(size) for size, _ in points], [math.log(value) for _, value in points]).slope

    def weight_slope(self, weight: Weight, read: Callable[[Sample, Weight], float | None]) -> float:
        """Of something about a weight of the largest model and its counterparts; 0 if there is none."""

        def in_layer(sample: Sample, layer: str) -> float | None:
            key = weight.name[len(weight.layer) :].lstrip(".")
            counterpart = sample.graph.weights.get(f"{layer}.{key}".lstrip("."))
            return read(sample, counterpart) if counterpart else None

        return self.slope(weight.layer, in_layer) or 0.0

    @cached_property
    def matrices(self) -> dict[str, list[Weight]]:
        """Those of the largest model, by layer. A tied one is listed under each layer that uses it."""
        graph = self.largest.graph
        return {
            layer: list(
                dict.fromkeys(weight for node in graph.weighted_by_layer[layer] for weight in graph.weights_of(node))
            )
            for layer in self.largest.kinds
            if layer in graph.weighted_by_layer
        }

    def growing_axes(self) -> Iterator[tuple[Weight, int, int]]:
        """Each axis of a parameter that grows with the size, with its length in the smallest model."""
        for name, weight in self.largest.graph.weights.items():
            small = self.smallest.graph.weights.get(name, weight)
            for axis, (length, base) in enumerate(zip(weight.shape, small.shape, strict=False)):
                if length > base and not weight.is_buffer:
                    yield weight, axis, base


def output_factor(graph: Graph, node: Node) -> float:
    """The constant that a layer's output is multiplied by straight away, as muP's head and branches are."""
    below = graph.consumers[node.index]
    is_scaled = len(below) == 1 and below[0].kind == "scale" and graph.follower(node).attention is None
    return abs(below[0].constant or 1.0) if is_scaled else 1.0


def _counterparts(largest: Sample, other: Sample) -> dict[str, str]:
    """For each layer of the largest model, the layer that plays the same part at the same relative depth."""
    theirs, matches = _families(other), {}
    for family, names in _families(largest).items():
        for position, name in enumerate(names if family in theirs else ()):
            matches[name] = theirs[family][round(position * (len(theirs[family]) - 1) / max(len(names) - 1, 1))]
    return matches


def _families(sample: Sample) -> dict[tuple[object, ...], list[str]]:
    """Layers that differ only in the first number of their name. First layers and heads are families of their own."""
    graph = sample.graph
    heads = {node.layer for node in graph.heads}
    firsts = {layer for layer, nodes in graph.weighted_by_layer.items() if graph.depth[nodes[0].index] == 1}
    families: dict[tuple[object, ...], list[str]] = {}
    for name, kind in sample.kinds.items():
        families.setdefault((unnumbered(name, count=1), kind, name in heads, name in firsts), []).append(name)
    return families


def _average(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value]
    if not all(map(math.isfinite, known)):
        return math.inf
    return geometric_mean(known) if len(known) == len(values) else None
