"""A layer's sums for one step. They add up across calls, micro-batches and ranks, and then give its figures."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from initwatch.records import LayerStats


@dataclass(slots=True)
class Tally:
    """A sum is None while nothing was measured, and after any part of it could not be."""

    kind: str
    size: int = 0
    total: float | None = None
    deviations: float | None = None
    signal_freedom: int = 0
    signal_deviations: float | None = None
    gradient_squares: float | None = None
    weight_gradient_squares: float | None = None
    weight_squares: float | None = None
    update_squares: float | None = None
    dead: float | None = None
    saturated: float | None = None

    def add_values(self, size: int, total: float | None, deviations: float | None) -> None:
        if not self.size:
            self.total, self.deviations = total, deviations
        elif total is None or deviations is None or self.total is None or self.deviations is None:
            self.total = self.deviations = None
        else:
            gap = total / size - self.total / self.size
            self.deviations += deviations + gap * gap * self.size * size / (self.size + size)
            self.total += total
        self.size += size

    def add_rank(self, other: Tally, *, sharded: bool) -> None:
        """Another rank's samples. Its weights are the same as ours, unless they are sharded."""
        if other.size:
            self.add_values(other.size, other.total, other.deviations)
        self.signal_freedom += other.signal_freedom
        summed = ["signal_deviations", "gradient_squares", "saturated"]
        for name in summed + ["weight_gradient_squares", "weight_squares", "update_squares"] * sharded:
            parts = [value for value in (getattr(self, name), getattr(other, name)) if value is not None]
            setattr(self, name, sum(parts) if parts else None)
        if self.dead is not None and other.dead is not None:
            self.dead = min(self.dead, other.dead)


def figures(tallies: Mapping[str, Tally], last: str | None, *, absolute: bool = True) -> dict[str, LayerStats]:
    """`last` names the layer that ratios refer to. Without `absolute`, the gradients' scale is unknown."""
    reference = _root(tallies[last].gradient_squares) if last is not None else None
    layers = {}
    for name, tally in tallies.items():
        size, gradient, weights = tally.size, tally.gradient_squares, tally.weight_gradient_squares
        grad_norm = None if gradient is None else math.sqrt(gradient)
        layers[name] = LayerStats(
            tally.total / size if tally.total is not None and tally.deviations is not None else None,
            math.sqrt(tally.deviations / (size - 1)) if tally.deviations is not None and size > 1 else None,
            tally.signal_deviations and _root(_ratio(tally.signal_deviations, tally.signal_freedom)),
            grad_norm if absolute else None,
            grad_norm / reference if grad_norm is not None and reference else None,
            math.sqrt(weights) if absolute and weights is not None else None,
            None if tally.update_squares is None else _root(_ratio(tally.update_squares, tally.weight_squares)),
            tally.dead,
            tally.saturated and tally.saturated / size,
            tally.kind,
        )
    return layers


def _root(squares: float | None) -> float | None:
    return None if squares is None else math.sqrt(squares)


def _ratio(part: float | None, whole: float | None) -> float | None:
    return None if part is None or not whole else part / whole
