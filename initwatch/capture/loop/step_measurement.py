"""What is measured in a recorded step besides the layers' own readings, and the summary of it all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import isfinite

from torch.optim import Optimizer

from initwatch.capture.compat import unobserved
from initwatch.capture.loop.backward_pass import BackwardPass
from initwatch.capture.loop.optimizers import facts, held
from initwatch.capture.loop.schedule import Plan
from initwatch.capture.loop.step import Step
from initwatch.capture.model.index import ModelIndex, ModuleInfo
from initwatch.capture.replay.calls import Call
from initwatch.capture.replay.measure import measure_again
from initwatch.capture.stats.readings import weight_gradients
from initwatch.capture.stats.reducer import StatReducer
from initwatch.capture.stats.summary import Summary, add_dataflow, summarise
from initwatch.capture.stats.updates import Updates
from initwatch.records import Origin, StepRecord


class StepMeasurement:
    """Made for a step that is recorded, or that turns out to need a record."""

    def __init__(self, step: Step, model_index: ModelIndex, reducer: StatReducer) -> None:
        self.summary: Summary | None = None
        self.was_clear: dict[Optimizer, bool] = {}
        """Whether its gradients were clear when one of the step's passes began. A new one is not known by then."""
        self._step, self._model_index, self._reducer = step, model_index, reducer
        self._updates = Updates(reducer)
        self._traced: BackwardPass | None = None
        self._is_piled = False
        self._without_gradients: list[str] = []

    @cached_property
    def _layers_of(self) -> dict[int, list[ModuleInfo]]:
        """By a weight's id."""
        layers: dict[int, list[ModuleInfo]] = {}
        for info in self._model_index.weighted:
            for weight in info.weights():
                layers.setdefault(id(weight), []).append(info)
        return layers

    def after_backward(self, backward: BackwardPass) -> None:
        """The weights' gradients are read now, before any clipping."""
        if backward.accumulates:
            self.read_gradients(backward.scale)
        if self._step.plan.replayed and backward.calls:
            plan = replace(self._step.plan, traced=self._step.plan.traced and self._traced is None)
            backward.replayed = self._measure_again(backward.calls_in_order(), plan, backward.scale)
            for call in backward.calls:
                call.output_gradients, call.snapshot = ({}, call.snapshot) if backward.keeps_graph else (None, None)
        if self._traced is None and (backward.tracer or backward.replayed):
            self._traced = backward

    def read_gradients(self, scale: float = 1.0) -> None:
        with unobserved():
            self._step.latest_squares = weight_gradients(self._reducer, self._model_index.weighted, scale)

    def before_update(self, optimizer: Optimizer | None) -> None:
        step = self._step
        if optimizer is None:
            return None if step.used[-1].accumulates else self.read_gradients()
        own = [(info, weight) for weight in held([optimizer]) for info in self._layers_of.get(id(weight), ())]
        with unobserved():
            if step.updates_in_backward or not step.used[-1].accumulates:  # then `.grad` is only filled now
                step.latest_squares |= weight_gradients(self._reducer, [info for info, _ in own])
            elif step.plan.detailed and not self.was_clear.get(optimizer, True):
                self._is_piled = True
            step.keep_gradients_of(weight for _, weight in own)
            if step.plan.detailed:
                self._updates.before((info.name, weight) for info, weight in own)
        if all(parameter.grad is None for parameter in held([optimizer])):
            self._without_gradients += (info.name for info, weight in own if weight.requires_grad)

    def after_update(self) -> None:
        if self._step.plan.detailed:
            with unobserved():
                self._updates.after()

    def summarise(self, passes: Sequence[BackwardPass]) -> Summary:
        """Call before the last optimizer's update, if there is the chance."""
        step, traced = self._step, self._traced
        record = StepRecord(step.number, detailed=step.plan.detailed)
        with unobserved():
            if step.plan.replayed:
                summary = _merged([backward.replayed for backward in passes if backward.replayed], record)
                dataflow = traced.replayed.record.dataflow if traced and traced.replayed else None
                summary.record = replace(summary.record, dataflow=dataflow)
            else:
                summary = summarise(record, self._model_index, self._reducer, passes)
                if traced is not None:
                    add_dataflow(summary, self._model_index, traced)
            squares, are_stored = step.latest_squares | step.stepped_squares, all(p.accumulates for p in passes)
            summary.take_weight_gradients(self._model_index, squares, are_stored=are_stored)
        self.summary = summary
        return summary

    def summarise_unrecorded(self, calls: Sequence[Call]) -> None:
        """For a step that went wrong: its activations from a replay, and the gradients that the weights have now."""
        kept = [call for call in calls if call.function is not None]
        summary = self._measure_again(kept, Plan(), 1.0) if kept else Summary(StepRecord(0, detailed=False))
        for sums in summary.layer_sums.values():
            sums.gradient_squares = None  # the replay's are not those of the real loss
        summary.record = replace(summary.record, unseen=())
        summary.take_weight_gradients(self._model_index, self._step.latest_squares)
        self.summary = summary

    def complete(self, summary: Summary, optimizers: Sequence[Optimizer]) -> None:
        """Add what is only known once the weights have changed."""
        self._updates.fill(summary.layer_sums)
        record = summary.record
        spoilt = next((name for name, s in summary.layer_sums.items() if not isfinite(s.update_squares or 0.0)), None)
        if spoilt is not None and (record.origin is None or record.origin.place == "state"):
            record = replace(record, origin=Origin("update", spoilt))
        if optimizers and (record.detailed or record.origin):
            known = facts(optimizers, self._model_index.modules.values())
            known = replace(
                known,
                learning_rate=max(self._step.learning_rates, default=known.learning_rate),
                gradients_piled=self._is_piled,
                rounded_away=self._updates.rounded_away(),
                without_gradients=tuple(dict.fromkeys(self._without_gradients)),
            )
            record = replace(record, optimizer=known)
        summary.record = record

    def _measure_again(self, calls: Sequence[Call], plan: Plan, scale: float) -> Summary:
        try:
            return measure_again(self._model_index, calls, plan, in_training=True, scale=scale)
        except Exception as error:
            reason = f"The layers' outputs are not measured, as this compiled model cannot be run again: {error}."
            return Summary(StepRecord(0, detailed=plan.detailed, unseen=(reason,)))


def _merged(replays: Sequence[Summary], record: StepRecord) -> Summary:
    total = replays[0] if replays else Summary(record)
    for later in replays[1:]:
        total.add_layers(later)
        total.last = later.last or total.last
        total.record = replace(total.record, unseen=total.record.unseen or later.record.unseen)
    return total
