"""Gradients that are never cleared."""

from __future__ import annotations

from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.rule import Rank, Rule

CLEAR = Advice("zero-gradients", "Clear the gradients after each optimizer step.", "optimizer.zero_grad()")


def check(context: RuleContext) -> Finding | None:
    facts = context.record.optimizer
    if facts is None or not facts.gradients_piled or context.record.step == context.first.step:
        return None
    message = (
        "Gradients never cleared: this step's backward pass added to the gradients that the last step had already "
        "used, so each update repeats all the earlier ones."
    )
    evidence = {} if context.record.grad_norm is None else {"grad_norm": context.record.grad_norm}
    return Finding("piled-gradients", "warning", "code", message, evidence=evidence, advice=(CLEAR,))


RULES = (Rule("piled-gradients", check, "detailed", Rank.LOOP),)
