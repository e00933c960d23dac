"""One step while it is under way: its passes, and the summary that is made of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from initwatch.capture import distributed
from initwatch.capture.compat import unobserved
from initwatch.capture.loop.coast import Coast
from initwatch.capture.loop.optimizers import Updates, facts, held
from initwatch.capture.loop.passes import BackwardPass
from initwatch.capture.model.index import ModelIndex
from initwatch.capture.replay import origin
from initwatch.capture.replay.calls import Call
from initwatch.capture.replay.run import add_dataflow, run_trial
from initwatch.capture.stats.readings import weight_gradients
from initwatch.capture.stats.reducer import Number, StatReducer, read_sum
from initwatch.capture.stats.summary import Summary, readings_of, summarise
from initwatch.capture.trace.tracer import Tracer
from initwatch.records import Origin, StepRecord

KEPT_INPUT_BYTES = 64 << 20
"""Of earlier micro-batches, for finding a NaN in a step that is not recorded."""
KEPT_LOSSES = 4096


class Step:
    def __init__(self, number: int, model_index: ModelIndex, reducer: StatReducer, note: Callable[[str], None]) -> None:
        self.number = number
        self.recorded = self.detailed = self.traced = self.sampled = self.replayed = False
        self.segments: list[BackwardPass] = []
        self.batches_kept = 1
        """At least; there is always room for one more than the passes that were followed."""
        self.claimed = 0
        """How many of the segments an optimizer has already stepped on."""
        self.stepped: list[Optimizer] = []
        self.found_clear: set[Optimizer | None] = set()
        self.piled = False
        self.latest_squares: dict[int, Number] = {}
        self.stepped_squares: dict[int, Number] = {}
        """As they stood when their own optimizer stepped: a later pass may add to them."""
        self.scale: Number = 1.0
        self.scale_known = True
        self.tracer: Tracer | None = None
        self.losses: list[Tensor | float] = []
        self.batches: list[Any] = []
        self.origin: Origin | None = None
        self.summary: Summary | None = None
        self.updates = Updates(reducer)
        self._losses_before_backward = self._segments_replayed = 0
        self._has_dropped = False
        self._replays: Summary | None = None
        self._model_index, self._reducer, self._note = model_index, reducer, note

    def calls(self) -> list[Call]:
        return sorted({call for segment in self.segments for call in segment.calls}, key=lambda call: call.order)

    def observe(self, loss: Tensor | float | None, batch: Any) -> None:
        if loss is not None:
            self.losses = [*self.losses[-KEPT_LOSSES:], loss.detach() if isinstance(loss, Tensor) else float(loss)]
        if batch is not None:
            self.batches = [*self.batches, batch][-max(len(self.segments) + 1, self.batches_kept) :]

    def coast(self, fail: Callable[[Exception], None]) -> Coast | None:
        """For the steps after this one, unless keeping all their inputs would take too much memory."""
        calls = self.calls()
        fits = not self._has_dropped and (len(calls) == 1 or _size(calls) < KEPT_INPUT_BYTES)
        return Coast(calls, fail, is_distributed=distributed.is_distributed()) if calls and fits else None

    def add(self, segment: BackwardPass) -> None:
        self.segments.append(segment)
        self._losses_before_backward = len(self.losses)
        if len(self.segments) > 2 and not self.recorded:
            kept = max(KEPT_INPUT_BYTES // max(_size(segment.calls), 1 << 16), 2)
            self._has_dropped |= len(self.segments) > kept
            del self.segments[:-kept], self.batches[:-kept]
            self.claimed = min(self.claimed, len(self.segments) - 1)

    def discard_unclaimed(self) -> None:
        """Their gradients were cleared before any optimizer used them."""
        release(self.segments[self.claimed :])
        del self.segments[self.claimed :]
        if not self.claimed:
            del self.losses[: self._losses_before_backward]
            self._losses_before_backward = 0

    def take_gradients(self, optimizer: Optimizer | None) -> None:
        if not self.latest_squares:  # they came from `autograd.grad`, and were assigned after the backward pass
            with unobserved():
                self.latest_squares = weight_gradients(self._reducer, self._model_index.selected)
        if optimizer is not None:
            own = map(id, held([optimizer]))
            self.stepped_squares |= {key: self.latest_squares[key] for key in own if key in self.latest_squares}

    def gradients_are_finite(self) -> bool:
        """As far as they were measured."""
        return math.isfinite(read_sum(self.latest_squares.values()) or 0.0)

    def summarise(self) -> Summary:
        """Call before the weights change, as a compiled step is measured by running it again."""
        losses = [self._reducer.number(x.float().mean()) if isinstance(x, Tensor) else x for x in self.losses]
        record = StepRecord(self.number, detailed=self.detailed)
        squares = self.latest_squares | self.stepped_squares
        with unobserved():
            summary = summarise(record, self._reducer, self.segments, squares, self.scale)
        if self.replayed:
            summary = self._replay(summary, squares)
        else:
            add_dataflow(summary, self._model_index, self.tracer, self.segments, self.scale)
        if losses and (total := read_sum(losses)) is not None:
            summary.record = replace(summary.record, loss=total / len(losses))
        summary.scale_known = self.scale_known
        return summary

    def complete(self, summary: Summary, skipped: int, optimizers: Sequence[Optimizer]) -> None:
        """Add what is only known once the weights have changed."""
        self.updates.fill(summary.layer_sums)
        record = replace(summary.record, step=self.number, origin=self.origin, skipped_steps=skipped)
        spoilt = next((n for n, t in summary.layer_sums.items() if not math.isfinite(t.update_squares or 0.0)), None)
        if spoilt is not None and record.origin is None:
            record = replace(record, origin=Origin("update", spoilt))
        if optimizers and (record.detailed or record.origin):
            known, rounded = facts(optimizers, self._model_index.modules.values()), self.updates.rounded_away()
            known = replace(known, gradients_piled=self.piled, rounded_away=rounded)
            record = replace(record, optimizer=known)
        summary.record = record

    def investigate(self, *, backward: bool = True) -> Origin | None:
        """Call before the weights change. Without `backward`, None means that the forward passes are finite."""
        found = origin.investigate(self._model_index, self.calls(), self._note, backward=backward)
        return found and origin.with_batch(found, self.batches or None)

    def _replay(self, real: Summary, squares: dict[int, Number]) -> Summary:
        """Layers' figures come from the replay; the weights' gradients are the real step's.

        Each optimizer's passes are replayed before it steps, and only then, as it changes the weights that they used.
        """
        segments, is_claimed = self.segments[self._segments_replayed :], self.claimed == len(self.segments)
        summary = self._replays if is_claimed else None
        try:
            if summary is None:
                summary = self._run_again(segments, real.record, trace=self.traced)
            elif segments:
                summary.absorb(self._run_again(segments, real.record, trace=False))
        except Exception as error:
            self._note(f"The layers of this compiled model cannot be measured, as it cannot be run again: {error}")
            return real
        if is_claimed:
            self._replays, self._segments_replayed = summary, len(self.segments)
            for call in self.calls():
                call.output_gradients.clear()
        summary.take_weight_gradients(
            [self._model_index.modules[name] for name in summary.layer_sums], squares, self.scale
        )
        return summary

    def _run_again(self, segments: list[BackwardPass], record: StepRecord, *, trace: bool) -> Summary:
        if self._model_index.is_sharded():
            raise origin.WouldCommunicate("its weights are sharded")
        groups = [sorted(segment.calls, key=lambda call: call.order) for segment in segments]
        once = {call: index for index, group in reversed(list(enumerate(groups))) for call in group}
        groups = [own for index, group in enumerate(groups) if (own := [c for c in group if once[c] == index])]
        with origin.NoCollectives() if distributed.is_distributed() else nullcontext():
            record = replace(record, replayed=True)
            return run_trial(self._model_index, groups, record, trace=trace, sampled=self.sampled, scale=self.scale)


def _size(calls: Sequence[Call]) -> int:
    return sum(tensor.numel() * tensor.element_size() for call in calls for tensor in call.inputs())


def release(segments: list[BackwardPass]) -> None:
    """A call can outlive its step, in a graph that is used again. It must not bring old gradients along."""
    for reading in readings_of(segments):
        reading.gradients = ()
    for segment in segments:
        for call in segment.calls:
            call.gradient_sums.clear()
            call.output_gradients.clear()
