"""Cuts a training run into steps, and makes a record of those that are due or that went non-finite."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from initwatch.capture import compat, distributed
from initwatch.capture.loop.coast import Coast
from initwatch.capture.loop.passes import BackwardPass, Passes
from initwatch.capture.loop.scaling import Scaling
from initwatch.capture.loop.schedule import Schedule
from initwatch.capture.loop.sentinels import Sentinels
from initwatch.capture.loop.step import Step, release
from initwatch.capture.loop.step_hooks import StepHooks
from initwatch.capture.loop.turns import Turns
from initwatch.capture.model.index import ModelIndex, ModuleInfo
from initwatch.capture.model.placement import Placement
from initwatch.capture.replay import origin
from initwatch.capture.stats.readings import weight_gradients
from initwatch.capture.stats.reducer import StatReducer
from initwatch.capture.stats.summary import Summary
from initwatch.records import Origin, StepRecord

SKIPS_REPORTED_AT = 30
"""A scaler starts at 2**16 and halves at each skip, so by now no scale can be to blame."""
EMPTY_STEPS_REPORTED_AT = 3


class Client(Protocol):
    def on_record(self, record: StepRecord) -> None: ...
    def on_samples(self, step: int, samples: dict[str, Any]) -> None: ...
    def wants_dataflow(self) -> bool: ...
    def note(self, text: str) -> None: ...
    def fail(self, error: Exception) -> None: ...
    def after_step(self) -> None: ...


def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    """A fault of ours detaches the watcher. It never reaches the training loop."""

    @wraps(method)
    def run(self: Recorder, *args: Any) -> Any:
        try:
            return method(self, *args) if self._attached else None
        except Exception as error:
            self.fail(error)

    return run


class Recorder:
    def __init__(
        self,
        model_index: ModelIndex,
        all_optimizers: Sequence[Optimizer],
        scaler: torch.amp.GradScaler | None,
        schedule: Schedule,
        start_step: int,
        client: Client,
        *,
        histograms: bool,
    ) -> None:
        self.ends_own_steps = True
        """False when a trainer says where steps end, through `end_if_stepped`."""
        self.skipped = 0
        self.fail = client.fail
        self._model_index, self._optimizers = model_index, all_optimizers
        self._schedule, self._client, self._histograms = schedule, client, histograms
        self._reducer = StatReducer()
        self._scaling = Scaling(scaler, model_index, self._reducer, client.note)
        self.passes = Passes(model_index, self._reducer, self)
        self._sentinels = Sentinels(all_optimizers, list(model_index.modules.values()))
        self._turns = Turns(all_optimizers)
        self._last_detailed: int | None = None
        self._empty_steps = self._next_recorded = 0
        self._coast: Coast | None = None
        self._non_finite = self._overflowed = False
        self._attached = True
        self.ranks = distributed.Ranks(list(model_index.modules), client.note) if distributed.is_distributed() else None
        self.placement = Placement(model_index, self.passes, self._rearm)
        self._hooks = StepHooks(all_optimizers, self._gradients_ready, self._stop_listening, self._after_optimizer)
        self.step = Step(start_step, model_index, self._reducer, client.note)

    def detach(self) -> None:
        self._coast = None
        self._attached = self.passes.listening = self.passes.measuring = self.passes.tracing = False
        self.passes.forget()
        self.placement.remove()
        self._begin(self.step.number)
        if self.ranks is not None:
            self.ranks.leave()
        self._hooks.remove()

    @guarded
    def seek(self, number: int) -> None:
        """Number the coming step, unless it is already under way."""
        if number != self.step.number and not self.step.segments:
            self.step.number = number
            self._rearm()

    def end_if_stepped(self, number: int) -> None:
        """`number` can be ahead of ours, as trainers also count the steps that a scaler skipped."""
        if self.step.stepped:
            self.step.number = number
            if self.passes.coast is None:
                self.end_step()
            else:
                self._coast_on(self.passes.coast)

    @guarded
    def end_step(self) -> None:
        step = self.step
        if step.segments:
            # A scaler's skips and rival optimizers' passes can only be told by following each backward pass.
            may_coast = len(self._optimizers) == 1 and not self._scaling.is_possible(step)
            self._coast = step.coast(self.fail) if may_coast else None
        if step.summary is None and step.recorded and step.segments:
            step.summary = step.summarise()
        if step.summary is not None or step.origin is not None:
            self._emit(step.summary or Summary(StepRecord(step.number, detailed=False)))
        release(step.segments)
        self.passes.forget()
        self._begin(step.number + 1)

    @guarded
    def call_starts(self, info: ModuleInfo | None) -> None:
        if info is not None:
            self.placement.entries.add(info)
        step = self.step
        if step.segments:
            self._drop_cleared_passes()
        elif step.detailed and self.passes.latest is None:
            self.placement.notice_compilation()

    @guarded
    def backward_starts(self) -> None:
        step = self.step
        if step.segments:
            self._drop_cleared_passes()
        if step.detailed:
            step.found_clear.update(optimizer for optimizer, s in self._sentinels.of.items() if s.is_clear())

    def backward_ends(self, segment: BackwardPass) -> None:
        self._take_segment(segment)
        if not self._optimizers:
            self._gradients_ready(None)
            self._finish_optimizer(None)

    @guarded
    def _take_segment(self, segment: BackwardPass) -> None:
        step = self.step
        step.add(segment)
        self._sentinels.note_backward_end(is_recorded=step.recorded)
        if step.recorded:
            with compat.unobserved():
                step.latest_squares = weight_gradients(self._reducer, self._model_index.selected)
        if self.passes.tracing:
            step.tracer, self.passes.tracer = self.passes.tracer or step.tracer, None
        if step.traced and not step.replayed:
            # A scaler will throw this pass away, and the next may start before anything shows us that it has.
            self.passes.tracing = self._scaling.is_possible(step) and not self._non_finite and self._has_overflowed()

    def _has_overflowed(self) -> bool:
        return not self._sentinels.were_finite() or not self.step.gradients_are_finite()

    def _drop_cleared_passes(self) -> None:
        if len(self.step.segments) > self.step.claimed and self._sentinels.were_cleared():
            self._skip(overflowed=self._has_overflowed())

    def _skip(self, *, overflowed: bool) -> None:
        """Forget passes that no optimizer used. After an overflow that is a gradient scaler at work."""
        step = self.step
        if overflowed:
            self.skipped += 1
            if not self._non_finite:
                self._report_hopeless_skip()
        step.discard_unclaimed()
        if step.traced and not step.claimed and overflowed:
            self.passes.tracing = not step.replayed and not self._non_finite

    def _report_hopeless_skip(self) -> None:
        """A smaller scale cures an overflow in the backward pass, but nothing else."""
        step, hopeless = self.step, self.skipped == SKIPS_REPORTED_AT
        if hopeless or (self._last_detailed is None and self.skipped == 1):
            found = step.investigate(backward=hopeless)
        else:
            found = origin.origin_without_replay(step.calls())
        must_tell = found is not None
        if self.ranks is not None:  # the cause may lie on one rank, and a record is made by all
            must_tell = self.ranks.any(f"skip/{step.number}/{self.skipped}", must_tell)
        if must_tell:
            step.origin, step.scale_known = found, False
            self._emit(step.summarise() if step.recorded else Summary(StepRecord(step.number, detailed=False)))
            step.origin, step.scale_known = None, True

    def _stop_listening(self) -> None:
        self.passes.listening = False

    def _after_optimizer(self, optimizer: Optimizer) -> None:
        self.passes.listening = self._attached
        if self.passes.coast is None:
            self._finish_optimizer(optimizer)
        elif self.ends_own_steps:
            self._coast_on(self.passes.coast)
        else:
            self.step.stepped.append(optimizer)

    def _coast_on(self, coast: Coast) -> None:
        coast.clear()
        step = self.step
        if step.number + 1 < self._next_recorded:
            step.number += 1
            step.stepped, step.losses, step.batches = [], [], []
        else:
            self.end_step()

    def _stop_coasting(self, coast: Coast) -> None:
        """Take the kept calls for the step's one pass."""
        self.passes.coast = None
        if calls := coast.calls(self._sentinels.last_layer_total()):
            self._take_segment(BackwardPass(calls))
        coast.clear()

    @guarded
    def _gradients_ready(self, optimizer: Optimizer | None) -> None:
        step, coast = self.step, self.passes.coast
        if coast is not None:
            if self._non_finite or self._sentinels.of[optimizer].is_finite():
                return
            self._stop_coasting(coast)
        flag = optimizer and compat.fused_step_overflowed(optimizer)
        if optimizer is None and self._scaling.is_possible(step):
            self._overflowed = self._has_overflowed()
        else:
            self._overflowed = flag is not None and bool(flag)
        if self._overflowed:
            self._skip(overflowed=True)
        elif step.segments:
            self.skipped = self._empty_steps = 0
            self._examine(optimizer)
        elif step.recorded and self._last_detailed is None:
            self._report_empty_step()

    def _examine(self, optimizer: Optimizer | None) -> None:
        """The last look at the step before its weights change."""
        step = self.step
        step.claimed = len(step.segments)
        if step.recorded:
            self._scaling.read_into(step, optimizer)
            step.take_gradients(optimizer)
            step.piled |= step.detailed and optimizer is not None and optimizer not in step.found_clear
            if self._turns.is_last(optimizer, step.stepped) or step.replayed:
                step.summary = step.summarise()
            finite = step.summary.is_finite() if step.summary else step.gradients_are_finite()
            if step.detailed and optimizer is not None:
                with compat.unobserved():
                    step.updates.before(optimizer, self._model_index.selected)
        else:
            finite = self._non_finite or self._sentinels.were_finite(optimizer)
        if not finite and step.origin is None:
            step.origin = Origin("unknown") if self._non_finite else step.investigate()

    def _finish_optimizer(self, optimizer: Optimizer | None) -> None:
        if not self._overflowed:
            self._count(optimizer)
        self._client.after_step()

    @guarded
    def _count(self, optimizer: Optimizer | None) -> None:
        step, is_last = self.step, self._turns.is_last(optimizer, self.step.stepped)
        if step.detailed:
            with compat.unobserved():
                step.updates.after()
        if optimizer is not None:
            self._turns.take(optimizer, step.stepped)
        if is_last and self.ends_own_steps:
            self.end_step()

    def _report_empty_step(self) -> None:
        self._empty_steps += 1
        if self._empty_steps != EMPTY_STEPS_REPORTED_AT:
            return
        step, call = self.step, self.passes.latest
        if call is None:
            self._client.note(
                "The optimizer steps, but no call of the model is seen. If it is called inside a compiled function, "
                "wrap that with watcher.track(function)."
            )
        else:
            step.segments, step.tracer = [BackwardPass([call])], self.passes.tracer
            step.take_gradients(None)
            step.summary = step.summarise()

    def _emit(self, summary: Summary) -> None:
        step = self.step
        step.complete(summary, self.skipped, self._optimizers)
        samples, summary.samples = summary.samples, {}
        if samples:
            self._client.on_samples(step.number, samples)
        record = summary.finish() if self.ranks is None else self.ranks.merge(summary)
        self._non_finite = record.origin is not None
        if record.detailed:
            if self._last_detailed is None and record.layers:
                self._sentinels.learn_order([self._model_index.modules[name] for name in record.layers])
            self._last_detailed = step.number
        self._client.on_record(record)

    def _begin(self, number: int) -> None:
        if self.step.recorded:
            self._reducer.next_step()
        self.step = Step(number, self._model_index, self._reducer, self._client.note)
        self._rearm()

    @guarded
    def _rearm(self) -> None:
        step, passes, last = self.step, self.passes, self._last_detailed
        step.recorded = last is None or self._schedule.records(step.number)
        step.detailed = last is None or (step.recorded and self._schedule.is_detailed(step.number, last))
        step.traced = last is None or (step.detailed and self._client.wants_dataflow())
        self.placement.place(layers=step.recorded, everything=step.traced)
        step.replayed = self.placement.compiled
        passes.measuring = step.recorded and not step.replayed
        passes.tracing = step.traced and not step.replayed
        passes.detailed, passes.keeps_gradients = step.detailed, step.recorded and step.replayed
        passes.sampled = step.sampled = step.recorded and self._histograms
        passes.coast = None if step.recorded else self._coast
        if passes.coast is not None:
            self._next_recorded = self._schedule.next_recorded(step.number)
            step.batches_kept = passes.coast.kept.maxlen or 1
        self._reducer.use_float64 |= step.traced

    start = _rearm
