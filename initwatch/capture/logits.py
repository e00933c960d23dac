"""A classifier's loss, read from its output and the gradient that comes back: hooks see neither loss nor targets."""

from __future__ import annotations

import torch
from torch import Tensor

from initwatch.records import Logits

MAX_ROWS, MAX_VALUES = 256, 1 << 18
TARGET_SHARE = 0.4
"""Softmax minus one-hot has half of its absolute sum in the target's entry; label smoothing takes a little off."""


class LogitSample:
    """Some rows of what may be logits, with the classes last or, as in segmentation, second."""

    def __init__(self, output: Tensor) -> None:
        self._shape = output.shape
        self._axes = [axis for axis in dict.fromkeys((output.dim() - 1, 1)) if output.shape[axis] > 1]
        self._logits = [self._rows(output, axis) for axis in self._axes]
        self._gradients: list[Tensor] = []

    def take_gradient(self, gradient: Tensor) -> None:
        self._gradients = [self._rows(gradient.reshape(self._shape), axis) for axis in self._axes]

    def read(self) -> Logits | None:
        pairs = zip(self._logits, self._gradients, strict=False)
        return next(filter(None, (_cross_entropy(logits.cpu(), gradient.cpu()) for logits, gradient in pairs)), None)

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


def _cross_entropy(logits: Tensor, gradient: Tensor) -> Logits | None:
    mass = gradient.abs().sum(1)
    lowest, targets = gradient.min(1)
    total = float(mass.sum())
    if not total > 0 or -float(lowest.sum()) < TARGET_SHARE * total:
        return None
    from_softmax = float(gradient.sum(1).abs().sum()) < 0.05 * total
    from_log_probabilities = float(gradient.max()) == 0 and float(logits.logsumexp(1).abs().max()) < 0.05
    if not (from_softmax or from_log_probabilities):
        return None
    log_probabilities = logits.log_softmax(1)
    # A row without a gradient is padding, unless it is so sure and so right that its gradient underflowed.
    solved = (mass == 0) & (log_probabilities.amax(1) > -1e-6)
    losses = -log_probabilities.gather(1, targets[:, None])[:, 0][mass > 0]
    return Logits(logits.shape[1], float(losses.sum()) / (len(losses) + int(solved.sum())))
