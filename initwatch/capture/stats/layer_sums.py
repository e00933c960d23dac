"""A layer's sums for one step. They add up across calls, micro-batches and ranks, and then give its statistics."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from initwatch.records import LayerStats


@dataclass(slots=True)
class LayerSums:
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

    def add(self, other: LayerSums, *, sharded: bool) -> None:
        """The samples of another pass or rank. Its weights are the same as ours, unless they are sharded."""
        if other.size:
            self.add_values(other.size, other.total, other.deviations)
        self.signal_freedom += other.signal_freedom
        summed = ["signal_deviations", "gradient_squares", "saturated"]
        for name in summed + ["weight_gradient_squares", "weight_squares", "update_squares"] * sharded:
            parts = [value for value in (getattr(self, name), getattr(other, name)) if value is not None]
            setattr(self, name, sum(parts) if parts else None)
        if self.dead is not None and other.dead is not None:
            self.dead = min(self.dead, other.dead)


def statistics(layer_sums: Mapping[str, LayerSums], last: str | None) -> dict[str, LayerStats]:
    """`last` names the layer that gradient ratios refer to."""
    reference = _root(layer_sums[last].gradient_squares) if last is not None else None
    layers = {}
    for name, sums in layer_sums.items():
        size, deviations, grad_norm = sums.size, sums.deviations, _root(sums.gradient_squares)
        layers[name] = LayerStats(
            activation_mean=sums.total / size if sums.total is not None and deviations is not None else None,
            activation_std=math.sqrt(deviations / (size - 1)) if deviations is not None and size > 1 else None,
            signal_std=sums.signal_deviations and _root(_ratio(sums.signal_deviations, sums.signal_freedom)),
            grad_norm=grad_norm,
            grad_norm_ratio=_ratio(grad_norm, reference),
            weight_grad_norm=_root(sums.weight_gradient_squares),
            update_ratio=_root(_ratio(sums.update_squares, sums.weight_squares)),
            dead_fraction=sums.dead,
            saturated_fraction=sums.saturated and sums.saturated / size,
            kind=sums.kind,
        )
    return layers


def _root(squares: float | None) -> float | None:
    return None if squares is None else math.sqrt(squares)


def _ratio(part: float | None, whole: float | None) -> float | None:
    return None if part is None or not whole else part / whole
