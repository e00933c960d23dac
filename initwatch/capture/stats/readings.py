"""Readings of each layer's output and of its gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.autograd_graph import on_gradient
from initwatch.capture.guard import Guard
from initwatch.capture.loop.schedule import Plan
from initwatch.capture.model.index import ModelIndex, ModuleInfo
from initwatch.capture.stats import units
from initwatch.capture.stats.layer_sums import LayerSums
from initwatch.capture.stats.reducer import Moments, Number, StatReducer, read, read_sum, scaled
from initwatch.capture.tensors import local_values, main_tensor, sample, tensors_in
from initwatch.dataflow import RECTIFIERS, SQUASHERS

HISTOGRAM_SAMPLE = 1 << 12


class Receiver(Protocol):
    gradients: tuple[Number, ...]
    """A sum of squares for each gradient that has come back."""


Listen = Callable[[Receiver, Tensor], None]
"""Adds a gradient to the receiver's."""


class Reading:
    """One call of one layer. It holds numbers, never the activation or the module."""

    __slots__ = ("gradients", "is_unread", "layer", "moments", "peaks", "sample", "saturated", "signal_freedom")

    def __init__(self, layer: str) -> None:
        self.layer = layer
        self.is_unread = False
        self.moments: Moments | None = None
        self.gradients: tuple[Number, ...] = ()
        self.signal_freedom = 0
        self.peaks: Tensor | None = None
        self.saturated: Number | None = None
        self.sample: Tensor | None = None


def take_reading(
    reducer: StatReducer,
    guard: Guard,
    info: ModuleInfo,
    output: Any,
    sources: Sequence[Any],
    listen: Listen,
    plan: Plan | None = None,
) -> Reading:
    """With no `plan`, only the gradient is read."""
    reading = Reading(info.name)
    tensor = main_tensor(output)
    if tensor is None:
        has_values = any(t.is_floating_point() and t.numel() for t in tensors_in(output))
        reading.is_unread = has_values and torch.is_grad_enabled() and any(w.requires_grad for w in info.weights())
        return reading
    if tensor.requires_grad:
        on_gradient(guard, tensor, listen, reading, sources)
    if plan is None:
        return reading
    is_detailed = plan.detailed and info.is_layer
    samples = tensor.shape[0] if is_detailed and tensor.dim() else 1
    reading.moments = reducer.moments(tensor, samples > 1)
    if plan.sampled and info.is_layer:
        reading.sample = sample(tensor, HISTOGRAM_SAMPLE).clone()
    if is_detailed:
        reading.signal_freedom = reading.moments[0] // samples * (samples - 1)
        activation = info.activation or info.feeds
        if activation in RECTIFIERS:
            reading.peaks = reducer.once(units.unit_peaks, tensor, info.channels_first)
        elif activation in SQUASHERS and not tensor.is_complex():
            count = reducer.once(units.saturated_count, tensor, activation, info.activation is not None)
            reading.saturated = reducer.number(count)
    return reading


def pool_peaks(holders: dict[tuple[str, int], Reading], readings: Iterable[Reading]) -> None:
    """Move the units' peaks into one reading for each layer and width.

    Small tensors that outlive each of many batches fragment the heap, which costs far more than their own size.
    """
    for reading in readings:
        if reading.peaks is not None:
            holder = holders.setdefault((reading.layer, reading.peaks.numel()), reading)
            if holder is not reading and holder.peaks is not None:
                with compat.unobserved():
                    holder.peaks = torch.maximum(holder.peaks, reading.peaks)
                reading.peaks = None


def weight_gradients(reducer: StatReducer, infos: Iterable[ModuleInfo], scale: float = 1.0) -> dict[int, Number]:
    """The sum of squares of each weight's gradient, by the weight's id. The gradients are `scale` times too large."""
    gradients = {id(w): w.grad for info in infos for w in info.weights() if w.grad is not None}
    squares = reducer.squares_of_each([local_values(gradient) for gradient in gradients.values()])
    return {key: scaled(number, scale**-2) for key, number in zip(gradients, squares, strict=True)}


def histogram_samples(model_index: ModelIndex, readings: Iterable[Reading]) -> dict[str, Any]:
    """Of each layer's first output and of its weight, by tag."""
    samples: dict[str, Tensor] = {}
    for reading in readings:
        name = reading.layer
        if reading.sample is not None and f"initwatch.activations/{name}" not in samples:
            samples[f"initwatch.activations/{name}"] = reading.sample
            weights = model_index.modules[name].weights()[:1]
            samples |= {f"initwatch.weights/{name}": sample(weight, HISTOGRAM_SAMPLE) for weight in weights}
    return {tag: values.real.cpu().to(torch.float64, copy=True).numpy().ravel() for tag, values in samples.items()}


class StepReadings:
    """The readings of a step, layer by layer. Building it fetches nothing from the device."""

    def __init__(self, model_index: ModelIndex, reducer: StatReducer, readings: Sequence[Reading]) -> None:
        self._modules = model_index.modules
        self._by_layer: dict[str, list[Reading]] = {}
        for reading in readings:
            self._by_layer.setdefault(reading.layer, []).append(reading)
        self.last = next((r.layer for r in reversed(readings) if self._can_be_last(r)), None)
        """The layer that gradient ratios refer to."""
        rectified = dict.fromkeys(reading.layer for reading in readings if reading.peaks is not None)
        peaks = [_pooled_peaks(self._by_layer[name]) for name in rectified]
        self._dead = dict(zip(rectified, map(reducer.number, units.dead_shares(peaks)), strict=True))

    def _can_be_last(self, reading: Reading) -> bool:
        """It has a gradient, and is not a loss function kept as a module."""
        info = self._modules[reading.layer]
        if reading.moments is None or not info.is_layer or (reading.moments[0] == 1 and not info.slots):
            return False
        return any(call.gradients for call in self._by_layer[reading.layer])

    def layer_sums(self) -> dict[str, LayerSums]:
        layer_sums = {}
        for name, calls in self._by_layer.items():
            sums = layer_sums[name] = LayerSums(type(self._modules[name].module).__name__)
            gradients: list[Number] = []
            signals: list[Number] = []
            saturated: list[Number] = []
            for reading in calls:
                gradients += reading.gradients
                if reading.moments is not None:
                    size, total, deviations, signal = reading.moments
                    sums.add_values(size, read(total), read(deviations))
                    if reading.signal_freedom and signal is not None:
                        signals.append(signal)
                        sums.signal_freedom += reading.signal_freedom
                if reading.saturated is not None:
                    saturated.append(reading.saturated)
            if gradients:
                sums.gradient_squares = read_sum(gradients)
            if signals:
                sums.signal_deviations = read_sum(signals)
            if saturated:
                sums.saturated = read_sum(saturated)
        for name, share in self._dead.items():
            layer_sums[name].dead = read(share)
        return layer_sums


def _pooled_peaks(calls: Sequence[Reading]) -> Tensor:
    """A module that is used at several widths has a separate set of units for each."""
    by_width: dict[int, Tensor] = {}
    for peaks in (reading.peaks for reading in calls if reading.peaks is not None):
        earlier = by_width.get(peaks.numel())
        by_width[peaks.numel()] = peaks if earlier is None else torch.maximum(earlier, peaks)
    pooled = list(by_width.values())
    return torch.cat(pooled) if len(pooled) > 1 else pooled[0]
