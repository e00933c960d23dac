"""Recognises a classifier's logits, wherever the loss is made, by the gradient that comes back to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.autograd_graph import on_gradient
from initwatch.capture.guard import Guard
from initwatch.capture.stats import readback
from initwatch.capture.stats.reducer import StatReducer, read
from initwatch.capture.tensors import main_tensor
from initwatch.records import Logits

MAX_ROWS, MAX_VALUES = 256, 1 << 18
RIGHT_ANGLE, TINY = 1e-3, 1e-30
TARGET_SHARE = 0.4
"""Softmax minus one-hot has half of its absolute sum in the target's entry; label smoothing takes a little off."""


class LogitSample:
    """Some rows of what may be logits, with the classes last or, as in segmentation, second."""

    def __init__(self, output: Tensor) -> None:
        self._shape = output.shape
        self._axes = [axis for axis in dict.fromkeys((output.dim() - 1, 1)) if output.shape[axis] > 1]
        self._logits = [self._rows(output, axis) for axis in self._axes]
        self._gradients: list[Tensor] = []

    @classmethod
    def of_output(cls, guard: Guard, output: Any) -> LogitSample | None:
        """A sample that will get its gradient, if the output could be logits."""
        main = main_tensor(output)
        if main is None or not main.requires_grad or main.dim() < 2 or main.is_complex():
            return None
        with compat.unobserved():
            sample = cls(main)
        on_gradient(guard, main, cls.take_gradient, sample)
        return sample

    def take_gradient(self, gradient: Tensor) -> None:
        if gradient.layout is torch.strided:
            self._gradients = [self._rows(gradient.reshape(self._shape), axis) for axis in self._axes]

    def measure(self, reducer: StatReducer) -> Callable[[], Logits | None]:
        """The result is read later, so that it leaves an accelerator together with the step's other statistics."""
        pairs = zip(self._logits, self._gradients, strict=False)
        found = [(rows.shape[1], [*map(reducer.number, _cross_entropy(rows, gradient))]) for rows, gradient in pairs]
        fitting = ((classes, numbers) for classes, (fits, *numbers) in found if read(fits))
        return lambda: next((Logits(classes, *(read(n) or 0.0 for n in numbers)) for classes, numbers in fitting), None)

    def direction_spread(self, reducer: StatReducer) -> Callable[[], float | None]:
        """A loss that normalises its input sends back a gradient at right angles to it. It is read later too."""
        if not self._gradients or len(self._logits[0]) < 2:
            return lambda: None
        directions, gradient = (F.normalize(rows[0], eps=TINY) for rows in (self._logits, self._gradients))
        along, size = (directions * gradient).sum(1).abs().sum(), gradient.norm(dim=1).sum()
        is_square = reducer.number(along < RIGHT_ANGLE * size)
        spread = reducer.number(directions.var(0).sum().sqrt()) if callable(is_square) or is_square else None
        return lambda: read(spread) if read(is_square) else None

    def _rows(self, tensor: Tensor, axis: int) -> Tensor:
        values = tensor.detach().movedim(axis, -1)
        count = values.numel() // values.shape[-1]
        wanted = min(count, MAX_ROWS, max(MAX_VALUES // values.shape[-1], 8))
        if wanted == count:
            return values.reshape(count, -1).to(torch.float32, copy=True)
        # A golden-ratio stride cannot fall into step with the sequence length.
        rows = torch.arange(wanted, device=values.device) * (int(count * 0.618) | 1) % count
        index = []
        for size in reversed(values.shape[:-1]):
            index.append(rows % size)
            rows = rows // size
        return values[tuple(reversed(index))].float()


def _cross_entropy(logits: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Whether the gradient is a cross-entropy's; if so the loss, and the mean logit. None waits for a device."""
    mass = gradient.abs().sum(1)
    lowest, targets = gradient.min(1)
    total = mass.sum()
    has_targets = (total > 0) & (-lowest.sum() >= TARGET_SHARE * total)
    if readback.is_on_host(has_targets) and not has_targets:
        return has_targets, total, total
    normaliser = logits.logsumexp(1)
    from_softmax = gradient.sum(1).abs().sum() < 0.05 * total
    from_log_probabilities = (gradient.max() == 0) & (normaliser.abs().max() < 0.05)
    # A row without a gradient is padding, unless it is so sure and so right that its gradient underflowed.
    is_counted = (mass > 0) | (logits.amax(1) - normaliser > -1e-6)
    losses = (normaliser - logits.gather(1, targets[:, None])[:, 0]).where(mass > 0, 0.0)
    return has_targets & (from_softmax | from_log_probabilities), losses.sum() / is_counted.sum(), logits.mean()
