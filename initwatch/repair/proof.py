"""Decide by training whether a candidate does better than the untouched model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import fmean
from typing import Literal, NamedTuple

from initwatch.analysis.graph import Graph
from initwatch.dataflow import WEIGHTED_KINDS
from initwatch.planning.plans import Plan
from initwatch.preflight import Preflight
from initwatch.repair import trial
from initwatch.repair.trial import Curve

LENGTHS = (16, 80, 320)
"""Of a trial, in steps. A longer one is run only where a shorter one does not decide."""
FEWEST_STEPS, MOST_SECONDS = 64, 20.0
"""All trials together get the larger of these. The seconds are estimated, so that the outcome is repeatable."""
SECONDS_PER_PRODUCT, SECONDS_PER_VALUE, SECONDS_PER_OPERATION = 1e-10, 1e-8, 5e-5
"""Roughly, for a training step on one CPU core."""
CLEAR_GAP = 0.05
"""Of the untouched model's loss."""
SMALLEST_GAP = 0.005
"""Of the first loss. Two models that have both memorised the batch differ by less."""
LEARNING = 0.15
"""How far below the better of the two first losses a model must get, to be learning and not just settling."""
STALLED = 0.3
"""The share of a candidate's progress under which the untouched model has borne a suspicion out."""
OVERCONFIDENT = 10.0
"""A model whose first loss is this many times a candidate's loses to any candidate that learns.

Huge logits take the loss of one batch to exactly 0 as soon as their signs are right, so its last losses say nothing.
"""
HELD_OUT_GAP = 0.3
"""Larger than `CLEAR_GAP`, as a few held-out samples are a noisy measure."""
GENERALISED = 0.4
"""For a suspect, the share of the untouched model's lowest held-out loss that the candidate must get below."""

Criterion = Callable[[Sequence[float], Sequence[float]], bool]
Verdict = Literal["better", "no-worse", "no-better", "neither-learns", "out-of-time", "untested"]


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    untouched: tuple[float, ...] = ()
    repaired: tuple[float, ...] = ()
    reason: str = ""
    """Why it is untested."""
    is_held_out: bool = False


class _Setting(NamedTuple):
    optimizers: trial.MakeOptimizers
    steps: int
    hold_out_at: str | None = None


class Proof:
    """Trials of one model's candidates, within one budget. `holding` puts a plan into the model."""

    def __init__(
        self,
        preflight: Preflight,
        graph: Graph,
        loss: float,
        holding: Callable[[Plan], AbstractContextManager[None]],
        on_step: Callable[[], object],
    ) -> None:
        self._preflight, self._loss = preflight, loss
        self._holding, self._on_step = holding, on_step
        users = trial.like_the_users(preflight.model_index.model, preflight.optimizers)
        self._optimizers = [*filter(None, [users]), trial.plain_adam(graph)]
        self._steps_left = max(FEWEST_STEPS, MOST_SECONDS / _seconds_per_step(graph))
        self._lengths = [n for n in LENGTHS if n == LENGTHS[0] or 3 * n <= self._steps_left]
        self._untouched: dict[_Setting, Curve] = {}
        weighted = [node for node in graph.nodes if node.kind in WEIGHTED_KINDS and node.index in graph.above_end]
        self._last_layer = weighted[-1].layer if weighted else None

    @cached_property
    def _has_learnt(self) -> bool:
        if self._last_layer is None or not math.isfinite(self._loss):
            return False
        return self._preflight.agree(partial(trial.has_learnt, self._preflight, self._last_layer, self._loss))

    @property
    def is_spent(self) -> bool:
        return self._steps_left < LENGTHS[0]

    def test(self, plan: Plan, first_loss: float) -> Outcome:
        """For a model that has an alarm."""
        if self._forgets(first_loss):
            return Outcome("no-better")
        is_overconfident = self._loss > OVERCONFIDENT * first_loss > 0 and not self._has_learnt
        outcome = Outcome("out-of-time")
        # The user's rate may be too low, or too high, for anything to learn in so few steps.
        for optimizer in self._optimizers:
            for untouched, repaired in self._trials(plan, [_Setting(optimizer, steps) for steps in self._lengths]):
                if repaired.error:
                    return Outcome("untested", reason=f"training it raised {repaired.error}")
                outcome = Outcome(compare(untouched, repaired.losses), untouched, repaired.losses)
                if (outcome.verdict == "better" or is_overconfident) and _learns(repaired.losses, untouched):
                    return replace(outcome, verdict="better")
                if outcome.verdict != "better" and plan.is_lossless and _keeps_up(repaired.losses, untouched):
                    return replace(outcome, verdict="no-worse")
            if outcome.verdict != "neither-learns":
                break
        if outcome.verdict == "no-better":  # large weights memorise a batch quickly, and generalise badly
            return self._held_out(plan, self._lengths[1:], generalises_better) or outcome
        return outcome

    def convict(self, plan: Plan, first_loss: float) -> Outcome | None:
        """For a mere suspect: a trial in which the untouched model stalls, or only memorises, and the other learns."""
        if self._forgets(first_loss):
            return None
        lengths = self._lengths[1:] or self._lengths
        settings = [_Setting(self._optimizers[0], steps) for steps in lengths]
        return self._first_win(plan, settings, stalls) or self._held_out(plan, lengths, only_memorises)

    def _held_out(self, plan: Plan, lengths: list[int], is_clear: Criterion) -> Outcome | None:
        settings = [_Setting(self._optimizers[0], steps, self._last_layer) for steps in lengths]
        return self._first_win(plan, settings, is_clear) if self._last_layer is not None else None

    def _first_win(self, plan: Plan, settings: list[_Setting], is_clear: Criterion) -> Outcome | None:
        for untouched, repaired in self._trials(plan, settings):
            if compare(untouched, repaired.losses) == "better" and is_clear(untouched, repaired.losses):
                return Outcome("better", untouched, repaired.losses, is_held_out=settings[0].hold_out_at is not None)
        return None

    def _forgets(self, first_loss: float) -> bool:
        """A fresh draw may memorise one batch sooner than a trained model does, and has still lost what that knew."""
        return not first_loss <= self._loss and self._has_learnt

    def _trials(self, plan: Plan, settings: list[_Setting]) -> Iterator[tuple[tuple[float, ...], Curve]]:
        for setting in settings:
            if setting.steps * (1 if setting in self._untouched else 2) > self._steps_left:
                return
            if setting not in self._untouched:
                self._untouched[setting] = self._train(setting)
            with self._holding(plan):
                repaired = self._train(setting)
            yield self._untouched[setting].losses, repaired

    def _train(self, setting: _Setting) -> Curve:
        self._steps_left -= setting.steps
        return self._preflight.agree(partial(trial.train, self._preflight, *setting, on_step=self._on_step))


def compare(untouched: Sequence[float], repaired: Sequence[float]) -> Verdict:
    """Judge two loss curves of one length."""
    if _is_below(_level(repaired), _level(untouched), _start(untouched, repaired)) and _keeps_up(repaired, untouched):
        return "better"
    return "no-better" if _learns(untouched, repaired) or _learns(repaired, untouched) else "neither-learns"


def stalls(untouched: Sequence[float], repaired: Sequence[float]) -> bool:
    """Given time any model memorises a batch, so the two are compared when the candidate is half of the way there."""
    start = _start(untouched, repaired)
    halfway = (start + _level(repaired)) / 2
    step = next((step for step, loss in enumerate(repaired) if loss <= halfway), -1)
    return _learns(repaired, untouched) and not start - untouched[step] > STALLED * (start - repaired[step])


def generalises_better(untouched: Sequence[float], repaired: Sequence[float]) -> bool:
    """For curves with samples held out. Their lowest points are compared, as both models go on to overfit."""
    return min(untouched) - min(repaired) > HELD_OUT_GAP * abs(min(untouched))


def only_memorises(untouched: Sequence[float], repaired: Sequence[float]) -> bool:
    """For curves with samples held out: on those the untouched model never gains, and the candidate does well."""
    at_chance = _start(untouched, repaired) / trial.HOLD_OUT_EVERY
    return min(untouched) > at_chance > 0 and min(repaired) < GENERALISED * min(untouched)


def _level(losses: Sequence[float], share: float = 0.5) -> float:
    """The mean of the last part of a curve; infinite if it broke down."""
    tail = losses[-math.ceil(share * len(losses)) :]
    return fmean(tail) if all(map(math.isfinite, tail)) else math.inf


def _start(*curves: Sequence[float]) -> float:
    return min((curve[0] for curve in curves if math.isfinite(curve[0])), default=math.inf)


def _is_below(loss: float, other: float, start: float) -> bool:
    return (
        loss < math.inf if other == math.inf else other - loss > max(CLEAR_GAP * abs(other), SMALLEST_GAP * abs(start))
    )


def _keeps_up(losses: Sequence[float], other: Sequence[float]) -> bool:
    """Whether it ends with a finite loss that is not clearly above the other's."""
    end = _level(losses, 0.1)
    return end < math.inf and not _is_below(_level(other, 0.1), end, _start(losses, other))


def _learns(losses: Sequence[float], other: Sequence[float]) -> bool:
    start = _start(losses, other)
    return start - _level(losses) > LEARNING * abs(start)


def _seconds_per_step(graph: Graph) -> float:
    products = sum(node.size * w.fan_in * w.blocks for node in graph.nodes for w in graph.weights_of(node))
    values = sum(node.size for node in graph.nodes) + sum(math.prod(w.shape) for w in graph.weights.values())
    operations = sum(max(node.time_steps, 1) for node in graph.nodes)
    return products * SECONDS_PER_PRODUCT + values * SECONDS_PER_VALUE + operations * SECONDS_PER_OPERATION
