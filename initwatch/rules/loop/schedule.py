"""A learning-rate schedule that has run out, or that never began."""

from __future__ import annotations

from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import number
from initwatch.rules.rate_advice import usual_rate
from initwatch.rules.rule import Rank, Rule

COUNT_STEPS = Advice(
    "fix-schedule",
    "Call scheduler.step() in the unit that the schedule's lengths are in, batches or epochs, and check those lengths "
    "against the run's. ReduceLROnPlateau takes a validation result once an epoch, and its mode must fit that.",
)
FALLING, FINE_TUNING = 0.1, 1e-3
FAR_BELOW = 0.2
"""Of the usual rate. Some schedules take a base rate of 1, and put the real one in their factor."""
RARELY = 0.2
"""Of the steps. A warm-up that is stepped as it should be changes the rate in each."""


def has_run_out(context: RuleContext) -> Finding | None:
    """Most schedules end near zero, but none is meant to spend most of the run there."""
    course, limits, schedule = context.course, context.limits, context.course.schedule
    idle = schedule.steps - schedule.working_steps
    if idle < max(limits.spent_schedule * schedule.working_steps, limits.patience):
        return None
    is_unfinished = course.level > limits.unfinished * course.untrained and course.fall() < FALLING * course.level
    # A single drop to a rate that still works begins a phase of fine-tuning.
    is_phase = schedule.changes == 1 and schedule.latest > FINE_TUNING * schedule.working_rate
    if is_phase or not (is_unfinished if course.is_measure else schedule.latest == 0):
        return None
    step = course.step - idle + 1
    message = (
        f"The schedule has run out: the learning rate has decayed from {number(context.peak_rate)} to "
        f"{number(schedule.latest)}. It has been negligible since step {step:,}, for {idle / schedule.steps:.0%} of "
        f"the run, and the loss is still {number(course.level)}. The scheduler may be stepped too often."
    )
    return _finding(context, message, step)


def never_began(context: RuleContext) -> Finding | None:
    course, limits, facts = context.course, context.limits, context.optimizer
    has_finished = context.record.loop.has_finished
    if not course.rates or facts is None or course.peak_rate > limits.unbegun * (facts.planned_rate or 0.0):
        return None
    steps, changes = course.schedule.steps, course.schedule.changes
    if course.peak_rate == 0:
        is_due = steps >= (limits.patience if has_finished else limits.plateau_steps)
    else:
        is_low = course.peak_rate < FAR_BELOW * (usual_rate(context) or 0.0) and course.rates[-1] == course.peak_rate
        is_due = is_low and context.has_learnt_little and (has_finished or changes < RARELY * steps)
    if not is_due or facts.planned_rate is None:
        return None
    if not changes:
        reason = "It has never changed: scheduler.step() is not called, or the schedule was already over."
    elif changes < RARELY * steps:
        reason = f"It has changed only {changes} times: the scheduler may be stepped once an epoch, and count batches."
    else:
        reason = "The warm-up is far longer than the run."
    message = (
        f"The schedule has not got past its warm-up: in {steps:,} steps the learning rate has reached only "
        f"{number(course.peak_rate)} of the {number(facts.planned_rate)} that it was built for. {reason}"
    )
    return _finding(context, message, context.first.step)


def _finding(context: RuleContext, message: str, step: int) -> Finding:
    evidence = {"learning_rate": context.course.schedule.latest, "highest_learning_rate": context.peak_rate}
    lines = context.record.loop.lines
    source = lines.get("scheduler") or lines.get("step") or lines.get("backward")
    return Finding(
        "schedule",
        "warning",
        "learning-rate",
        message,
        step=step,
        evidence=evidence,
        advice=(COUNT_STEPS,),
        source=source,
    )


RULES = (
    Rule("schedule", has_run_out, "recorded", Rank.LOOP + 10, leads_to=("stall",)),
    Rule("schedule", never_began, "recorded", Rank.LOOP + 11, leads_to=("stall",)),
)
