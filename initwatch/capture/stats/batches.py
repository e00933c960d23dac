"""Keeps a small sample of a run's first batches, for the mistakes that only several of them show."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.trace.operations import is_plain
from initwatch.records import BatchSample

STEPS, EVERY = 300, 8
ROWS, INPUT_COLUMNS, TARGET_COLUMNS = 32, 256, 16


class _OnDevice(NamedTuple):
    size: int
    inputs: Tensor
    targets: Tensor | None
    is_new: bool
    share: float | None


class BatchSampler:
    """Samples every few steps, and leaves the values on their device until a step has to wait for it anyway."""

    def __init__(self) -> None:
        self.samples: tuple[BatchSample, ...] = ()
        self._waiting: list[_OnDevice] = []
        self._steps = 0
        self._last: weakref.ref[Tensor] | None = None

    def see(self, inputs: Callable[[], Sequence[Tensor]], targets: Tensor | None, *, may_wait: bool) -> None:
        """Call at each step. The largest of the inputs stands for them all."""
        if self._steps < STEPS and (may_wait or self._steps % EVERY == 0):
            with compat.unobserved():
                self._add(max(filter(_can_sample, inputs()), key=Tensor.numel, default=None), targets)
        self._steps += 1
        if may_wait and self._waiting:
            self.samples, self._waiting = (*self.samples, *map(_fetched, self._waiting)), []

    def _add(self, data: Tensor | None, targets: Tensor | None) -> None:
        if data is None or len(self.samples) > 2 * STEPS // EVERY:
            return
        is_paired = targets is not None and _can_sample(targets) and len(targets) == len(data)
        paired = _rows(targets, TARGET_COLUMNS) if targets is not None and is_paired else None
        whole, is_new = compat.base(data), self._last is None or self._last() is not data
        share = None if whole is None else data.numel() / whole.numel()
        self._waiting.append(_OnDevice(len(data), _rows(data, INPUT_COLUMNS), paired, is_new, share))
        self._last = weakref.ref(data)


def _can_sample(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.dim() > 0 and tensor.numel() > 0 and not tensor.is_complex()


def _rows(tensor: Tensor, columns: int) -> Tensor:
    rows = tensor.detach()[:: -(-len(tensor) // ROWS)]
    rows = rows.reshape(len(rows), -1)
    dtype = torch.float32 if tensor.is_floating_point() else torch.int64
    return rows[:, :: rows.shape[1] // (columns + 1) | 1][:, :columns].to(dtype, copy=True)


def _fetched(batch: _OnDevice) -> BatchSample:
    targets = None if batch.targets is None else batch.targets.numpy(force=True)
    return BatchSample(batch.size, batch.inputs.numpy(force=True), targets, batch.is_new, batch.share)
