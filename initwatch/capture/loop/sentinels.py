"""One small gradient for each optimizer, which stands for all the others between recorded steps."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from itertools import islice

import torch
from torch import Tensor
from torch.optim import Optimizer

from initwatch.capture import compat, tensors
from initwatch.capture.loop.optimizers import held
from initwatch.capture.model.index import ModuleInfo
from initwatch.capture.tensors import local_values

SMALL = 1 << 16
"""Summing this many values takes a few microseconds."""


class Sentinel:
    """A NaN made anywhere in a pass flows back to the first layers, so one of their gradients shows it."""

    def __init__(self, optimizer: Optimizer | None) -> None:
        self._optimizer = optimizer
        self._parameter: Tensor | None = None
        self._left: tuple[weakref.ref[Tensor], int] | None = None

    @property
    def gradient(self) -> Tensor | None:
        return None if self._parameter is None else self._parameter.grad

    def choose(self, infos: Iterable[ModuleInfo]) -> None:
        """`infos` come in execution order where that is known."""
        holding = None if self._optimizer is None else set(map(id, held([self._optimizer])))
        parameters = (p for info in infos for p in sorted(info.parameters(), key=Tensor.numel))
        usable = (p for p in parameters if p.grad is not None and (holding is None or id(p) in holding))
        first = list(islice((p for p in usable if local_values(p).numel()), 4))  # a rank's shard can be empty
        self._parameter = next((p for p in first if p.numel() <= SMALL), next(iter(first), self._parameter))

    def total(self) -> Tensor | None:
        gradient = self.gradient
        return None if gradient is None else tensors.total(local_values(gradient))

    def is_finite(self) -> bool:
        """False too when it has no gradient, and so cannot tell."""
        gradient = None if self._parameter is None else self._parameter.grad
        if gradient is None:
            return False
        is_plain = type(gradient) is Tensor and gradient.dtype is torch.float32
        return math.isfinite(gradient.sum().item()) if is_plain else all_finite([self.total()])

    def note_backward_end(self) -> None:
        gradient = self.gradient
        self._left = None if gradient is None else (weakref.ref(gradient), compat.version(gradient))

    def was_cleared(self) -> bool | None:
        """Since the last backward pass ended; None if that gave it no gradient."""
        if self._left is None:
            return None
        gradient = self.gradient
        untouched = gradient is not None and self._left[0]() is gradient
        if untouched and gradient is not None and self._left[1] == compat.version(gradient):
            return False
        return self.is_clear()

    def is_clear(self) -> bool:
        return self.gradient is None or not bool(local_values(self.gradient).any())


class Sentinels:
    """One for each optimizer, or a single one, under the key None, where there is no optimizer."""

    def __init__(self, optimizers: Sequence[Optimizer], infos: Sequence[ModuleInfo]) -> None:
        owners: Sequence[Optimizer | None] = optimizers or (None,)
        self.of = {owner: Sentinel(owner) for owner in owners}
        self._parts = infos
        self._executed: Sequence[ModuleInfo] = ()
        self._totals: dict[Optimizer | None, Tensor | None] = {}

    def learn_order(self, executed: Sequence[ModuleInfo]) -> None:
        self._executed, self._parts = executed, [*executed, *self._parts]
        for sentinel in self.of.values():
            sentinel.choose(self._parts)

    def note_backward_end(self, *, is_recorded: bool) -> None:
        for owner, sentinel in self.of.items():
            # Among rival optimizers it is usual for a pass to miss one, so a new choice waits for a recorded step.
            if sentinel.gradient is None and (is_recorded or len(self.of) == 1):
                sentinel.choose(self._parts)
            sentinel.note_backward_end()
            self._totals[owner] = sentinel.total()

    def were_finite(self, optimizer: Optimizer | None = None) -> bool:
        """When the last backward pass ended: all of them, or the one of `optimizer`."""
        return all_finite(self._totals.values() if optimizer is None else [self._totals.get(optimizer)])

    def were_cleared(self) -> bool:
        states = [state for sentinel in self.of.values() if (state := sentinel.was_cleared()) is not None]
        return bool(states) and all(states)

    def last_layer_total(self) -> Tensor | None:
        last = Sentinel(None)
        last.choose(reversed(self._executed))
        return last.total()


def all_finite(totals: Iterable[Tensor | None]) -> bool:
    return all(total is None or math.isfinite(abs(total.item())) for total in totals)
