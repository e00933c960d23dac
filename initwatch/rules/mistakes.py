"""What the rules for everyday mistakes share: a finding that has a place, and the sign that bears a suspect out."""

from __future__ import annotations

from initwatch.dataflow import Node, Place
from initwatch.findings import Advice, Cause, Finding
from initwatch.rules.context import RuleContext

LEVEL = 0.05
"""Of an untrained model's loss. A loss that falls by less within 50 steps has levelled off."""


def mistake(
    rule: str, place: Node | Place, message: str, advice: Advice, cause: Cause = "code", **evidence: float
) -> Finding:
    layers = () if place.layer is None else (place.layer,)
    return Finding(rule, "warning", cause, message, layers, evidence=evidence, advice=(advice,), source=place.source)


def is_alone(context: RuleContext) -> bool:
    """Whether one optimizer at most trains the model. With several, a network may be a rival, or sit a pass out."""
    return context.record.optimizer is None or context.record.optimizer.count == 1


def has_had_time(context: RuleContext) -> bool:
    """Whether the run is old enough to be judged by its loss, and that is a measure of how well it does."""
    return context.age >= context.limits.plateau_steps and context.course.is_measure and not context.is_warming_up


def levels_off_above(context: RuleContext, share: float) -> bool:
    """Whether the model has learnt a little, and stopped with `share` of an untrained model's loss left.

    One that has learnt nothing has stalled, and then the engine asks every suspect in turn.
    """
    course = context.course
    if not has_had_time(context) or context.is_stalled or context.is_pretrained:
        return False
    return (course.best or 0.0) > share * course.untrained > 0 and course.fall() < LEVEL * course.untrained
