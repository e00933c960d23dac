"""The largest attention score in a forward pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from initwatch.capture import compat
from initwatch.capture.guard import Guard
from initwatch.capture.model.index import ModuleInfo
from initwatch.capture.stats.reducer import Number, StatReducer, read
from initwatch.capture.tensors import is_readable
from initwatch.capture.trace import fused
from initwatch.capture.trace.operations import Operation, name_of

ATTENTION = frozenset({"softmax", "scaled_dot_product_attention", "multi_head_attention_forward"})


class AttentionProbe(TorchFunctionMode):
    """Samples the scores of fused attention, and of any softmax over at least heads, queries and keys."""

    def __init__(self, reducer: StatReducer, guard: Guard) -> None:
        super().__init__()
        self._reducer, self._guard = reducer, guard
        self._layers: list[str] = []
        self._scores: list[tuple[str, Number]] = []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and (name := name_of(func)) in ATTENTION:
            self._guard.run(self._measure, name, args, kwargs or {})
        return result

    def enter(self, info: ModuleInfo, arguments: Any) -> None:
        self._layers.append(info.name)

    def leave(self, arguments: Any, output: Any) -> None:
        self.abandon()

    def abandon(self) -> None:
        self._layers.pop()

    def largest_scores(self) -> dict[str, float]:
        """By the layer that made them."""
        largest: dict[str, float] = {}
        for layer, number in self._scores:
            if math.isfinite(score := read(number) or 0.0):
                largest[layer] = max(score, largest.get(layer, 0.0))
        return largest

    def _measure(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        with compat.unobserved():
            op = Operation(name, args, kwargs)
            first: Tensor = op.argument(0, "query")
            if not self._layers or not is_readable(first) or first.dim() < 3:
                return
            if name == "softmax":
                scores = first[: fused.SAMPLES]
            elif name == "scaled_dot_product_attention":
                scores = fused.attention_scores(first, op.argument(1, "key"), op.kwargs.get("scale"))
            else:
                query, key, _ = fused.multi_head_projections(op)
                scores = fused.attention_scores(query, key)
            self._scores.append((self._layers[-1], self._reducer.number(scores.amax())))
