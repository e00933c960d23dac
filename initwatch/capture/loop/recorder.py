"""The step machine: cuts a training run into steps, and makes records of those that are due or that go wrong."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum
from functools import partial, wraps
from typing import Any

from torch import nn
from torch.optim import Optimizer

from initwatch.capture import compat, process_hooks
from initwatch.capture.guard import Guard
from initwatch.capture.loop.backward_pass import BackwardPass
from initwatch.capture.loop.call_tracker import CallTracker
from initwatch.capture.loop.loop_watch import LoopWatch
from initwatch.capture.loop.loss import Loss
from initwatch.capture.loop.non_finite_watch import NonFiniteWatch
from initwatch.capture.loop.optimizers import OptimizerTurns
from initwatch.capture.loop.planner import StepPlanner
from initwatch.capture.loop.publisher import Client, Publisher
from initwatch.capture.loop.schedule import UNRECORDED
from initwatch.capture.loop.sentinels import Sentinels, are_finite
from initwatch.capture.loop.step import Step
from initwatch.capture.loop.step_measurement import StepMeasurement
from initwatch.capture.loop.stoppage import SKIPS_REPORTED_AT, StoppageWatch
from initwatch.capture.model.index import ModelIndex, ModuleInfo, unwrap
from initwatch.capture.model.placement import Placement
from initwatch.capture.model.taps import Leave, call_between
from initwatch.capture.process_hooks import Backward
from initwatch.capture.replay.calls import Call, differentiable
from initwatch.capture.stats.reducer import StatReducer
from initwatch.capture.stats.summary import Summary
from initwatch.records import StepRecord

EMPTY_STEPS_REPORTED_AT = 3
NO_CALL_SEEN = (
    "The optimizer steps, but no call of the model is seen. If it is called inside a compiled function, wrap that with "
    "watcher.track(function)."
)


class Ending(Enum):
    """What ends a step."""

    BACKWARD = "each backward pass"
    OPTIMIZERS = "the last optimizer's update"
    TRAINER = "a trainer's word, once an optimizer has stepped"


class Phase(Enum):
    """How far the step has come."""

    PLANNED = "nothing has happened in it, so its plan and its number can still change"
    FORWARD = "the model has been called"
    BACKWARD = "it has backward passes that no optimizer has used"
    UPDATED = "an optimizer has had its turn"


class Recorder(process_hooks.Subscriber):
    """Hears of calls, backward passes and optimizer steps. Only the taps on the model keep it alive."""

    def __init__(
        self,
        model_index: ModelIndex,
        optimizers: Sequence[Optimizer],
        planner: StepPlanner,
        ending: Ending,
        client: Client,
        guard: Guard,
    ) -> None:
        self.guard, self.planner = guard, planner
        self.skipped = 0
        """Steps in a row that a gradient scaler has thrown away."""
        self.step, self.phase = Step(0, UNRECORDED), Phase.PLANNED
        self._model_index, self._ending, self._client = model_index, ending, client
        self._reducer, self._sentinels, self._stoppage = StatReducer(), Sentinels(model_index), StoppageWatch()
        self._turns = OptimizerTurns(optimizers, model_index)
        self._non_finite = NonFiniteWatch(model_index, self._sentinels, client.note)
        self._loop = LoopWatch(model_index, self._reducer, guard, is_by_hand=ending is Ending.BACKWARD)
        self._tracker = CallTracker(model_index, self._reducer, guard, self)
        self._placement = Placement(model_index, guard, self._tracker.enter, self._plan)
        self._measurement: StepMeasurement | None = None
        self._last_step: Step | None = None
        self._empty_steps = 0
        self._expects_several_passes = False
        self.publisher = Publisher(model_index, client)

    # For the watcher and for trainers.

    def attach(self, number: int) -> None:
        self.step.number = number
        process_hooks.subscribe(self)
        self._begin(number)

    def detach(self) -> None:
        self._placement.remove()
        process_hooks.unsubscribe(self)
        self._tracker.forget()
        if self.publisher.ranks is not None:
            self.publisher.ranks.leave()

    def finish(self, alarms: Callable[[], int]) -> None:
        """Judge the steps since the last record. If that raises an alarm, the last of them is measured in a replay."""
        last, known = self._last_step, alarms()
        if self._loop.finish() and last is None:
            self._publish(self.step, None, is_last=True)
        if last is not None:
            self._publish(last, None, is_last=True)
            if alarms() > known and last.worst_calls and not last.plan.recorded:
                measurement = StepMeasurement(last, self._model_index, self._reducer)
                measurement.summarise_unrecorded(last.worst_calls)
                self._publish(last, measurement, is_last=True)

    def seek(self, number: int) -> None:
        """Number the coming step, unless it is under way."""
        is_news = number != self.step.number or number == self.planner.final_step
        if is_news and self.phase in (Phase.PLANNED, Phase.FORWARD):
            self.step.number = number
            self._plan()

    def end_if_stepped(self, number: int) -> None:
        """`number` can be ahead of ours, as trainers also count the steps that a scaler skipped."""
        if self.step.stepped:
            self.step.number = number
            self._end_step()

    def covers(self, module: nn.Module) -> bool:
        return id(unwrap(module)) in self._model_index.by_module

    def track(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Treat a compiled function that calls the model as the way into it."""
        self._placement.assume_compiled()
        guard, enter = self.guard, self._placement.enter_compiled

        @wraps(function, updated=())
        def tracked(*args: Any, **kwargs: Any) -> Any:
            return call_between(guard, enter, (None, function), function, args, kwargs)

        return tracked

    # Events, in the order of a step.

    def module_registered(self, parent: nn.Module, child: nn.Module) -> None:
        self._placement.notice_wrapper(parent, child)

    def call_starts(self, info: ModuleInfo | None, args: Any, kwargs: Any) -> None:
        self._client.on_training_call(args, kwargs)
        if info is not None:
            self._placement.entries.add(info)
        if self.phase is Phase.PLANNED and self.guard.is_open:
            self.phase, step = Phase.FORWARD, self.step
            if self._last_step is not None:
                self._last_step.worst_calls = ()
            if step.plan.recorded:
                self._placement.notice_changes()
            rewritten = partial(self.publisher.flight_recorder.rewritten, step.number)
            if step.plan.detailed and self._client.wants_dataflow(step.number, rewritten):
                self._plan(retrace=True)
        self._loop.call_starts(self.step, info, args, kwargs)

    def prediction_starts(self, info: ModuleInfo, args: Any, kwargs: Any) -> Leave | None:
        if self.phase is Phase.FORWARD and self.step.plan.traced:  # the loss is being followed
            return None
        return self._loop.prediction_starts(self.step, info, (args, kwargs), is_compiled=self._placement.is_compiled)

    def call_ends(self, call: Call, output: Any, *, in_training_mode: bool) -> None:
        if call.tracer is not None and isinstance(call.function, nn.Module) and any(call.function.children()):
            self._placement.notice_compiled_function(differentiable(output), {r.layer for r in call.readings})
        if in_training_mode and self._stoppage.after_call(call, output):
            self._report_stoppage([call])

    def backward_starts(self, backward: Backward) -> None:
        made, plan = None, self.step.plan
        self._loop.backward_starts(trains=backward.trains)
        if backward.trains:
            self._tracker.loss_ends(backward.roots)
            self._review_gradients(backward)
            scale, is_suspect = backward.scale(), plan.recorded or self._non_finite.origin is not None
            loss = Loss.of(backward.roots, scale, detailed=plan.detailed, is_suspect=is_suspect)
            made = BackwardPass(float(scale) if scale is not None and plan.recorded else 1.0)
            made.loss, made.is_scaled = loss, scale is not None
            made.accumulates, made.keeps_graph = backward.accumulates, backward.keeps_graph
        self._tracker.backward_starts(made)

    def backward_ends(self, backward: Backward) -> None:
        made, step = self._tracker.backward_ends(), self.step
        if made is None:
            return
        self.phase = Phase.BACKWARD
        if step.plan.recorded:
            self._measuring().after_backward(made)
        is_finite = self._read_sentinels(made)
        step.add(made, is_finite=is_finite)
        if self._loop.backward_ends(step, made):
            self._publish(step, None, detailed=False)
            self._client.after_step()
        if self._ending is Ending.BACKWARD or (step.updates_in_backward and self._ending is Ending.OPTIMIZERS):
            if made.is_scaled and not (is_finite and step.gradients_are_finite()):
                return self._skip()
            self._before_update(None, is_last=True)
            self._end_step()
        elif not made.is_scaled:
            is_finite = is_finite and step.loss_is_finite()
            if self._stoppage.after_backward(is_finite=is_finite, was_dropped=step.has_dropped):
                self._report_stoppage(step.worst_calls)

    def optimizer_starts(self, optimizer: Optimizer) -> None:
        is_own = self._turns.admit(optimizer)
        if self._loop.optimizer_starts(self.step, optimizer, is_own=is_own):
            self._publish(self.step, None, detailed=False)
        if not is_own:
            self.step.has_strangers = True
        elif compat.backward_id() != -1:
            self.step.updates_in_backward = True
            if self.step.plan.recorded:
                self._measuring().before_update(optimizer)
        elif self._ending is not Ending.BACKWARD:
            self._before_update(optimizer, is_last=self._turns.is_last(optimizer, self.step.stepped))

    def optimizer_ends(self, optimizer: Optimizer) -> None:
        if self._turns.admit(optimizer):
            if self._measurement is not None:
                self._measurement.after_update()
            if self._ending is not Ending.BACKWARD and compat.backward_id() == -1:
                self.phase = Phase.UPDATED
                if self._turns.take(optimizer, self.step.stepped) and self._ending is Ending.OPTIMIZERS:
                    self._end_step()

    def optimizer_skipped(self, optimizer: Optimizer) -> None:
        step = self.step
        if self._ending is Ending.BACKWARD or not self._turns.admit(optimizer):
            return
        if not self._turns.take(optimizer, step.stepped):
            step.set_pending_aside()
        elif not step.used:
            self._skip()
        elif self._ending is Ending.OPTIMIZERS:
            self._end_step()

    # What the events lead to.

    def _review_gradients(self, backward: Backward) -> None:
        """Before a pass adds to them: whether the loop has cleared what earlier passes left."""
        step, owners = self.step, self._turns.own
        if step.pending:
            last = step.pending[-1]
            is_cleared = last.left_gradients and self._sentinels.are_clear(self._owners(), may_wait=step.plan.recorded)
            if is_cleared or (backward.accumulates and not last.accumulates):
                step.drop_pending()
        if step.plan.detailed and self._ending is not Ending.BACKWARD:
            was_clear = self._measuring().was_clear
            was_clear |= {o: was_clear.get(o) or self._sentinels.are_clear([o], may_wait=True) for o in owners}

    def _owners(self) -> Sequence[Optimizer | None]:
        return self._turns.own if self._turns.own and self._ending is not Ending.BACKWARD else [None]

    def _read_sentinels(self, made: BackwardPass) -> bool:
        """Whether the gradients are finite so far. A step of one pass is tested before its update, and not here."""
        step = self.step
        must_wait = step.plan.recorded or (made.is_scaled and self._ending is Ending.BACKWARD)
        if step.updates_in_backward or not (must_wait or step.pending or self._expects_several_passes):
            return True
        readings = [sizes for owner in self._owners() if (sizes := self._sentinels.sizes(owner, may_choose=must_wait))]
        made.left_gradients = bool(readings)
        return all(are_finite(sizes) for sizes in readings if must_wait or not sizes.is_deferred)

    def _before_update(self, optimizer: Optimizer | None, *, is_last: bool) -> None:
        """The last look at the step before its weights change."""
        step, is_first = self.step, not self.step.used
        if not step.use_pending():
            return self._note_empty_step()
        self.skipped = self._empty_steps = 0
        step.learning_rates = self._turns.learning_rates()
        if step.plan.recorded:
            self._measuring().before_update(optimizer)
            if is_last and (dataflow := self._measuring().summarise(step.used).record.dataflow):
                self._sentinels.learn(dataflow)
            if step.plan.detailed:
                self._sentinels.choose_again()
        self._non_finite.examine(step, optimizer)
        if self._non_finite.must_record and self._measurement is None:
            self._measuring().read_gradients()
            self._measuring().summarise_unrecorded(step.worst_calls)
        if is_first:
            self.publisher.see(step)

    def _note_empty_step(self) -> None:
        """The optimizer steps, though no gradient has reached the model."""
        self._empty_steps += 1
        is_start = self.planner.last_detailed is None
        if self._empty_steps != (EMPTY_STEPS_REPORTED_AT if is_start else SKIPS_REPORTED_AT):
            return
        if self.phase is Phase.PLANNED:
            self._client.note(NO_CALL_SEEN, is_blind=True)
        elif is_start:
            self._tracker.backward_starts(BackwardPass())
            if made := self._tracker.backward_ends(insist=True):
                self._measuring().after_backward(made)
                self._measuring().summarise([made])

    def _skip(self) -> None:
        """A gradient scaler has thrown the step away. A smaller scale cures an overflow of gradients, nothing else."""
        step, self.skipped = self.step, self.skipped + 1
        if not self._non_finite.is_told:
            is_start = self.skipped == 1 and self.planner.last_detailed is None
            must_tell = self._non_finite.examine_skip(
                step, hopeless=self.skipped == SKIPS_REPORTED_AT, is_start=is_start
            )
            if (ranks := self.publisher.ranks) is not None:  # the cause may lie on one rank, and all make a record
                must_tell = ranks.any(f"skip/{step.number}/{self.skipped}", must_tell)
            if must_tell and step.plan.recorded:
                self._measuring().summarise(list(step.pending))
            if must_tell:
                self._publish(step, self._measurement)
        self._stoppage.step_ends()
        self._begin(step.number)
        self._client.after_step()

    def _report_stoppage(self, calls: Sequence[Call]) -> None:
        if self._stoppage.is_non_finite:
            is_finite = bool(self.step.pending) and self.step.loss_is_finite()
            self._non_finite.strike(
                self._non_finite.trace(self.step, backward=is_finite, is_from_loss=True, calls=calls)
            )
        self._publish(self.step, None, detailed=False)
        self._client.after_step()

    def _end_step(self) -> None:
        step, measurement = self.step, self._measurement
        is_due = bool(step.used) and self.publisher.add(step, has_predicted=self._tracker.has_predicted)
        if step.used:
            self._stoppage.step_ends(step.worst_calls[-1] if step.plan.detailed and step.worst_calls else None)
            self._expects_several_passes, self._last_step = step.passes_made > 1, step
            if measurement is not None and measurement.summary is None:
                measurement.summarise(step.used)
        if is_due or (measurement is not None and measurement.summary is not None):
            self._publish(step, measurement)
        self._begin(step.number + 1)
        self._client.after_step()

    def _publish(self, step: Step, measurement: StepMeasurement | None, **local: Any) -> None:
        """`local` are fields of a record that this rank makes by itself."""
        summary = (measurement and measurement.summary) or Summary(StepRecord(step.number, detailed=False))
        jumps, optimizers = self.publisher.flight_recorder.take_jumps(), [o for o in self._owners() if o is not None]
        origin = self._non_finite.for_record(summary.record.detailed, optimizers, self._reducer, has_jumped=bool(jumps))
        summary.record = replace(
            summary.record,
            step=step.number,
            loss=step.loss,
            skipped_steps=self.skipped,
            loop=self._loop.facts(step, self._turns.own),
            origin=origin,
            jumps=jumps,
            stoppage=self._stoppage.current,
            **local,
        )
        if measurement is not None:
            measurement.complete(summary, optimizers)
        record = self.publisher.publish(summary, step, is_shared=not local)
        self._non_finite.told(record, is_shared=not local or self.publisher.ranks is None)
        if step.plan.recorded and measurement is not None and not local:
            self.planner.recorded(record, step.plan)

    def _measuring(self) -> StepMeasurement:
        self._measurement = self._measurement or StepMeasurement(self.step, self._model_index, self._reducer)
        return self._measurement

    def _begin(self, number: int) -> None:
        if self._measurement is not None:
            self._reducer.next_step()
        self.step.release()
        self._tracker.forget()
        self.step, self.phase, self._measurement = Step(number, UNRECORDED), Phase.PLANNED, None
        if self.guard.is_open:
            self._plan()

    def _plan(self, retrace: bool = False) -> None:
        step, placement = self.step, self._placement
        plan = self.planner.plan(step.number, self.publisher.flight_recorder.follow_ups, retrace or step.plan.traced)
        placement.place(layers=plan.recorded, everything=plan.follows_operations)
        step.plan = replace(plan, replayed=True) if plan.recorded and placement.is_compiled else plan
        self._tracker.follow(step.plan)
        self._reducer.rescales |= plan.traced
