"""Gradients that are never cleared."""

from __future__ import annotations

from initwatch.findings import Advice, Finding
from initwatch.rules.situation import Situation

CLEAR = Advice("zero-gradients", "Clear the gradients after each optimizer step.", "optimizer.zero_grad()")


def check(situation: Situation) -> Finding | None:
    facts = situation.record.optimizer
    if facts is None or not facts.gradients_piled or situation.record.step == situation.first.step:
        return None
    message = (
        "Gradients never cleared: this step's backward pass added to the gradients that the last step had already "
        "used, so each update repeats all the earlier ones."
    )
    evidence = {} if situation.record.grad_norm is None else {"grad_norm": situation.record.grad_norm}
    return Finding("piled-gradients", "warning", "code", message, evidence=evidence, advice=(CLEAR,))
