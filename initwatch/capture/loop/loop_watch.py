"""Watches the order and count of the loop's calls, and gathers the facts about the loop for each record."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from initwatch.capture import call_sites, compat
from initwatch.capture.guard import Guard
from initwatch.capture.loop.backward_pass import BackwardPass
from initwatch.capture.loop.evaluation import EvaluationWatch, InputSummary
from initwatch.capture.loop.modes import modes
from initwatch.capture.loop.optimizers import held
from initwatch.capture.loop.step import Step
from initwatch.capture.loop.weight_motion import WeightMotion, evenly
from initwatch.capture.model.index import ModelIndex, ModuleInfo
from initwatch.capture.model.taps import Leave
from initwatch.capture.source import user_line
from initwatch.capture.stats.readings import weight_gradients
from initwatch.capture.stats.reducer import StatReducer, read
from initwatch.capture.tensors import local_values
from initwatch.loop_facts import Handover, Idling, LoopFacts, Spread

IDLE_BATCHES = 30
"""That are thrown away, or that a whole run consists of, before the lack of any update counts."""
LONGEST_ACCUMULATION, EMPTY_STEPS = 2048, 3
SAMPLED_GRADIENTS = 4
ALIKE = 1.02
"""Gradients that were all multiplied by one number agree on it this closely, even in 16 bits."""


class LoopWatch:
    """All but a few comparisons are left to the detailed steps. `is_by_hand`: no optimizer was given."""

    def __init__(self, model_index: ModelIndex, reducer: StatReducer, guard: Guard, *, is_by_hand: bool) -> None:
        self._model_index, self._reducer, self._is_by_hand = model_index, reducer, is_by_hand
        self._motion, self._evaluations = WeightMotion(model_index), EvaluationWatch(model_index, guard)
        self._facts = LoopFacts()
        self._lines: dict[str, str | None] = {}
        self._may_idle = True
        """No weight has changed yet, and nothing shows that the loop has another purpose."""
        self._calls = self._passes = self._cleared = self._empty_steps = self._predictions = 0
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._is_in_training_mode = False
        self._evaluated_at: int | None = None
        self._step: Step | None = None
        """The detailed step that the following are of."""
        self._in_training_mode: dict[ModuleInfo, bool] = {}
        self._inputs: InputSummary | None = None
        self._batches: set[Spread | None] = set()
        self._kept_batches: set[Spread | None] = set()
        self._follows_forward = False
        self._handovers: list[Handover] = []

    def call_starts(self, step: Step, info: ModuleInfo | None, args: Any, kwargs: Any) -> None:
        is_training = info is None or info.module.training
        if is_training:
            self._is_in_training_mode, self._evaluated_at = True, None
            self._calls += 1
        if not step.plan.detailed:
            return
        self._turn_to(step)
        if self._calls == 2 and not self._passes:  # the weights may be trained without gradients
            self._motion.look()
        self._follows_forward = True
        if self._inputs is None:
            self._inputs, self._lines["forward"] = InputSummary((args, kwargs)), user_line()
        if info is not None:
            if info not in self._in_training_mode:
                is_first = not self._in_training_mode
                self._evaluations.see_training(info, self._inputs if is_first else InputSummary((args, kwargs)))
            self._in_training_mode[info] = is_training or self._in_training_mode.get(info, False)

    def prediction_starts(self, step: Step, info: ModuleInfo, inputs: Any, *, is_compiled: bool) -> Leave | None:
        """A call without gradients."""
        if self._may_idle and not self._calls and info is self._model_index.root:
            self._predictions, self._lines["prediction"] = self._predictions + 1, user_line()
        if self._is_in_training_mode and not info.module.training and info in self._in_training_mode:
            self._is_in_training_mode, self._evaluated_at = False, step.number
        return self._evaluations.call_starts(step.number, info, inputs, is_compiled=is_compiled)

    def backward_starts(self, *, trains: bool) -> None:
        self._passes += 1
        if trains and self._motion.awaits_update:
            self._motion.before_next_backward()

    def backward_ends(self, step: Step, made: BackwardPass) -> bool:
        """Says whether the loop has just been found to idle, and no step will make a record of that."""
        if not step.plan.detailed:
            return False
        self._turn_to(step)
        inputs, self._inputs, self._follows_forward = self._inputs, None, False
        # An attack, a saliency map or another network's training takes gradients through the model, and drops them.
        first = made.calls_in_order()[:1]
        is_for_weights = made.accumulates and all(self._in_training_mode.values()) and not step.has_strangers
        is_for_weights = is_for_weights and not any(t.requires_grad for call in first for t in call.inputs())
        is_afresh = len(step.pending) == 1
        if is_afresh:
            self._kept_batches = set()
        if is_for_weights and inputs is not None:
            self._batches.add(inputs.spread)
            self._kept_batches.add(inputs.spread)
        self._may_idle &= is_for_weights and step.loss_is_finite()
        self._cleared += is_afresh and step.has_dropped
        is_due = self._may_idle and self._facts.idling is None and not self._is_by_hand
        is_due = is_due and (self._cleared >= IDLE_BATCHES or step.passes_made >= LONGEST_ACCUMULATION)
        if step.passes_made == 1 or is_due:
            self._lines["backward"] = user_line()
            self._motion.look(awaits_update=self._is_by_hand and made.accumulates)
        return is_due and self._notice_idling()

    def optimizer_starts(self, step: Step, optimizer: Optimizer, *, is_own: bool) -> bool:
        """Says whether the loop has just been found to idle, and no step will make a record of that."""
        if not step.plan.detailed and not self._may_idle:
            return False
        self._lines["step"] = user_line() if is_own else self._lines.get("step")
        is_empty = self._may_idle and is_own and not (self._passes and self._step is not None)
        is_empty = is_empty and all(parameter.grad is None for parameter in held([optimizer]))
        self._empty_steps += is_empty and self._calls + self._predictions > 0
        self._may_idle &= is_empty
        is_new = is_own and optimizer not in self._optimizers
        self._optimizers.add(optimizer)
        if is_new or self._facts.idling is not None:
            self._facts = replace(self._facts, idling=None, optimizers=self._facts.optimizers + is_new)
        if is_own and self._step is step and step.pending and not self._is_by_hand and compat.backward_id() == -1:
            self._handovers.append(self._handover(step, optimizer))
        return is_empty and self._step is None and self._empty_steps == EMPTY_STEPS and self._passes >= EMPTY_STEPS

    def finish(self) -> bool:
        """Says whether the loop has idled to its end."""
        has_raised = sys.exc_info()[0] is not None or hasattr(sys, "last_value")  # the second, when Python exits
        self._facts = replace(self._facts, has_finished=not has_raised)
        if not (self._may_idle and self._facts.has_finished and self._calls >= IDLE_BATCHES):
            return False
        self._motion.look()
        return not 0 < self._passes < IDLE_BATCHES and self._notice_idling()

    def facts(self, step: Step, optimizers: Sequence[Optimizer]) -> LoopFacts:
        """For a record of `step`. What only a detailed step shows stands until the next."""
        evaluation = self._evaluations.facts(math.inf if self._facts.has_finished else step.number)
        facts = replace(self._facts, hand_update=None, evaluation=evaluation or self._facts.evaluation)
        if self._step is step and step.used:
            (unmoved, growth, has_moved), root = self._motion.since_start(), self._model_index.root
            update, self._may_idle = self._motion.take_update(), self._may_idle and not has_moved
            in_eval_mode = [info for info, is_training in self._in_training_mode.items() if not is_training]
            in_eval_mode += [root] * (len(in_eval_mode) == len(self._in_training_mode) and not root.module.training)
            # With no optimizer, a backward pass in eval mode may only be an analysis of the trained model.
            is_trained = not self._is_by_hand or bool(update and update.size and facts.modes.switched_off)
            facts = replace(
                facts,
                idling=None,
                handover=min(self._handovers, key=lambda own: own.factor != 0, default=Handover()),
                hand_update=update,
                unmoved=unmoved,
                weight_growth=growth,
                modes=modes(
                    self._model_index.modules.values(), in_eval_mode, self._evaluated_at if is_trained else None
                ),
            )
            self._cleared += self._is_by_hand and self._motion.were_cleared
            is_long = self._passes >= (IDLE_BATCHES if self._cleared > 2 else LONGEST_ACCUMULATION)
            if self._may_idle and is_long and unmoved:
                facts = replace(facts, idling=Idling(self._calls, self._passes))
        elif self._empty_steps and self._may_idle:
            facts = replace(facts, idling=Idling(self._calls, self._passes, self._empty_steps, self._predictions))
        scheduler = next(filter(None, map(call_sites.scheduler_lines.get, optimizers)), None)
        self._facts = replace(facts, lines=self._lines | {"scheduler": scheduler})
        return self._facts

    def _turn_to(self, step: Step) -> None:
        if step is not self._step:
            self._step, self._inputs, self._in_training_mode = step, None, {}
            self._batches, self._kept_batches, self._handovers = set(), set(), []
            self._cleared *= self._is_by_hand  # a gradient scaler may have skipped the last

    def _notice_idling(self) -> bool:
        unmoved, _, has_moved = self._motion.since_start()
        self._may_idle = not has_moved and (bool(unmoved) or not self._passes)
        if self._may_idle:
            self._facts = replace(self._facts, idling=Idling(self._calls, self._passes, self._empty_steps))
        return self._may_idle

    def _handover(self, step: Step, optimizer: Optimizer) -> Handover:
        """Compares a few gradients with what the last backward pass left in them."""
        made, holding = step.pending[-1], set(map(id, held([optimizer])))
        if not made.accumulates or step.updates_in_backward or getattr(optimizer, "grad_scale", None) is not None:
            return Handover()  # a fused optimizer is handed the scale, and divides by it itself
        left = {key: squares for key, own in step.latest_squares.items() if key in holding and (squares := read(own))}
        layers = [info for info in self._model_index.weighted if any(id(w) in left for w in info.weights())]
        layers = evenly(layers, SAMPLED_GRADIENTS)
        with compat.unobserved():
            now = weight_gradients(self._reducer, layers)
        keys = [id(weight) for info in layers for weight in info.weights() if id(weight) in left]
        pairs = [(squares, left[key]) for key in keys if (squares := read(now.get(key, 0.0))) is not None]
        if not pairs or not math.isfinite(sum(then for _, then in pairs)):
            has_overflowed = not math.isfinite(sum(squares for squares, _ in pairs))
            return Handover(loss_scale=made.scale, bypasses_scaler=made.is_scaled and has_overflowed)
        factors = [math.sqrt(squares / then) for squares, then in pairs]
        factor = max(factors)
        if factor == 0 and any(p.grad is not None and local_values(p.grad).any() for p in held([optimizer])):
            return Handover()  # some were masked
        is_untouched = len(factors) > 1 and 0 < factor <= ALIKE * min(factors) and not step.has_strangers
        self._lines["clipping"] = call_sites.clipping_line
        return Handover(
            factor,
            made.scale,
            bypasses_scaler=made.scale > ALIKE**2 and 1 / ALIKE < factor / made.scale < ALIKE,
            follows_forward=self._follows_forward,
            discarded_batches=len(self._batches - self._kept_batches) if is_untouched else 0,
        )
