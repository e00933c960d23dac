"""Updates that are huge, or negligible, beside the weights."""

from __future__ import annotations

from initwatch.findings import Advice, Finding
from initwatch.rules.phrases import LOWER_RATE, number
from initwatch.rules.plateau import is_stuck
from initwatch.rules.situation import Situation
from initwatch.rules.thresholds import LEARNT_GRADIENT


def too_high(situation: Situation) -> Finding | None:
    limits, peak = situation.limits, situation.peak_update
    has_waited = situation.record.step - situation.first.step >= limits.patience
    is_harsh = peak > (limits.harsh_update if has_waited else limits.ruinous_update) and not _has_learnt(situation)
    if situation.large_input or not (is_harsh or (peak > limits.bold_update and is_stuck(situation))):
        return None
    message = (
        f"Learning rate too high: one step changed the median layer by {number(peak)} times the size of a sound "
        "weight, and the model has not learnt since. A sound step changes it by a hundredth or less."
    )
    evidence = {"largest_update": peak, "learning_rate": situation.recent[-1].learning_rate or 0.0}
    return Finding("learning-rate-high", "warning", "learning-rate", message, evidence=evidence, advice=(LOWER_RATE,))


def too_low(situation: Situation) -> Finding | None:
    """Only if it has always been so: a schedule that has decayed has done its work."""
    limits, now = situation.limits, situation.recent[-1]
    largest = situation.peak_update_ratio
    limit = limits.small_update_trained if situation.is_pretrained else limits.small_update
    if not situation.is_pretrained and is_stuck(situation):
        limit *= limits.hindsight
    if now.step - situation.first.step < limits.patience or now.largest_update_ratio is None or largest >= limit:
        return None
    if situation.is_warming_up or situation.is_solved or not situation.is_fresh:
        return None
    message = (
        f"Learning rate too low: no step has changed any layer by more than {number(largest)} of its size, at a "
        f"rate of {number(now.learning_rate or 0)}. A sound step changes one by about a thousandth."
    )
    advice = Advice("raise-learning-rate", "Raise the learning rate tenfold at a time until the loss moves.")
    evidence = {"largest_update_ratio": largest, "learning_rate": now.learning_rate or 0.0}
    return Finding("learning-rate-low", "warning", "learning-rate", message, evidence=evidence, advice=(advice,))


def _has_learnt(situation: Situation) -> bool:
    first, now = situation.opening[0], situation.recent[-1]
    if now.loss is not None and first.loss is not None:
        lowest = min(now.loss, situation.lowest_loss or now.loss)
        return lowest < situation.limits.plateau * min(first.loss, now.chance or first.loss)
    return (now.output_gradient or 0.0) < LEARNT_GRADIENT * (first.output_gradient or 0.0)
