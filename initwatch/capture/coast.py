"""The steps between recorded ones, at the least cost: keep what the model was given, and test one gradient.

A training step pushes all of this code out of cache, so each function called here costs some microseconds.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from initwatch.capture.calls import Call
from initwatch.capture.shadow import RandomState


class Coast:
    """Assumes that the coming steps are like the one that made `calls`. If not, only a NaN's origin suffers."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.kept: deque[tuple[Callable[..., Any], Any, Any, RandomState | None]] = deque(maxlen=len(calls))
        """The latest calls only, so evaluations between steps drop out by themselves."""
        self._devices, self._autocast = calls[-1].devices, calls[-1].autocast
        self._is_random = any(call.is_random for call in calls)
        self._is_inside = False

    def call(self, again: Callable[..., Any], forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._is_inside or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        self.kept.append((again, args, kwargs, RandomState(self._devices) if self._is_random else None))
        self._is_inside = True
        try:
            return forward(*args, **kwargs)
        finally:
            self._is_inside = False

    def calls(self) -> list[Call]:
        calls = []
        for order, (function, args, kwargs, random_state) in enumerate(self.kept):
            calls.append(call := Call(function, args, kwargs, self._devices, order))
            call.random_state, call.autocast = random_state or call.random_state, self._autocast
        return calls
