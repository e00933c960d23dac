"""Readings of each layer's output and of its gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, Protocol

import torch
from torch import Tensor

from initwatch.capture.autograd_graph import on_gradient
from initwatch.capture.model.index import ModuleInfo
from initwatch.capture.stats import units
from initwatch.capture.stats.layer_sums import LayerSums
from initwatch.capture.stats.reducer import Moments, Number, StatReducer, read, read_sum
from initwatch.capture.tensors import local_values, main_tensor, sample
from initwatch.dataflow import RECTIFIERS, SQUASHERS

HISTOGRAM_SAMPLE = 1 << 12


class Receiver(Protocol):
    gradients: tuple[Number, ...]
    """A sum of squares for each gradient that has come back."""


Listen = Callable[[Receiver, Tensor], None]
"""Adds a gradient to the receiver's."""


class Reading:
    """One call of one layer. It holds numbers, never the activation."""

    __slots__ = ("gradients", "info", "moments", "peaks", "sample", "saturated", "signal", "signal_freedom")

    def __init__(self, info: ModuleInfo) -> None:
        self.info = info
        self.moments: Moments | None = None
        self.gradients: tuple[Number, ...] = ()
        self.signal: Number | None = None
        self.signal_freedom = 0
        self.peaks: Tensor | None = None
        self.saturated: Number | None = None
        self.sample: Tensor | None = None


def take_reading(
    reducer: StatReducer,
    info: ModuleInfo,
    output: Any,
    sources: Sequence[Any],
    listen: Listen,
    *,
    detailed: bool,
    sampled: bool = False,
    gradient_only: bool = False,
) -> Reading:
    reading = Reading(info)
    tensor = main_tensor(output)
    if tensor is None:
        return reading
    if tensor.requires_grad:
        on_gradient(tensor, listen, reading, sources)
    if gradient_only:
        return reading
    reading.moments = moments = reducer.moments(tensor)
    if sampled:
        reading.sample = sample(tensor, HISTOGRAM_SAMPLE).clone()
    if detailed:
        if tensor.dim() and (samples := len(tensor)) > 1:
            reading.signal = reducer.spread_across_samples(tensor, moments)
            reading.signal_freedom = moments[0] // samples * (samples - 1)
        activation = info.activation or info.feeds
        if activation in RECTIFIERS:
            reading.peaks = units.unit_peaks(tensor, info.channels_first)
        elif activation in SQUASHERS and not tensor.is_complex():
            count = units.saturated_count(tensor, activation, applied=info.activation is not None)
            reading.saturated = reducer.number(count)
    return reading


def weight_gradients(reducer: StatReducer, infos: Iterable[ModuleInfo]) -> dict[int, Number]:
    """The sum of squares of each weight's gradient, by the weight's id."""
    gradients = {id(w): w.grad for info in infos for w in info.weights() if w.grad is not None}
    squares = reducer.squares_of_each([local_values(gradient) for gradient in gradients.values()])
    return dict(zip(gradients, squares, strict=True))


def histogram_samples(readings: Iterable[Reading]) -> dict[str, Any]:
    """Of each layer's first output and of its weight, by tag."""
    samples: dict[str, Tensor] = {}
    for reading in readings:
        info = reading.info
        if reading.sample is not None and f"initwatch.activations/{info.name}" not in samples:
            samples[f"initwatch.activations/{info.name}"] = reading.sample
            samples |= {f"initwatch.weights/{info.name}": sample(w, HISTOGRAM_SAMPLE) for w in info.weights()[:1]}
    return {tag: values.real.to("cpu", torch.float64, copy=True).numpy().ravel() for tag, values in samples.items()}


class StepReadings:
    """The readings of a step, layer by layer. Building it fetches nothing from the device."""

    def __init__(self, reducer: StatReducer, readings: Sequence[Reading]) -> None:
        self.readings: dict[ModuleInfo, list[Reading]] = {}
        for reading in readings:
            self.readings.setdefault(reading.info, []).append(reading)
        self.last = next((r.info.name for r in reversed(readings) if self._can_be_last(r)), None)
        """The layer that gradient ratios refer to."""
        self._dead: dict[ModuleInfo, Number] = {}
        for info, calls in self.readings.items():
            if peaks := [reading.peaks for reading in calls if reading.peaks is not None]:
                # A module that is used at several widths has a separate set of units for each.
                widths = dict.fromkeys(map(len, peaks))
                pooled = [reduce(torch.maximum, (p for p in peaks if len(p) == width)) for width in widths]
                self._dead[info] = reducer.number(units.dead_share(torch.cat(pooled)))

    def _can_be_last(self, reading: Reading) -> bool:
        """It has a gradient, and is not a loss function kept as a module."""
        if reading.moments is None or (reading.moments[0] == 1 and not reading.info.slots):
            return False
        return any(call.gradients for call in self.readings[reading.info])

    def layer_sums(self, gradient_scale: float) -> dict[str, LayerSums]:
        layer_sums = {}
        for info, calls in self.readings.items():
            sums = layer_sums[info.name] = LayerSums(type(info.module).__name__, dead=read(self._dead.get(info)))
            gradients: list[Number] = []
            signals: list[Number] = []
            saturated: list[Number] = []
            for reading in calls:
                gradients += reading.gradients
                if reading.moments is not None:
                    size, total, deviations = reading.moments
                    sums.add_values(size, read(total), read(deviations))
                if reading.signal is not None:
                    signals.append(reading.signal)
                    sums.signal_freedom += reading.signal_freedom
                if reading.saturated is not None:
                    saturated.append(reading.saturated)
            if gradients and (squares := read_sum(gradients)) is not None:
                sums.gradient_squares = squares / gradient_scale**2
            if signals:
                sums.signal_deviations = read_sum(signals)
            if saturated:
                sums.saturated = read_sum(saturated)
        return layer_sums
