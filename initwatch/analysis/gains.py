"""Gains multiplied up along a trunk."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from initwatch.analysis.graph import Graph, Stage

Gain = Callable[[Stage], float | None]


def forward(stage: Stage) -> float | None:
    return stage.forward_gain


def backward(stage: Stage) -> float | None:
    return stage.backward_gain


@dataclass(frozen=True)
class Chain:
    """The stages whose gain is known and not zero. Zeros are the business of other rules."""

    stages: list[Stage]
    gains: list[float]

    @classmethod
    def of(cls, stages: Sequence[Stage], gain: Gain) -> Chain:
        known = [(stage, value) for stage in stages if (value := gain(stage))]
        return cls([stage for stage, _ in known], [value for _, value in known])

    @property
    def total(self) -> float:
        return _product(self.gains)

    @property
    def without_weakest(self) -> float:
        """The total without its weakest part, since a small layer or two soon grow.

        That is the weakest stage, or where that is several layers deep, half of it and at most two layers' share.
        """
        if not self.gains:
            return 1.0
        weakest, stage = min(zip(self.gains, self.stages, strict=True), key=lambda pair: pair[0])
        depth = stage.layers_in_series
        return _product(sorted(self.gains)[1:]) * (weakest ** max(0.5, 1 - 2 / depth) if depth > 1 else 1.0)

    @property
    def typical(self) -> float:
        return median(self.gains)

    def only(self, keep: Callable[[Stage, float], bool]) -> Chain:
        pairs = [pair for pair in zip(self.stages, self.gains, strict=True) if keep(*pair)]
        return Chain([stage for stage, _ in pairs], [gain for _, gain in pairs])

    def driving(self) -> Chain:
        """The stages that move the total its way by at least half the average, unlike those that only wobble."""
        average = sum(map(math.log, self.gains)) / max(len(self.gains), 1)
        return self.only(lambda _, gain: bool(average) and math.log(gain) / average > 0.5)

    def growing(self) -> Chain:
        return self.only(lambda _, gain: gain > 1).driving()

    @property
    def gradient_growth(self) -> float:
        """The total of backward gains. Before a norm, a small activation has a large gradient, and the two cancel."""
        return self.total * min(self.stages[0].start.rms or 1.0, 1.0)

    def fresh(self, graph: Graph) -> Chain:
        return self.only(lambda stage, _: graph.is_fresh(stage.weighted))

    def watched(self, graph: Graph) -> Chain:
        return self.only(lambda stage, _: any(node.layer in graph.selected for node in stage.weighted))


def is_most_of(factor: float, product: float) -> bool:
    """Whether it is larger than all the product's other factors together."""
    return factor > product / factor if factor else False


def _product(gains: Sequence[float]) -> float:
    return math.exp(max(min(sum(map(math.log, gains)), 700.0), -700.0))
