"""Brings a few numbers from an accelerator without emptying its queue of work."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def is_on_host(tensor: Tensor) -> bool:
    """Whether reading its values makes nothing wait."""
    return tensor.is_cpu


class Readback:
    """Scalars on their way to the host. Reading them waits for the work queued before them, and for none after."""

    __slots__ = ("_arrived", "_values", "is_deferred")

    def __init__(self, scalars: Sequence[Tensor]) -> None:
        self.is_deferred = not all(map(is_on_host, scalars))
        self._arrived: torch.cuda.Event | None = None
        self._values: Tensor | list[float]
        if not self.is_deferred:
            self._values = [scalar.item() for scalar in scalars]
            return
        self._values = torch.stack([scalar.reshape(()).to(scalars[0].device) for scalar in scalars])
        if self._values.is_cuda:
            stream = torch.cuda.current_stream(self._values.device)
            self._values, self._arrived = self._values.to("cpu", non_blocking=True), stream.record_event()

    def values(self) -> list[float]:
        if isinstance(self._values, Tensor):
            if self._arrived is not None:
                self._arrived.synchronize()
            self._values = self._values.tolist()
        return self._values
