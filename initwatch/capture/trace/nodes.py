"""A node of the dataflow while it is being measured."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from initwatch.capture.guard import Guard
from initwatch.capture.stats import units
from initwatch.capture.stats.reducer import Moments, Number, StatReducer, read, read_sum
from initwatch.capture.tensors import is_readable
from initwatch.capture.trace import fused, operations, provenance
from initwatch.capture.trace.gradient_signs import SignCounter, count_signs
from initwatch.capture.trace.operations import Operation
from initwatch.dataflow import RECTIFIERS, SQUASHERS, Comparison, Kind, Node, Place, Span, is_weighted

MOST_FEATURES = 4096


@dataclass(eq=False, slots=True)
class Draft:
    """See `Node` for the fields that the two share."""

    index: int
    kind: Kind
    operation: str
    layer: str | None
    inputs: list[Draft]
    source: str | None
    tracks_gradient: bool = True
    weights: Sequence[str] = ()
    is_learnt: bool = False
    """It, or something that feeds it, has weights."""
    numbers: tuple[float | None, ...] = ()
    differentiable: bool = False
    in_custom_function: bool = False
    is_cut: bool = False
    cut_weight: Place | None = None
    foreign_shape: tuple[int, ...] | None = None
    made_at: str | None = None
    span: Span | None = None
    comparison: Comparison | None = None
    feature_sizes: Tensor | None = None
    constant: float | None = None
    channels_first: bool | None = None
    stacked_layers: int = 1
    units: tuple[int, int] | None = None
    hooked: bool = False
    size: int = 0
    samples: int = 0
    moments: Moments | None = None
    gradients: tuple[Number, ...] = ()
    dead: Number | None = None
    saturated: Number | None = None
    peak: Number | None = None
    time_probe: Callable[[], tuple[float, float, int]] | None = None
    signs: SignCounter | None = None

    def __post_init__(self) -> None:
        self.is_learnt = is_weighted(self.kind, self.operation)
        for above in self.inputs:
            self.is_learnt |= above.is_learnt
            self.differentiable |= above.differentiable
        self.channels_first = self.inputs[0].channels_first if self.inputs else None

    def refine(self, op: Operation, output: Tensor, reducer: StatReducer, guard: Guard) -> None:
        """Settle what depends on which operands carry the signal."""
        self.constant, self.is_learnt = op.constant, self.is_learnt or self.differentiable
        if self.kind != "dense":
            self.numbers = op.numbers()
        self.units = provenance.units_read(op, self.channels_first)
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
        elif self.kind == "recurrent" and op.name in operations.RECURRENT:
            self.stacked_layers = op.args[4 if isinstance(op.args[3], bool) else 5]
            self.time_probe = fused.time_gain_probe(op.function, op)

    def take_peak(self, peak: Tensor | None, reducer: StatReducer) -> None:
        self.peak = None if peak is None else reducer.number(peak)

    def measure(self, output: Tensor, reducer: StatReducer) -> None:
        self.size, self.samples = output.numel(), output.shape[0] if output.dim() > 1 else 1
        self.moments = reducer.moments(output, self.samples > 1)
        if self.operation in RECTIFIERS:
            peaks = reducer.once(units.unit_peaks, output, self.channels_first)
            self.dead = None if peaks is None else reducer.number(units.dead_shares([peaks])[0])
        elif self.operation in SQUASHERS and not output.is_complex():
            self.saturated = reducer.number(reducer.once(units.saturated_count, output, self.operation, True))

    def measure_features(self, operand: Tensor) -> None:
        if is_readable(operand) and operand.dim() > 1 and not operand.is_complex():
            columns = operand.detach().movedim(1 if self.channels_first else -1, 0)
            others = list(range(1, columns.dim()))
            if 1 < len(columns) <= MOST_FEATURES:
                self.feature_sizes = torch.linalg.vector_norm(columns.float(), dim=others) / columns[0].numel() ** 0.5

    def finish(self, gradient_scale: float) -> Node:
        mean = rms = signal = None
        total, deviations, spread = map(read, self.moments[1:]) if self.moments else (None, None, None)
        if total is not None and deviations is not None:
            mean = total / self.size
            rms = math.hypot(mean, math.sqrt(deviations / self.size))
        if spread is not None and self.samples > 1:
            signal = math.sqrt(spread / (self.size - self.size // self.samples))
        squares = read_sum(self.gradients) if self.gradients else None
        saturated = read(self.saturated)
        time_gain, time_fade, time_steps = self.time_probe() if self.time_probe else (None, None, 0)
        return Node(
            index=self.index,
            kind=self.kind,
            operation=self.operation,
            layer=self.layer,
            inputs=tuple([draft.index for draft in self.inputs]),
            weights=tuple(self.weights),
            constant=self.constant,
            tracks_gradient=self.tracks_gradient,
            size=self.size,
            samples=self.samples,
            mean=mean,
            rms=rms,
            signal=signal,
            grad_norm=None if squares is None else math.sqrt(squares),
            dead=read(self.dead),
            saturated=None if saturated is None else saturated / self.size,
            peak=read(self.peak),
            time_gain=time_gain,
            time_steps=time_steps,
            time_fade=time_fade,
            gradient_signs=self.signs.finish(gradient_scale) if self.signs else None,
            channels_first=self.channels_first,
            stacked_layers=self.stacked_layers,
            units=self.units,
            source=self.source,
            numbers=self.numbers,
            differentiable=self.differentiable,
            in_custom_function=self.in_custom_function,
            is_cut=self.is_cut,
            cut_weight=self.cut_weight,
            foreign_shape=self.foreign_shape,
            made_at=self.made_at,
            span=self.span,
            comparison=self.comparison,
            feature_sizes=() if self.feature_sizes is None else tuple(self.feature_sizes.tolist()),
        )
