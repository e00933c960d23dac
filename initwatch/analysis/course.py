"""The course of a run: its loss and learning rate at every step, and the events that set it back."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import median
from typing import Literal

from initwatch.analysis.schedule import RateSchedule
from initwatch.records import Jump, LossFacts, StepPoint, StepRecord

WINDOW, WINDOWS_KEPT = 25, 4
"""Steps whose losses are averaged, and how many such stretches are remembered."""
OPENING_STEPS, HEALING_STEPS, RATE_HEALING_STEPS = 10, 5, 25
"""A new rate may take a while to do its harm."""
HEALED = 0.1
"""Of the progress that had been made: a loss that is back within this has healed."""
RATE_JUMP = 3.0
"""Over any earlier rate. Warm-ups rise by less from their tenth step on, and restarts only go back to their peak."""
OFF_SCALE = 5.0
"""A batch's inputs or targets, over the largest that were seen, or under the smallest."""
OUTLIER = 1e4
"""Only a corrupt target raises the loss this far above its start in one step."""
SUDDEN = 10.0
"""Updates that grow take several steps to raise the loss this many times, and above an untrained model's."""
RATE_GROWTH = 1.2
MEDIAN_DEVIATION = 0.6745
"""Of a standard normal distribution."""
EVENTS_KEPT = 64

Culprit = Literal["inputs", "targets", "rate", "weights"]


@dataclass
class Event:
    """A jump of the loss or of the learning rate."""

    step: int
    before: float
    """The loss until then."""
    spread: float
    """Its standard deviation."""
    peak: float
    culprit: Culprit | None
    jump: Jump | None = None
    rates: tuple[float, float] | None = None
    is_aftermath: bool = False
    """It came in the wake of an earlier one."""
    is_sudden: bool = False
    healed_at: int | None = None


class Course:
    """Fed with every record. It keeps a fixed amount, however long the run."""

    def __init__(self) -> None:
        self.step = 0
        self.count = 0
        """Of the steps with a finite loss."""
        self.latest = math.nan
        """The last step's loss, finite or not."""
        self.facts: LossFacts | None = None
        self.best: float | None = None
        """The lowest `level` so far."""
        self.best_over_constant: float | None = None
        """The lowest ratio of `level` to `constant`. Both are of the same batches, so their luck cancels."""
        self.rates: deque[float] = deque(maxlen=WINDOW * WINDOWS_KEPT)
        """The largest learning rate of each recent step."""
        self.peak_rate = 0.0
        self.schedule = RateSchedule()
        self.events: deque[Event] = deque(maxlen=EVENTS_KEPT)
        self._rate_at_best = 0.0
        self._votes_for_error = 0
        self._opening: list[float] = []
        self._losses: deque[float] = deque(maxlen=WINDOW * WINDOWS_KEPT)
        self._open: list[Event] = []

    def add(self, record: StepRecord) -> None:
        if record.loss_facts is not None:
            # One batch can mislead: its rewards may all be equal, or its few labels.
            self.facts = record.loss_facts
            self._votes_for_error += 1 if self.facts.is_error else -2
        jumps = {jump.step: jump for jump in sorted(record.jumps, key=lambda jump: jump.loss)}
        for point in record.points:
            self.step = point.step
            self._add_rate(point)
            if point.step in jumps and self.count:
                self._add_jump(jumps[point.step])
            self.latest = self.latest if point.loss is None else point.loss
            if point.loss is not None and math.isfinite(point.loss):
                self._add_loss(point.loss)
        if record.loss_facts is not None and record.loss_facts.constant and self.count >= WINDOW:
            ratio, best = self.level / record.loss_facts.constant, self.best_over_constant
            self.best_over_constant = ratio if best is None else min(ratio, best)
        update, schedule = record.loop.hand_update, self.schedule
        if update is not None and not self.rates and (schedule.steps or update.rate) and self.count > schedule.steps:
            schedule.add(update.size, self.count - schedule.steps)

    @property
    def is_steady(self) -> bool:
        return self.facts is None or self.facts.is_steady

    @property
    def is_measure(self) -> bool:
        """Whether the loss says how well the model is doing. A GAN's and a policy's do not."""
        return self.count > 0 and self._votes_for_error > 0 and self.is_steady

    @property
    def constant(self) -> float | None:
        """What the best constant prediction gets, where that is known."""
        return self.facts.constant if self.facts else None

    @property
    def first(self) -> float:
        return self._opening[0]

    @property
    def start(self) -> float:
        """The loss of the first steps. A quick learner has left it by the tenth, and a small batch needs as many."""
        return max(_mean(self._opening[:3]), _mean(self._opening))

    @property
    def untrained(self) -> float:
        """The loss of a model that has learnt nothing from its inputs."""
        return self.constant or self.start

    @property
    def level(self) -> float:
        return _mean(self.last(WINDOW))

    @property
    def typical(self) -> float:
        """The median of the last few steps."""
        return median(self.last(HEALING_STEPS) or [0.0])

    @property
    def spread(self) -> float:
        """The standard deviation of a step's loss, from the median deviation, which no spike moves."""
        losses = self.last(WINDOW) or [0.0]
        middle = median(losses)
        return median(abs(loss - middle) for loss in losses) / MEDIAN_DEVIATION

    @property
    def has_outgrown_its_rate(self) -> bool:
        """The learning rate is at its highest, and has risen since the loss was at its lowest."""
        return bool(self.rates) and self.peak_rate == self.rates[-1] > RATE_GROWTH * self._rate_at_best > 0

    def last(self, count: int) -> list[float]:
        """Finite losses, the latest first."""
        return list(islice(reversed(self._losses), count))

    def levels(self) -> list[float]:
        """Of the last few windows, the earliest first."""
        losses = self.last(WINDOW * WINDOWS_KEPT)
        return [_mean(losses[end - WINDOW : end]) for end in range(WINDOW, len(losses) + 1, WINDOW)][::-1]

    def fall(self) -> float:
        """How far the loss has come down, from the earlier half of the remembered steps to the later."""
        losses = self.last(WINDOW * WINDOWS_KEPT)
        return _mean(losses[len(losses) // 2 :]) - _mean(losses[: len(losses) // 2])

    @property
    def setback(self) -> Event | None:
        """The earliest event from which the loss has not come back; one with a culprit, if there is any."""
        harmful = [event for event in self._open if self._is_above(event, event.peak)]
        return min(harmful, key=lambda event: event.culprit is None, default=None)

    def _add_rate(self, point: StepPoint) -> None:
        if (rate := point.learning_rate) is None:
            return
        if self.count >= OPENING_STEPS and rate > RATE_JUMP * self.peak_rate > 0:
            self._begin(Event(point.step, self.level, self.spread, self.level, "rate", rates=(self.rates[-1], rate)))
        self.rates.append(rate)
        self.schedule.add(rate)
        self.peak_rate = max(self.peak_rate, rate)

    def _add_jump(self, jump: Jump) -> None:
        event = Event(jump.step, jump.usual_loss, self.spread, jump.loss, None, jump)
        event.is_aftermath = any(jump.step - earlier.step <= OPENING_STEPS for earlier in self._open)
        if jump.input_growth is not None and not 1 / OFF_SCALE < jump.input_growth < OFF_SCALE:
            event.culprit = "inputs"
        elif (jump.target_growth or 0.0) > OFF_SCALE:
            event.culprit = "targets"
        elif not self._open and jump.rewritten and self._is_near_best(jump.usual_loss):  # or updates may have grown
            event.culprit = "weights"
        elif not event.is_aftermath and jump.loss > OUTLIER * max(abs(self.start), abs(jump.usual_loss)):
            event.culprit = "targets"
        event.is_sudden = not event.is_aftermath and jump.loss > max(self.untrained, SUDDEN * abs(self._losses[-1]))
        self._begin(event)

    def _begin(self, event: Event) -> None:
        self.events.append(event)
        self._open = [*self._open[: EVENTS_KEPT - 1], event]

    def _add_loss(self, loss: float) -> None:
        self.count += 1
        self._losses.append(loss)
        if self.count <= OPENING_STEPS:
            self._opening.append(loss)
        if self.count % HEALING_STEPS == 0 and (self.best is None or self.level < self.best):
            self.best, self._rate_at_best = self.level, self.rates[-1] if self.rates else 0.0
        if self._open:
            typical = self.typical
            for event in self._open:
                event.peak = max(event.peak, typical, loss if self.step - event.step < HEALING_STEPS else typical)
                wait = RATE_HEALING_STEPS if event.jump is None else HEALING_STEPS
                if self.step - event.step >= wait and not self._is_above(event, typical):
                    event.healed_at = self.step
            self._open = [event for event in self._open if event.healed_at is None]

    def _is_near_best(self, loss: float) -> bool:
        best = loss if self.best is None else self.best
        return loss - best <= max(HEALED * (self.untrained - best), self.spread)

    def _is_above(self, event: Event, loss: float) -> bool:
        return loss - event.before > max(HEALED * (self.untrained - event.before), 2 * event.spread)


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values) if values else 0.0
