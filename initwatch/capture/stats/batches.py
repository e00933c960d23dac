"""Keeps a small sample of a run's first batches, for the mistakes that only several of them show."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.trace.operations import is_plain
from initwatch.records import BatchSample

BATCHES, ROWS, INPUT_COLUMNS, TARGET_COLUMNS = 12, 64, 256, 16


class BatchSampler:
    def __init__(self) -> None:
        self.samples: tuple[BatchSample, ...] = ()
        self._last: weakref.ref[Tensor] | None = None

    def add(self, inputs: Sequence[Tensor], targets: Tensor | None) -> None:
        """The largest of `inputs` stands for them all."""
        if len(self.samples) >= BATCHES:
            return
        with compat.unobserved():
            data = max(filter(_can_sample, inputs), key=Tensor.numel, default=None)
            if data is None:
                return
            whole, is_new = compat.base(data), self._last is None or self._last() is not data
            sample = BatchSample(
                size=len(data),
                inputs=_rows(data, INPUT_COLUMNS),
                targets=_rows(targets, TARGET_COLUMNS) if targets is not None and _is_paired(data, targets) else None,
                is_new=is_new,
                share=None if whole is None else data.numel() / whole.numel(),
            )
        self.samples, self._last = (*self.samples, sample), weakref.ref(data)


def _can_sample(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.dim() > 0 and tensor.numel() > 0 and not tensor.is_complex()


def _is_paired(data: Tensor, targets: Tensor) -> bool:
    return _can_sample(targets) and len(targets) == len(data)


def _rows(tensor: Tensor, columns: int) -> np.ndarray:
    rows = tensor.detach()[:: -(-len(tensor) // ROWS)]
    rows = rows.reshape(len(rows), -1)
    dtype = torch.float32 if tensor.is_floating_point() else torch.int64
    return rows[:, :: rows.shape[1] // (columns + 1) | 1][:, :columns].to("cpu", dtype, copy=True).numpy()
