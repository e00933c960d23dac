"""Decide by training whether a candidate does better than the untouched model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

from initwatch.analysis.graph import Graph
from initwatch.dataflow import WEIGHTED_KINDS
from initwatch.planning.plans import Plan
from initwatch.preflight import Preflight
from initwatch.repair import curves, trial
from initwatch.repair.curves import Losses
from initwatch.repair.trial import Curve, Setting
from initwatch.rules.context import RuleContext

LENGTHS = (16, 80, 320)
"""Of a trial, in steps. A longer one is run only where a shorter one does not decide."""
FEWEST_STEPS, MOST_SECONDS = 64, 20.0
"""All trials together get the larger of these. The seconds are estimated, so that the outcome is repeatable."""
SECONDS_PER_PRODUCT, SECONDS_PER_VALUE, SECONDS_PER_OPERATION = 1e-10, 1e-8, 5e-5
"""Roughly, for a training step on one CPU core."""
OVERCONFIDENT = 10.0
"""A model whose first loss is this many times a candidate's loses to any candidate that learns.

Huge logits take the loss of one batch to exactly 0 as soon as their signs are right, so its last losses say nothing.
"""

Verdict = Literal["better", "no-worse", "no-better", "neither-learns", "out-of-time", "untested"]


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    untouched: tuple[float, ...] = ()
    repaired: tuple[float, ...] = ()
    reason: str = ""
    """Why it is untested."""
    is_held_out: bool = False


class Proof:
    """Trials of one model's candidates, within one budget. `holding` puts a plan into the model for a while."""

    def __init__(
        self,
        preflight: Preflight,
        context: RuleContext,
        holding: Callable[[Plan], AbstractContextManager[None]],
        on_step: Callable[[], object],
    ) -> None:
        self._preflight, self._holding, self._on_step = preflight, holding, on_step
        self._loss, graph = context.record.loss or 0.0, context.graph
        users = trial.like_the_users(preflight.model_index.model, preflight.optimizers)
        self._optimizers = [*filter(None, [users]), trial.plain_adam(graph)]
        self._steps_left = max(FEWEST_STEPS, MOST_SECONDS / _seconds_per_step(graph))
        self._lengths = [steps for steps in LENGTHS if steps == LENGTHS[0] or 3 * steps <= self._steps_left]
        self._untouched: dict[Setting, Curve] = {}
        weighted = [node for node in graph.nodes if node.kind in WEIGHTED_KINDS and node.index in graph.above_end]
        self._last_layer = weighted[-1].layer if weighted else None
        # Only then does handing a sample's output to another show whether the model uses its input.
        self._has_targets = bool(self._last_layer) and any(
            c.highest > c.lowest for _, c in context.loss_graph.comparisons
        )

    @property
    def is_spent(self) -> bool:
        return self._steps_left < LENGTHS[0]

    def test(self, plan: Plan, first_loss: float) -> Outcome:
        """For a model that has an alarm."""
        if self._forgets(first_loss):
            return Outcome("no-better")
        outcome = Outcome("out-of-time")
        # The user's rate may be too low, or too high, for anything to learn in so few steps.
        for make_optimizers in self._optimizers:
            for untouched, repaired in self._trials(plan, [Setting(make_optimizers, n) for n in self._lengths]):
                if repaired.error:
                    return Outcome("untested", reason=f"training it raised {repaired.error}")
                verdict, is_final = self._judge(plan, untouched, repaired)
                outcome = Outcome(verdict, untouched.losses, repaired.losses)
                if is_final:
                    break
            if outcome.verdict != "neither-learns":
                break
        if outcome.verdict == "no-better":  # large weights memorise a batch quickly, and generalise badly
            return self._first_win(plan, self._lengths[1:], curves.generalises_worse, holds_out=True) or outcome
        return outcome

    def convict(self, plan: Plan, first_loss: float) -> Outcome | None:
        """For a mere suspect: a trial in which the untouched model stalls, or only memorises, and the other learns."""
        if self._forgets(first_loss):
            return None
        lengths = self._lengths[1:] or self._lengths
        stalled = self._first_win(plan, lengths, curves.stalls, holds_out=False)
        return stalled or self._first_win(plan, lengths, curves.only_memorises, holds_out=True)

    def _judge(self, plan: Plan, untouched: Curve, repaired: Curve) -> tuple[Verdict, bool]:
        """The verdict of one trial, and whether it needs no longer one."""
        theirs, ours = untouched.losses, repaired.losses
        is_ahead, is_short = curves.beats(ours, theirs), len(ours) == LENGTHS[0]
        is_overconfident = self._loss > OVERCONFIDENT * ours[0] > 0 and not self._has_learnt
        if self._learns(repaired, untouched) and (is_ahead or is_overconfident):
            return "better", True
        if plan.is_lossless and curves.keeps_up(ours, theirs):
            return "better" if is_ahead else "no-worse", True
        # To be ahead of a broken model is not enough, for one that has had time to learn and has not.
        if is_ahead and (is_short or not self._ignores_input(repaired)):
            return "better", False
        if not (self._learns(repaired, untouched) or self._learns(untouched, repaired)):
            return "neither-learns", not is_short and curves.beats(theirs, ours)
        return "no-better", not is_short and curves.beats(theirs, ours)  # to catch up later is only to memorise

    def _learns(self, curve: Curve, other: Curve) -> bool:
        return curves.falls(curve.losses, other.losses) and not self._ignores_input(curve)

    def _ignores_input(self, curve: Curve) -> bool:
        return self._has_targets and curve.ignores_input

    def _first_win(
        self, plan: Plan, lengths: list[int], is_clear: Callable[[Losses, Losses], bool], *, holds_out: bool
    ) -> Outcome | None:
        settings = [Setting(self._optimizers[0], steps, holds_out) for steps in lengths]
        for untouched, repaired in () if holds_out and self._last_layer is None else self._trials(plan, settings):
            if curves.beats(repaired.losses, untouched.losses) and is_clear(untouched.losses, repaired.losses):
                return Outcome("better", untouched.losses, repaired.losses, is_held_out=holds_out)
        return None

    def _forgets(self, first_loss: float) -> bool:
        """A fresh draw may memorise one batch sooner than a trained model does, and has still lost what that knew."""
        return not first_loss <= self._loss and self._has_learnt

    @cached_property
    def _has_learnt(self) -> bool:
        if self._last_layer is None or not math.isfinite(self._loss):
            return False
        return self._preflight.agree(partial(trial.has_learnt, self._preflight, self._last_layer, self._loss))

    def _trials(self, plan: Plan, settings: list[Setting]) -> Iterator[tuple[Curve, Curve]]:
        for setting in settings:
            if setting.steps * (1 if setting in self._untouched else 2) > self._steps_left:
                return
            if setting not in self._untouched:
                self._untouched[setting] = self._train(setting)
            with self._holding(plan):
                repaired = self._train(setting)
            yield self._untouched[setting], repaired

    def _train(self, setting: Setting) -> Curve:
        self._steps_left -= setting.steps
        return self._preflight.agree(partial(trial.train, self._preflight, setting, self._last_layer, self._on_step))


def _seconds_per_step(graph: Graph) -> float:
    products = sum(node.size * w.fan_in * w.blocks for node in graph.nodes for w in graph.weights_of(node))
    values = sum(node.size for node in graph.nodes) + sum(math.prod(w.shape) for w in graph.weights.values())
    operations = sum(max(node.time_steps, 1) for node in graph.nodes)
    return products * SECONDS_PER_PRODUCT + values * SECONDS_PER_VALUE + operations * SECONDS_PER_OPERATION
