"""Follows a sample of the weights, to see what moves them where no optimizer tells of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from initwatch.capture import compat
from initwatch.capture.model.index import ModelIndex
from initwatch.capture.tensors import is_readable, local_values, spread_runs
from initwatch.loop_facts import HandUpdate

T = TypeVar("T")

SAMPLED_LAYERS, SAMPLED_VALUES = 12, 256
ALONG_GRADIENT = 0.9
"""The cosine from which a change counts as a multiple of the gradient. Rounding blurs the smallest steps."""


def evenly(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of the items, and the last."""
    return [*items[:-1][:: len(items) // count + 1], *items[-1:]]


class _Sample(NamedTuple):
    """A copy on the weights' device, so that taking it makes nothing wait."""

    lengths: dict[str, int]
    values: Tensor
    """A row of weights, and one of their gradients."""

    def by_layer(self) -> dict[str, np.ndarray]:
        values, ends = self.values.cpu().double().numpy(), accumulate(self.lengths.values())
        return {name: values[:, end - n : end] for (name, n), end in zip(self.lengths.items(), ends, strict=True)}


class WeightMotion:
    """Compares the weights with their first values, and with those of one backward pass earlier."""

    def __init__(self, model_index: ModelIndex) -> None:
        self.awaits_update = False
        self.were_cleared = False
        """The gradients, between the two passes that `take_update` last compared."""
        self._model_index = model_index
        self._first: _Sample | None = None
        self._latest: _Sample | None = None
        self._around_update: tuple[_Sample, _Sample] | None = None

    def look(self, *, awaits_update: bool = False) -> None:
        """With `awaits_update`, a backward pass has just ended, and the next look is before the next one."""
        self._latest = latest = self._sample()
        if self._first is None or latest is None or latest.lengths != self._first.lengths:
            self._first = latest
        self.awaits_update = awaits_update

    def before_next_backward(self) -> None:
        before, after, self.awaits_update = self._latest, self._sample(), False
        self._around_update = (before, after) if before and after and before.lengths == after.lengths else None

    def since_start(self) -> tuple[tuple[str, ...], float | None, bool]:
        """The layers with a gradient that have not moved, the median layer's growth, and whether any has moved."""
        if self._first is None or self._latest is None or self._latest is self._first:
            return (), None, False
        first, now = self._first.by_layer(), self._latest.by_layer()
        unmoved = [name for name in now if (now[name][0] == first[name][0]).all()]
        growth = [_norm(now[name][0]) / size for name in now if (size := _norm(first[name][0]))]
        with_gradient = tuple(name for name in unmoved if now[name][1].any())
        return with_gradient, median(growth) if growth else None, len(unmoved) < len(now)

    def take_update(self) -> HandUpdate | None:
        samples, self._around_update = self._around_update, None
        if samples is None:
            return None
        before, after = (sample.by_layer() for sample in samples)
        (old, gradient), (new, later_gradient) = (np.concatenate(list(part.values()), 1) for part in (before, after))
        self.were_cleared = bool(gradient.any() and not later_gradient.any())
        if not (np.isfinite(old + gradient + new).all() and gradient.any()):
            return None
        if not (self.were_cleared or (new != old).any()):  # the gradients are being accumulated
            return None
        along, change, slope = float((old - new) @ gradient), _norm(new - old), _norm(gradient)
        rate = float(f"{along / slope / slope:.2g}") if abs(along) > ALONG_GRADIENT * change * slope else None
        ratios = {n: _norm(after[n][0] - own[0]) / _norm(own[0]) for n, own in before.items() if _norm(own[0])}
        return HandUpdate(ratios, change / slope, rate, keeps_gradients=np.array_equal(gradient, later_gradient))

    def _sample(self) -> _Sample | None:
        with compat.unobserved():
            firsts = ((info.name, weight) for info in self._model_index.weighted for weight in info.weights()[:1])
            trainable = [(name, weight) for name, weight in firsts if weight.requires_grad and not is_lazy(weight)]
            weights, gradients = {}, []
            for name, weight in evenly(trainable, SAMPLED_LAYERS):
                if is_readable(values := local_values(weight)):
                    weights[name], gradient = _run(values), weight.grad if weight.is_leaf else None
                    if gradient is not None and gradient.layout is torch.strided:
                        gradients.append(_run(local_values(gradient)))
                    else:
                        gradients.append(torch.zeros_like(weights[name]))
            if not weights:
                return None
            runs = [*weights.values(), *gradients]
            joined = torch.cat([run.to(runs[0].device) for run in runs])
            return _Sample({name: run.shape[0] for name, run in weights.items()}, joined.real.reshape(2, -1))


def _run(values: Tensor) -> Tensor:
    return spread_runs(values, SAMPLED_VALUES, 1)


def _norm(values: np.ndarray) -> float:
    return math.sqrt(values.dot(values))
