"""A loss that runs off, upwards or downwards, and is still finite."""

from __future__ import annotations

from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import damage_advice, damage_reason, number
from initwatch.rules.rule import Rank, Rule

BOUND = Advice(
    "bound-loss",
    "Check the loss's sign, and look for a term that can fall without limit, such as a score that is maximised with "
    "nothing to hold it back.",
)
FEWEST_STEPS = 10


def check(context: RuleContext) -> Finding | None:
    course, limits = context.course, context.limits
    losses = course.last(FEWEST_STEPS)
    scale = max(abs(course.start), course.constant or 0.0, 1.0)
    limit = scale * (limits.runaway if course.is_measure else limits.runaway_unsteady)
    if course.count < 2 * FEWEST_STEPS or not (min(losses) > limit or max(losses) < -limit):
        return None
    message = f"Divergence: the loss has run off from {number(course.start)} to {number(losses[0])}."
    evidence = {"first_loss": course.start, "loss": losses[0]}
    if losses[0] < 0:
        message += " It has no lower bound, so training makes the outputs ever larger and learns nothing."
        return Finding("divergence", "error", "code", message, evidence=evidence, advice=(BOUND,))
    cause = context.blame_for_damage()
    message += f" {damage_reason(cause)}"
    return Finding("divergence", "error", cause, message, evidence=evidence, advice=damage_advice(cause))


RULES = (Rule("divergence", check, "recorded", Rank.SYMPTOM + 3, symptom_of="blow-up"),)
