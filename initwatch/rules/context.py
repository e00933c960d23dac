"""What a rule looks at: the latest record, the first one, and a short history."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median

from initwatch.analysis.course import Course
from initwatch.analysis.graph import Graph, Stage, ratio
from initwatch.analysis.loss import LossGraph
from initwatch.analysis.training import mostly_trained
from initwatch.dataflow import Dataflow
from initwatch.findings import Cause
from initwatch.loop_facts import LoopFacts
from initwatch.records import LayerStats, OptimizerFacts, StepRecord
from initwatch.rules.thresholds import PASSED_ON, SETTLING_RECORDS, SOUND_SCALE, Thresholds

OPENING_DIGESTS, RECENT_DIGESTS = 8, 6
SURE_FALL = 3.0
"""Standard deviations of a step's loss."""


@dataclass(frozen=True)
class StepDigest:
    """A detailed step in a few numbers."""

    step: int
    learning_rate: float | None
    loss: float | None
    """A classifier's cross-entropy, which can be set against chance; or else the loss, if it is an error."""
    chance: float | None
    """The loss of a uniform guess, for a classifier."""
    largest_std: float | None
    output_gradient: float | None
    update: float | None
    """The median layer's change, over the size of a sound weight."""
    largest_update_ratio: float | None
    first_ratio: float | None
    rounded_away: float | None
    grad_norm: float | None
    signal: float | None
    """The last layer's spread across samples."""
    signal_share: float | None
    """That over the size of its output."""
    attention: float | None
    has_idle_optimizer: bool
    optimizer: OptimizerFacts | None
    loop: LoopFacts


@dataclass
class RuleContext:
    record: StepRecord
    first: StepRecord
    first_graph: Graph | None
    limits: Thresholds
    is_fresh: bool
    """The first record saw the weights before any training in this run."""
    opening: list[StepDigest] = field(default_factory=list)
    """The first few digests."""
    recent: Sequence[StepDigest] = ()
    """The last few, this record's included."""
    peak_update: float = 0.0
    peak_update_ratio: float = 0.0
    lowest_loss: float | None = None
    """Since the first few steps."""
    course: Course = field(default_factory=Course)
    """The loss and the learning rate of every step."""

    @property
    def age(self) -> int:
        """Steps since the first record."""
        return self.record.step - self.first.step

    @cached_property
    def graph(self) -> Graph:
        """The latest dataflow, which only the rules for the start may ask for."""
        assert self.record.dataflow is not None
        return self.first_graph if self.first_graph and self.record is self.first else Graph(self.record.dataflow)

    @cached_property
    def loss_graph(self) -> LossGraph:
        """Of this record's dataflow, or else of the first one's. It is empty if neither has one."""
        if self.record.dataflow is not None:
            return LossGraph(self.graph, self.record.dataflow)
        return LossGraph(self.first_graph or Graph(Dataflow()), self.first.dataflow or Dataflow())

    @property
    def optimizer(self) -> OptimizerFacts | None:
        """The latest that is known of them."""
        return self.record.optimizer or (self.recent[-1].optimizer if self.recent else None)

    @property
    def peak_rate(self) -> float:
        """The highest learning rate so far, or the first that updates by hand showed. 0 if none is known."""
        rates = (digest.learning_rate for digest in self.opening if digest.learning_rate)
        return self.course.peak_rate or abs(next(rates, 0.0))

    @property
    def is_adaptive(self) -> bool:
        """Also when the optimizer is not known, as the limits for adaptive ones are the lenient ones."""
        return self.first.optimizer is None or self.first.optimizer.adaptive

    @property
    def vanishing_limit(self) -> float:
        return self.limits.vanishing_adaptive if self.is_adaptive else self.limits.vanishing

    @cached_property
    def large_input(self) -> Stage | None:
        """A first stage that hands on, or is saturated by, inputs far larger than 1."""
        graph = self.first_graph
        for first, *_ in graph.trunks if graph else ():
            size, entry = first.start.rms or 0.0, first.weighted[0]
            # A recurrent layer's output is bounded, so what its gates receive has to be worked out.
            passed = size * graph.weights_of(entry)[0].gain if graph and entry.kind == "recurrent" else entry.rms or 0.0
            is_brought_back = first.is_normalised and (first.end.rms or 0) < SOUND_SCALE
            if min(size, passed / PASSED_ON) > self.limits.suspect_inputs and not is_brought_back:
                return first
        return None

    @cached_property
    def is_pretrained(self) -> bool:
        weights = self.first_graph.weights.values() if self.first_graph else ()
        return not self.is_fresh or mostly_trained(weights)

    @property
    def is_solved(self) -> bool:
        course, first, now = self.course, self.opening[0], self.recent[-1]
        if course.is_measure and min(course.untrained, course.typical) >= 0:
            return course.typical < self.limits.solved * course.untrained
        return (now.output_gradient or 0.0) < self.limits.solved * (first.output_gradient or 0.0)

    @property
    def is_stalled(self) -> bool:
        """The loss has had time, and has never been clearly below that of a model that ignores its input."""
        course, limits = self.course, self.limits
        if self.age < limits.plateau_steps or not (course.is_measure and self.is_fresh) or self.is_warming_up:
            return False
        if course.best_over_constant is not None:
            return course.best_over_constant > limits.plateau
        if course.best is None or course.best < limits.plateau * course.start or course.start <= 0:
            return self._stays_at_chance()
        # The floor is not known and may be high, so a small fall that is sure is progress.
        return course.start - course.best < SURE_FALL * course.spread

    @property
    def has_learnt_little(self) -> bool:
        """The loss of a model that starts afresh has had time, and has not got far."""
        course = self.course
        is_judged = course.is_measure and self.age >= self.limits.plateau_steps and not self.is_pretrained
        return is_judged and (course.best or 0.0) > self.limits.little_learnt * course.untrained > 0

    @property
    def is_failing(self) -> bool:
        """Whether the run is known to be going badly, so that no alarm may clear."""
        setback = self.course.setback
        is_set_back = setback is not None and (self.course.is_measure or setback.culprit is not None)
        return self.record.origin is not None or self.is_stalled or is_set_back

    def _stays_at_chance(self) -> bool:
        """For a classifier whose loss has other terms, so that only its logits can be set against chance."""
        chance = self.recent[-1].chance if self.recent and self.course.constant is None else None
        early = finite(digest.loss for digest in self.opening[:SETTLING_RECORDS])
        if chance is None or self.lowest_loss is None or not early:
            return False
        return self.lowest_loss > self.limits.plateau * min(chance, sum(early) / len(early))

    @property
    def is_warming_up(self) -> bool:
        rates = [digest.learning_rate or 0.0 for digest in self.recent[-2:]]
        is_early = self.age < self.limits.plateau_steps
        # A schedule that is stepped once an epoch stays at its first rate for a while.
        planned = (self.optimizer and self.optimizer.planned_rate) or 0.0
        return (bool(rates) and rates[-1] > rates[0]) or (is_early and self.peak_rate <= self.limits.unbegun * planned)

    def blame_for_damage(self, *, has_blown_up: bool = True) -> Cause:
        """For a run that started soundly and has come to harm. Less than a blow-up takes larger updates to explain."""
        if self.large_input is not None:
            return "data"
        # The step that did the harm may not have been recorded, but a rate that has jumped since tells its size.
        facts, last = self.record.optimizer, self.recent[-1] if self.recent else None
        jump = ratio(facts.learning_rate, last.learning_rate) if facts and last else None
        update = max(self.peak_update, (last.update or 0.0) * jump if last and jump else 0.0)
        limit = self.limits.large_update if has_blown_up else self.limits.harsh_update
        return "learning-rate" if update > limit or self.course.has_outgrown_its_rate else "unknown"


class History:
    """What is kept of a run's earlier records."""

    def __init__(self, limits: Thresholds, is_fresh: bool) -> None:
        self.is_fresh = is_fresh
        self.course = Course()
        self._limits = limits
        self._first: StepRecord | None = None
        self._first_graph: Graph | None = None
        self._opening: list[StepDigest] = []
        self._recent: deque[StepDigest] = deque(maxlen=RECENT_DIGESTS)
        self._peak_update = self._peak_ratio = 0.0
        self._lowest_loss: float | None = None

    def add(self, record: StepRecord) -> RuleContext:
        self.course.add(record)
        if self._first is None or not (self._first.layers or self._first.dataflow):
            self._first, self._first_graph = record, Graph(record.dataflow) if record.dataflow else None
        elif record.dataflow is not None and self._first.dataflow is not None:
            # What has been trained since the start is still the start's responsibility.
            then = self._first.dataflow.weights
            weights = {
                n: replace(w, row_correlation=then.get(n, w).row_correlation)
                for n, w in record.dataflow.weights.items()
            }
            record = replace(record, dataflow=replace(record.dataflow, weights=weights))
        if record.detailed:
            digest = digest_of(record, self._first_graph)
            self._recent.append(digest)
            self._opening += [digest][: OPENING_DIGESTS - len(self._opening)]
            self._peak_update = max(self._peak_update, digest.update or 0.0)
            self._peak_ratio = max(self._peak_ratio, digest.largest_update_ratio or 0.0)
            if digest.loss is not None and len(self._recent) > SETTLING_RECORDS:
                self._lowest_loss = min(digest.loss, digest.loss if self._lowest_loss is None else self._lowest_loss)
        history = self._opening, list(self._recent), self._peak_update, self._peak_ratio, self._lowest_loss
        return RuleContext(record, self._first, self._first_graph, self._limits, self.is_fresh, *history, self.course)


def digest_of(record: StepRecord, graph: Graph | None) -> StepDigest:
    layers = record.layers
    last = next((stats for stats in reversed(list(layers.values())) if stats.grad_norm is not None), LayerStats())
    hand = record.loop.hand_update
    changes = hand.ratios if hand else {name: stats.update_ratio for name, stats in layers.items()}
    rate = record.points[-1].learning_rate if record.points else None
    updates = []
    for weight in graph.weights.values() if graph else ():
        if weight.role in ("matrix", "recurrent") and (change := changes.get(weight.layer)):
            # A tiny weight is replaced by any step at all, and comes to no harm.
            updates.append(change * min(weight.gain, 1.0))
    first_layer = first_trunk_layer(graph, layers)
    logits, optimizer = record.logits, record.optimizer
    signal, size = last.signal_std, math.hypot(last.activation_mean or 0.0, last.activation_std or 0.0)
    if record.direction_spread is not None:
        signal, size = record.direction_spread, 1.0
    is_error = record.loss_facts is None or record.loss_facts.is_error
    return StepDigest(
        record.step,
        optimizer.learning_rate if optimizer else hand.rate if hand and rate is None else rate,
        (logits.loss if logits else record.loss) if is_error else None,
        math.log(logits.classes) if logits and is_error else None,
        max(finite(stats.activation_std for stats in layers.values()), default=None),
        last.grad_norm,
        median(sizes) if (sizes := finite(updates)) else None,
        max(finite(changes.values()), default=None),
        None if first_layer is None else layers[first_layer].grad_norm_ratio,
        optimizer.rounded_away if optimizer else None,
        record.grad_norm,
        signal,
        ratio(signal, size),
        max(record.attention.values(), default=None),
        bool(optimizer and optimizer.without_gradients),
        optimizer,
        record.loop,
    )


def first_trunk_layer(graph: Graph | None, layers: Mapping[str, LayerStats]) -> str | None:
    """The earliest layer on the trunk that a gradient is computed for."""
    stages = graph.trunks[0] if graph and graph.trunks else []
    names = (stage.weighted[0].layer or "" for stage in stages if stage.is_plain or stage is stages[0])
    return next((name for name in names if name in layers and layers[name].grad_norm_ratio is not None), None)


def finite(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None and math.isfinite(value)]
