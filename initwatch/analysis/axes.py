"""Questions about what a tensor's dimensions count."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from initwatch.dataflow import Axis, Layout


def origins(axes: Iterable[Axis]) -> set[tuple[int, ...]]:
    """Of those that are axes of an input."""
    return {axis.origin for axis in axes if axis.origin}


def has_features(axes: Iterable[Axis]) -> bool:
    return any(axis.is_features for axis in axes)


def is_leading(axes: Sequence[Axis]) -> bool:
    """Whether they are an input's first dimension, whole and alone."""
    return len(axes) == 1 and axes[0].origin is not None and axes[0].origin[1:] == (0,)


def sample_axis(layout: Layout) -> Axis | None:
    """The axis that must be the batch, as a prediction has nothing else but a layer's units."""
    others = [axis for axes in layout for axis in axes if not axis.is_features]
    return others[0] if len(others) == 1 and others[0].origin else None
