"""A node of the dataflow while it is being measured."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from initwatch.capture.guard import Guard
from initwatch.capture.stats import units
from initwatch.capture.stats.reducer import Moments, Number, StatReducer, read, read_sum
from initwatch.capture.tensors import is_readable
from initwatch.capture.trace import fused, operations
from initwatch.capture.trace.gradient_signs import SignCounter, count_signs
from initwatch.capture.trace.operations import Operation
from initwatch.dataflow import RECTIFIERS, SQUASHERS, Kind, Node


@dataclass(eq=False)
class Draft:
    index: int
    kind: Kind
    operation: str
    layer: str | None
    inputs: list[Draft]
    tracks_gradient: bool
    weights: list[str] = field(default_factory=list)
    constant: float | None = None
    channels_first: bool | None = None
    stacked_layers: int = 1
    hooked: bool = False
    size: int = 0
    samples: int = 0
    moments: Moments | None = None
    signal: Number | None = None
    gradients: tuple[Number, ...] = ()
    dead: Number | None = None
    saturated: Number | None = None
    peak: Number | None = None
    time_probe: Callable[[], tuple[float, float, int]] | None = None
    signs: SignCounter | None = None

    def __post_init__(self) -> None:
        self.channels_first = self.inputs[0].channels_first if self.inputs else None

    def refine(self, function: Any, op: Operation, output: Tensor, reducer: StatReducer, guard: Guard) -> None:
        """Settle what depends on which operands carry the signal."""
        self.constant = op.constant
        self.signs = count_signs(op, output, reducer, guard) if is_readable(output) else None
        if op.channels_first is not None:
            self.channels_first = op.channels_first
        from_spread = [draft.kind == "spread" for draft in self.inputs]
        if all(from_spread) and from_spread and not self.weights and self.kind != "activation":
            self.kind = "spread"  # an epsilon, a clamp or a reciprocal on the way to the division
        elif self.kind == "product" and any(from_spread):
            self.kind = "norm"
        elif self.kind == "product" and len(self.inputs) == 1:
            self.kind = "scale"
        elif not is_readable(output):
            return
        elif self.kind == "softmax":
            self.take_peak(fused.softmax_peak(output, op.argument(1, "dim")), reducer)
        elif self.kind == "attention":
            query, key = op.argument(0, "query"), op.argument(1, "key")
            self.take_peak(fused.attention_peak(query, key, op.kwargs.get("scale")), reducer)
        elif op.name in operations.RECURRENT:
            self.stacked_layers = op.args[4 if isinstance(op.args[3], bool) else 5]
            self.time_probe = fused.time_gain_probe(function, op)

    def take_peak(self, peak: Tensor | None, reducer: StatReducer) -> None:
        self.peak = None if peak is None else reducer.number(peak)

    def measure(self, output: Tensor, reducer: StatReducer) -> None:
        self.moments, self.size = reducer.moments(output), output.numel()
        self.samples = len(output) if output.dim() > 1 else 1
        if self.samples > 1:
            self.signal = reducer.spread_across_samples(output, self.moments)
        if self.operation in RECTIFIERS:
            peaks = units.unit_peaks(output, self.channels_first)
            self.dead = None if peaks is None else reducer.number(units.dead_share(peaks))
        elif self.operation in SQUASHERS and not output.is_complex():
            self.saturated = reducer.number(units.saturated_count(output, self.operation, applied=True))

    def finish(self, gradient_scale: float) -> Node:
        mean = rms = signal = None
        total, deviations = map(read, self.moments[1:]) if self.moments else (None, None)
        if total is not None and deviations is not None:
            mean = total / self.size
            rms = math.hypot(mean, math.sqrt(deviations / self.size))
        if (spread := read(self.signal)) is not None:
            signal = math.sqrt(spread / (self.size - self.size // self.samples))
        squares = read_sum(self.gradients) if self.gradients else None
        saturated = read(self.saturated)
        time_gain, time_fade, time_steps = self.time_probe() if self.time_probe else (None, None, 0)
        return Node(
            self.index,
            self.kind,
            self.operation,
            self.layer,
            tuple(draft.index for draft in self.inputs),
            tuple(self.weights),
            self.constant,
            self.tracks_gradient,
            self.size,
            self.samples,
            mean,
            rms,
            signal,
            None if squares is None else math.sqrt(squares),
            read(self.dead),
            None if saturated is None else saturated / self.size,
            read(self.peak),
            time_gain,
            time_steps,
            time_fade,
            self.signs.finish(gradient_scale) if self.signs else None,
            self.channels_first,
            stacked_layers=self.stacked_layers,
        )
