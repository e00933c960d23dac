"""A loss that does not fall."""

from __future__ import annotations

from dataclasses import replace
from statistics import mean

from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext, finite
from initwatch.rules.loop.optimizer_mismatch import REBUILD, not_updated
from initwatch.rules.phrases import layers_listed, number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.start import exploding, vanishing
from initwatch.rules.start.advice import advice_for_init
from initwatch.rules.thresholds import SETTLING_RECORDS

OVERFIT = Advice(
    "check-data",
    "Try to overfit one batch. If that works, check that the targets belong to the inputs; if not, try other "
    "learning rates.",
)


def is_stuck(context: RuleContext) -> bool:
    """No recorded loss was ever clearly below where an untrained model lands."""
    limits, now = context.limits, context.recent[-1]
    if now.step - context.first.step < limits.plateau_steps or context.is_warming_up or not context.is_fresh:
        return False
    early = finite(digest.loss for digest in context.opening[:SETTLING_RECORDS])
    if now.loss is None or not early or context.lowest_loss is None:
        return False
    untrained = min(mean(early), now.chance or mean(early))
    return untrained > 0 and context.lowest_loss > limits.plateau * untrained


def check(context: RuleContext) -> Finding | None:
    first, now, limits = context.opening[0], context.recent[-1], context.limits
    # Rival optimizers hold each other's loss level by design, and a pretrained model starts near its best.
    rivals = context.record.optimizer is not None and context.record.optimizer.count > 1
    if rivals or context.is_pretrained or not is_stuck(context):
        return None
    # From above chance, a slow fall is still a fall.
    if now.chance and now.chance / limits.plateau < (now.loss or 0.0) < limits.plateau * (first.loss or 0.0):
        return None
    message = (
        f"The loss does not fall: it was {number(first.loss or 0)} at step {first.step} and is {number(now.loss or 0)} "
        f"at step {now.step}."
    )
    evidence = {"first_loss": first.loss or 0.0, "loss": now.loss or 0.0}
    if left_out := not_updated(context.record):
        message += f" The optimizer does not hold the weights of {layers_listed(left_out)}."
        return Finding("plateau", "warning", "code", message, left_out, evidence=evidence, advice=(REBUILD,))
    start = _in_hindsight(context)
    suspect = start.record.dataflow and (vanishing.at_start(start) or exploding.at_start(start))
    if not suspect:
        return Finding("plateau", "warning", "unknown", message, evidence=evidence, advice=(OVERFIT,))
    message += f" The start was close to an alarm. {suspect.message}"
    advice = (*(suspect.advice or advice_for_init(start, vanishing.RULES)), OVERFIT)
    return replace(suspect, rule="plateau", message=message, evidence={**evidence, **suspect.evidence}, advice=advice)


def _in_hindsight(context: RuleContext) -> RuleContext:
    limits, factor = context.limits, context.limits.hindsight
    stricter = replace(
        limits,
        vanishing=limits.vanishing * factor,
        vanishing_adaptive=limits.vanishing_adaptive * factor,
        exploding_backward=limits.exploding_backward / factor,
        exploding_normalised=limits.exploding_backward,
    )
    return replace(context, record=context.first, limits=stricter)


RULES = (Rule("plateau", check, "later", Rank.SYMPTOM + 90, symptom_of="stall", leads_to=("stall",)),)
