"""A loss that does not fall."""

from __future__ import annotations

from dataclasses import replace

from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.loop.optimizer_mismatch import REBUILD, not_updated
from initwatch.rules.phrases import layers_listed, number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.start import exploding, vanishing
from initwatch.rules.start.advice import advice_for_init

OVERFIT = Advice(
    "check-data",
    "Try to overfit one batch. If that works, check that the targets belong to the inputs; if not, try other "
    "learning rates.",
)


def check(context: RuleContext) -> Finding | None:
    course, limits = context.course, context.limits
    # A pretrained model starts near its best.
    if context.is_pretrained or not context.is_stalled:
        return None
    # From above what a constant prediction gets, a slow fall is still a fall.
    floor = course.constant or context.recent[-1].chance or course.start
    if course.level > floor / limits.plateau and course.fall() > (1 - limits.plateau) * floor / 2:
        return None
    message = (
        f"The loss does not fall: it began at {number(course.start)} and is {number(course.level)} at step "
        f"{course.step}."
    )
    evidence = {"first_loss": course.start, "loss": course.level}
    if course.constant is not None:
        message += f" A constant prediction, which ignores the input, gets {number(course.constant)}."
        evidence["constant_loss"] = course.constant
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
