"""A loss that had fallen, has risen again, and stays up; or a spike that has healed."""

from __future__ import annotations

from dataclasses import replace

from initwatch.analysis.course import Event
from initwatch.findings import Advice, Cause, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import CLIP, damage_advice, damage_reason, layers_listed, number
from initwatch.rules.rule import Rank, Rule

CAUSES: dict[str | None, Cause] = {"inputs": "data", "targets": "data", "rate": "learning-rate", "weights": "code"}
LOOK_AT_BATCH = Advice(
    "clean-data",
    "Find what is wrong with that batch, such as a corrupt sample or a code for a missing value, and go back to a "
    "checkpoint from before it.",
)
FIND_WRITER = Advice(
    "check-weights",
    "Look for code that loads, resets or prunes these weights at that step, and make sure that it is meant to.",
)
FIND_CHANGE = Advice(
    "check-data", "Find what changed at that step: check that the targets still belong to the inputs, and any schedule."
)
RECOVERING = 0.1
"""Of what the loss has still to make up: a fall of this much over the last steps is a recovery under way."""
FAR_ABOVE = 10.0
"""A loss that is no measure of progress wanders, and has only been set back if it has grown this many times."""
MOST_SPIKES = 20


def check(context: RuleContext) -> Finding | None:
    course, limits, event = context.course, context.limits, context.course.setback
    is_recovering = event is not None and course.fall() > RECOVERING * (course.level - event.before)
    if event is not None and event.culprit is not None:
        age, is_lost = course.step - event.step, course.typical >= course.untrained
        has_waited = age >= limits.recovery_steps or (context.record.is_last and age >= limits.recovery_steps / 10)
        is_clear = course.is_measure or course.typical - event.before > FAR_ABOVE * (abs(event.before) + event.spread)
        if has_waited and is_clear and (is_lost or not is_recovering or context.record.is_last):
            return _finding(context, event)
    levels, best, untrained = course.levels(), course.best or 0.0, course.untrained
    if not course.is_measure or course.count < limits.recovery_steps + limits.patience:
        return None
    had_learnt = untrained - best > limits.had_learnt * abs(untrained)
    floor = untrained - (1 - limits.plateau) * abs(untrained) if had_learnt else 2 * max(untrained, course.start, 0.0)
    if (
        min(levels) < floor
        or not floor
        or (course.fall() > RECOVERING * (course.level - best) and course.level < 2 * floor)
    ):
        return None
    return _finding(context, event)


def explains_damage(context: RuleContext) -> Finding | None:
    event = context.course.setback
    return _finding(context, event) if event is not None and event.culprit is not None else None


def spike(context: RuleContext) -> Finding | None:
    """A note on the highest of the spikes that have healed since the last record."""
    course, steps = context.course, {point.step for point in context.record.points}
    healed = [event for event in course.events if event.jump and event.healed_at is not None and not event.is_aftermath]
    notable = [e for e in healed if e.culprit or (course.is_measure and e.peak > max(course.start, 3 * e.before))]
    event = max((e for e in notable[:MOST_SPIKES] if e.healed_at in steps), key=lambda e: e.peak, default=None)
    if event is None:
        return None
    message = f"Spike: {_rise(event)}, and was back by step {event.healed_at}. {_evidence(event)}".rstrip()
    evidence = {"loss_before": event.before, "highest_loss": event.peak}
    return Finding("spike", "info", CAUSES.get(event.culprit, "unknown"), message, step=event.step, evidence=evidence)


def _finding(context: RuleContext, event: Event | None) -> Finding:
    course = context.course
    evidence = {"loss_before": (course.best or 0.0) if event is None else event.before, "loss": course.level}
    now = f"It is {number(course.typical)} at step {course.step}"
    if course.constant is not None and abs(course.level - course.constant) < RECOVERING * course.constant:
        now += ", which is what a constant prediction gets"
    if event is None:
        message = f"Setback: the loss had fallen to {number(course.best or 0)}, and has gone back up. {now}."
    else:
        message = f"Setback: {_rise(event)} and has not come back. {_evidence(event) or f'{now}.'}"
    if context.recent and (share := context.recent[-1].signal_share) is not None and share < context.limits.collapsed:
        message += " The output no longer depends on the input."
    finding = Finding("setback", "warning", "unknown", message, step=event.step if event else 0, evidence=evidence)
    if event is not None and event.culprit is None and event.is_sudden:
        has_targets = event.jump is not None and event.jump.has_targets
        left = "the targets" if has_targets else "the targets, or a change in the loss function"
        message += f" The weights, the rate and the size of the inputs were as usual, which leaves {left}."
        return replace(finding, cause="data" if has_targets else "unknown", message=message, advice=(FIND_CHANGE,))
    if event is None or event.culprit is None:
        cause = context.blame_for_damage(has_blown_up=course.typical > FAR_ABOVE * abs(course.untrained))
        return replace(finding, cause=cause, message=f"{message} {damage_reason(cause)}", advice=damage_advice(cause))
    finding = replace(finding, cause=CAUSES[event.culprit])
    if event.rates is not None:
        advice = Advice("lower-learning-rate", f"Check the schedule, and keep the rate near {number(event.rates[0])}.")
        return replace(finding, evidence=evidence | {"suggested_learning_rate": event.rates[0]}, advice=(advice,))
    if event.jump is not None and event.culprit == "weights":
        return replace(finding, layers=event.jump.rewritten, advice=(FIND_WRITER,))
    return replace(finding, advice=(LOOK_AT_BATCH, CLIP))


def _rise(event: Event) -> str:
    when = "after" if event.jump is None else "at"
    peak = event.peak if event.jump is None else event.jump.loss
    return f"the loss rose from {number(event.before)} to {number(peak)} {when} step {event.step:,}"


def _evidence(event: Event) -> str:
    jump = event.jump
    if event.rates is not None:
        return f"The learning rate went from {number(event.rates[0])} to {number(event.rates[1])} in that step."
    if jump is None or event.culprit is None:
        return ""
    if event.culprit == "weights":
        return f"The weights of {layers_listed(jump.rewritten)} had been changed, by far more than the optimizer does."
    growth = jump.input_growth if event.culprit == "inputs" else jump.target_growth
    if growth is None or (event.culprit == "targets" and growth < 2):
        return "The weights and the size of the inputs were as usual, which leaves that batch's targets."
    return f"That batch's {event.culprit} were {number(growth)} times their usual size."


RULES = (
    Rule("setback", explains_damage, "suspect", Rank.SUSPECT),
    Rule("setback", check, "recorded", Rank.SYMPTOM + 5, symptom_of="blow-up"),
    Rule("spike", spike, "recorded", Rank.SYMPTOM + 99, leads_to=(), is_event=True),
)
