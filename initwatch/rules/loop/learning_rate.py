"""Updates that are huge, or negligible, beside the weights."""

from __future__ import annotations

from initwatch.findings import Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import LOWER_RATE, RAISE_RATE, number
from initwatch.rules.rate_advice import usual_rate
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import LEARNT_GRADIENT


def too_high(context: RuleContext) -> Finding | None:
    limits, peak = context.limits, context.peak_update
    has_waited = context.record.step - context.first.step >= limits.patience
    is_harsh = peak > (limits.harsh_update if has_waited else limits.ruinous_update) and not _has_learnt(context)
    if context.large_input or not (is_harsh or (peak > limits.bold_update and context.is_stalled)):
        return None
    message = (
        f"Learning rate too high: one step changed the median layer by {number(peak)} times the size of a sound "
        "weight, and the model has not learnt since. A sound step changes it by a hundredth or less."
    )
    evidence = {"largest_update": peak, "learning_rate": context.recent[-1].learning_rate or 0.0}
    return Finding("learning-rate-high", "warning", "learning-rate", message, evidence=evidence, advice=(LOWER_RATE,))


def too_low(context: RuleContext) -> Finding | None:
    """Only if it has always been so: a schedule that has decayed has done its work."""
    limits, now = context.limits, context.recent[-1]
    largest = context.peak_update_ratio
    limit = limits.small_update_trained if context.is_pretrained else limits.small_update
    if not context.is_pretrained and context.is_stalled:
        limit *= limits.hindsight
    if now.step - context.first.step < limits.patience or now.largest_update_ratio is None or largest >= limit:
        return None
    if context.record.loop.idling or context.is_warming_up or context.is_solved or not context.is_fresh:
        return None
    message = (
        f"Learning rate too low: no step has changed any layer by more than {number(largest)} of its size, at a "
        f"rate of {number(now.learning_rate or 0)}. A sound step changes one by about a thousandth."
    )
    evidence = {"largest_update_ratio": largest, "learning_rate": now.learning_rate or 0.0}
    return Finding("learning-rate-low", "warning", "learning-rate", message, evidence=evidence, advice=(RAISE_RATE,))


def far_below_usual(context: RuleContext) -> Finding | None:
    """Small gradients are no reason: they may be the start's fault."""
    rate, usual = context.peak_rate, usual_rate(context, lifts_small_gradients=False)
    if not (rate and usual) or usual / rate < context.limits.low_rate or context.is_warming_up:
        return None
    message = (
        f"Learning rate too low: the loss barely falls at a rate of {number(rate)}, which is {number(usual / rate)} "
        "times below what suits such a model and optimizer."
    )
    evidence = {"largest_update_ratio": context.peak_update_ratio, "learning_rate": rate}
    finding = Finding("learning-rate-low", "warning", "learning-rate", message, evidence=evidence, advice=(RAISE_RATE,))
    return finding if context.is_stalled else None


def _has_learnt(context: RuleContext) -> bool:
    first, now = context.opening[0], context.recent[-1]
    if now.loss is not None and first.loss is not None:
        lowest = min(now.loss, context.lowest_loss or now.loss)
        return lowest < context.limits.plateau * min(first.loss, now.chance or first.loss)
    return (now.output_gradient or 0.0) < LEARNT_GRADIENT * (first.output_gradient or 0.0)


RULES = (
    Rule("learning-rate-high", too_high, "later", Rank.SYMPTOM + 40, symptom_of="blow-up"),
    Rule("learning-rate-low", too_low, "later", Rank.SYMPTOM + 60, symptom_of="stall", leads_to=("stall",)),
    Rule("learning-rate-low", far_below_usual, "suspect", Rank.SUSPECT + 89, leads_to=("stall",)),
)
