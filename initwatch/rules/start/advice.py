"""Advice for a fault in the initialisation, worded from the plan that `fix()` would try first."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from initwatch.findings import Advice
from initwatch.planning.code import code_for
from initwatch.planning.plans import LARGER, SMALLER, Planner
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import number
from initwatch.rules.rule import Rule

SENTENCES = {
    "he": "Use He initialisation:",
    "xavier": "Use Xavier initialisation:",
    "orthogonal": "Use orthogonal initialisation:",
    "scale-residual": "Scale down the last layer of each residual branch:",
    "reinitialize": "Give these tensors proper starting values:",
    "reset-bias": "Reset the biases:",
    "increase-variance": "Draw these weights with a larger variance:",
    "decrease-variance": "Draw these weights with a smaller variance:",
}


def planner_for(context: RuleContext, rules: Iterable[Rule]) -> Planner:
    """`rules` are those that found one fault, the root cause's first."""
    return Planner(context.graph, [rule.remedy(context) for rule in rules if rule.remedy])


def advice_for_init(context: RuleContext, rules: Iterable[Rule], layers: Collection[str] = ()) -> tuple[Advice, ...]:
    planner = planner_for(context, rules)
    patterned = {weight.name for weight in context.graph.weights.values() if weight.is_patterned}
    plan, caution = (
        next(planner.plans(protect=True, spared=patterned), None) or next(planner.plans(protect=True), None),
        "",
    )
    is_protected = any(w.trained is not False for w in context.graph.weights.values() if w.layer in layers)
    if plan is None or (is_protected and not any(edit.weight.layer in layers for edit in plan.edits)):
        plan = next(planner.plans(protect=False), None)
        caution = "These weights are trained or frozen, so first check how they were loaded. "
    if plan is None:
        return (Advice("reinitialize", "Give the named layers proper starting values."),)
    direction, factor = plan.direction(planner.direction or SMALLER)
    action = plan.action or direction or "reinitialize"
    advice = [Advice(action, caution + (plan.advice or SENTENCES[action]), code_for(plan.edits))]
    if direction and direction != action and planner.direction and not plan.advice:
        more = "larger" if direction == LARGER else "smaller"
        amount = "" if factor is None else f": about {number(factor)} times {more} in standard deviation"
        advice.append(Advice(direction, f"Any scheme will do that gives these weights a {more} variance{amount}."))
    return tuple(advice)
