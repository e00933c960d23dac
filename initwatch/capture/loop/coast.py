"""The steps between recorded ones, at the least cost: keep what the model was given, and test one gradient.

A training step pushes all of this code out of cache, so each function called here costs some microseconds.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.autograd_graph import on_gradient
from initwatch.capture.model.unsupported import graph_capture
from initwatch.capture.replay.calls import Call, differentiable
from initwatch.capture.replay.sandbox import RandomState
from initwatch.capture.tensors import is_readable, total


class Coast:
    """Assumes that the coming steps are like the one that made `calls`. If not, only a NaN's origin suffers."""

    def __init__(self, calls: Sequence[Call], fail: Callable[[Exception], None], *, is_distributed: bool) -> None:
        self.kept: deque[tuple[Callable[..., Any], Any, Any, RandomState | None]] = deque(maxlen=len(calls))
        """The latest calls only, so evaluations between steps drop out by themselves."""
        self._devices, self._autocast = calls[-1].devices, calls[-1].autocast
        self._is_random = any(call.is_random for call in calls)
        self._is_inside, self._is_distributed = False, is_distributed
        self._gradient_sums: list[Tensor] = []
        self._fail = fail

    def clear(self) -> None:
        self.kept.clear()
        self._gradient_sums = []

    def call(self, again: Callable[..., Any], forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._is_inside or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if self._devices and (refusal := graph_capture(self._devices)):
            self._fail(refusal)
            return forward(*args, **kwargs)
        self.kept.append((again, args, kwargs, RandomState(self._devices) if self._is_random else None))
        self._is_inside = True
        try:
            output = forward(*args, **kwargs)
        finally:
            self._is_inside = False
        # Reduction spreads a NaN to every rank's weights, so only the loss's own gradient shows which rank made it.
        is_followed = self._is_distributed and not compat.inside_transform()
        for tensor in differentiable(output) if is_followed else ():
            on_gradient(tensor, Coast._take_gradient, self)
        return output

    def calls(self, last_gradient_sum: Tensor | None) -> list[Call]:
        """In a single process, the gradient of the last layer's weights stands in for the loss's."""
        calls = []
        for order, (function, args, kwargs, random_state) in enumerate(self.kept):
            calls.append(call := Call(function, args, kwargs, self._devices, order))
            call.random_state, call.autocast = random_state or call.random_state, self._autocast
        if calls:
            stand_in = [] if last_gradient_sum is None else [last_gradient_sum]
            calls[-1].gradient_sums = self._gradient_sums if self._is_distributed else stand_in
        return calls

    def _take_gradient(self, gradient: Tensor) -> None:
        if is_readable(gradient):
            self._gradient_sums.append(total(gradient.detach()))
