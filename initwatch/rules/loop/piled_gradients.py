"""Gradients that are never cleared."""

from __future__ import annotations

from dataclasses import replace

from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import FEWEST_IN_A_TREND

CLEAR = Advice("zero-gradients", "Clear the gradients after each optimizer step.", "optimizer.zero_grad()")


def check(context: RuleContext) -> Finding | None:
    facts = context.record.optimizer
    # Where networks take turns, one's gradients may outlast its update and still be cleared in time.
    updates = [digest.loop.hand_update for digest in context.recent[-FEWEST_IN_A_TREND:]]
    by_hand = all(update is not None and update.keeps_gradients for update in updates)
    if not (by_hand or (facts is not None and facts.gradients_piled)) or context.record.step == context.first.step:
        return None
    message = (
        "Gradients never cleared: this step's backward pass added to the gradients that the last step had already "
        "used, so each update repeats all the earlier ones. A call of zero_grad() is missing."
    )
    evidence = {} if context.record.grad_norm is None else {"grad_norm": context.record.grad_norm}
    advice = replace(CLEAR, code="model.zero_grad()") if by_hand else CLEAR
    source = context.record.loop.lines.get("backward")
    return Finding("piled-gradients", "warning", "code", message, evidence=evidence, advice=(advice,), source=source)


RULES = (Rule("piled-gradients", check, "detailed", Rank.LOOP),)
