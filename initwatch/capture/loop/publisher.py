"""Turns a step's summary into a record, with all that the steps since the last record showed, and hands it on."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from initwatch.capture import distributed
from initwatch.capture.loop.flight_recorder import FlightRecorder
from initwatch.capture.loop.loss import RecentTargets
from initwatch.capture.loop.step import Step
from initwatch.capture.model.index import ModelIndex
from initwatch.capture.stats.batches import BatchSampler
from initwatch.capture.stats.summary import Summary
from initwatch.records import StepPoint, StepRecord

JUDGED_EVERY = 100
"""Steps. The course of the loss is judged at least this often, however rare the recorded steps are."""


class Client(Protocol):
    """Where the capture's results go."""

    def on_point(self, point: StepPoint) -> None: ...
    def on_record(self, record: StepRecord) -> None: ...
    def on_samples(self, step: int, samples: dict[str, Any]) -> None: ...
    def on_training_call(self, args: Any, kwargs: Any) -> None: ...
    def wants_dataflow(self, step: int, were_rewritten: Callable[[], object]) -> bool: ...
    def note(self, text: str, *, is_blind: bool = False) -> None: ...
    def after_step(self) -> None: ...


class Publisher:
    """Collects what every step gives: its loss, its rates, its targets and any jump."""

    def __init__(self, model_index: ModelIndex, client: Client) -> None:
        self.targets = RecentTargets()
        self.flight_recorder = FlightRecorder(model_index, self.targets)
        self.ranks = distributed.Ranks(list(model_index.modules), client.note) if distributed.is_distributed() else None
        self._has_rivals = False
        self._predicting_steps = 0
        """Since the last record. A model that predicts in most steps, without learning from it, makes its own data."""
        self._client, self._batches = client, BatchSampler()
        self._points: list[StepPoint] = []

    def see(self, step: Step) -> None:
        """Call once a step, before its weights change."""
        if step.loss is not None and math.isfinite(step.loss):
            has_jumped = self.flight_recorder.see(step.number, step.loss, step.worst_loss, step.worst_calls)
            if step.plan.detailed:
                self.flight_recorder.note_inputs(step.worst_calls)
            if step.worst_calls and step.worst_loss:
                self._batches.see(step.worst_calls[0].inputs, step.worst_loss.targets, may_wait=step.plan.detailed)
            if step.losses and not has_jumped:  # an outlier would spoil what is usual
                self.targets.add(step.losses[-1])

    def add(self, step: Step, *, has_predicted: bool) -> bool:
        """Take a step that has ended. Says whether the points are due to be judged."""
        has_own_targets = bool(step.losses) and step.losses[-1].targets is not None and not step.has_dropped
        self._has_rivals |= step.has_rivals or (step.has_strangers and not has_own_targets)
        self._predicting_steps += has_predicted
        if step.plan.detailed:
            self.flight_recorder.note_weights(step.number)
        point = StepPoint(step.number, step.loss, step.learning_rates)
        self._points.append(point)
        if self.ranks is None:  # or else it is only known once the ranks' losses are averaged
            self._client.on_point(point)
        return len(self._points) >= JUDGED_EVERY

    def publish(self, summary: Summary, step: Step, *, is_shared: bool = True) -> StepRecord:
        """With `is_shared`, every rank is doing the same."""
        points, self._points = tuple(self._points), []
        is_steady = not self._has_rivals and 2 * self._predicting_steps < max(len(points), 1)
        facts = self.targets.facts(step.losses, is_steady=is_steady) if step.plan.detailed and step.losses else None
        summary.record, self._predicting_steps = replace(summary.record, points=points, loss_facts=facts), 0
        samples, summary.samples = summary.samples, {}
        if samples:
            self._client.on_samples(summary.record.step, samples)
        record = self.ranks.merge(summary) if self.ranks is not None and is_shared else summary.finish()
        for point in record.points if self.ranks is not None else ():
            self._client.on_point(point)
        self._client.on_record(replace(record, batches=self._batches.samples))
        return record
