"""Dead and saturated units."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from initwatch.dataflow import SQUASHERS

SATURATION_MARGIN = 0.005
"""Of the range, at either end: |tanh| above 0.99, where the slope is under 2% of its peak."""
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "hardsigmoid": torch.nn.functional.hardsigmoid,
}


def unit_peaks(values: Tensor, channels_first: bool | None) -> Tensor | None:
    """Each unit's largest value over the batch. A ReLU unit is dead if that is not above zero."""
    axes = values.dim()
    if axes < 2 or values.is_complex():
        return None
    first = axes > 3 if channels_first is None else channels_first
    return values.data.amax((0, *range(2, axes)) if first else tuple(range(axes - 1)))


def dead_shares(peaks: Sequence[Tensor]) -> list[Tensor]:
    """For each of the layers' peaks. Those that are alike are counted together."""
    alike: dict[object, list[Tensor]] = {}
    for own in peaks:
        alike.setdefault((own.shape, own.dtype, own.device), []).append(own)
    shares: dict[int, Tensor] = {}
    for group in alike.values():
        shares |= dict(zip(map(id, group), (torch.stack(group) <= 0).float().mean(1).unbind(), strict=True))
    return [shares[id(own)] for own in peaks]


def saturated_count(values: Tensor, activation: str, applied: bool) -> Tensor:
    """How many values lie in the activation's flat ends. `applied` says whether they have been through it."""
    low, high = SQUASHERS[activation]
    outputs = values.data if applied else FUNCTIONS[activation](values.data)
    distance = (outputs - (low + high) / 2).abs_() if low + high else outputs.abs()
    return (distance > (high - low) * (0.5 - SATURATION_MARGIN)).count_nonzero()
