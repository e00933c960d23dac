"""Dead and saturated units."""

from __future__ import annotations

from collections.abc import Callable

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
    if values.dim() < 2 or values.is_complex():
        return None
    first = values.dim() > 3 if channels_first is None else channels_first
    unit_axis = 1 if first else values.dim() - 1
    return values.detach().amax([axis for axis in range(values.dim()) if axis != unit_axis])


def dead_share(peaks: Tensor) -> Tensor:
    return (peaks <= 0).float().mean()


def saturated_count(values: Tensor, activation: str, *, applied: bool) -> Tensor:
    """How many values lie in the activation's flat ends. `applied` says whether they have been through it."""
    low, high = SQUASHERS[activation]
    outputs = values.detach() if applied else FUNCTIONS[activation](values.detach())
    distance = (outputs - (low + high) / 2).abs_()
    return (distance > (high - low) * (0.5 - SATURATION_MARGIN)).count_nonzero()
