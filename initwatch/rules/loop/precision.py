"""Weights stored in a type too narrow for the optimizer's steps."""

from __future__ import annotations

from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import SETTLING_RECORDS

WIDEN = Advice(
    "widen-precision",
    "Keep the weights in float32, and run the forward pass under torch.autocast for speed.",
    "model.float()",
)


def check(context: RuleContext) -> Finding | None:
    facts, source = context.record.optimizer, context.record.loop.lines.get("step")
    if facts is not None and facts.eps_underflows:
        message = "Precision too low: the optimizer's epsilon is zero in float16, so a small gradient divides by zero."
        return Finding("precision", "error", "code", message, advice=(WIDEN,), source=source)
    # Only if it has always been so: a decaying learning rate ends there too, with its work done.
    lost = [digest.rounded_away or 0.0 for digest in (*context.opening, *context.recent) if digest.learning_rate]
    is_early = len(context.recent) <= SETTLING_RECORDS
    if is_early or min(lost, default=0.0) <= context.limits.rounded_away or context.is_warming_up:
        return None
    message = f"Precision too low: rounding to 16 bits undoes the update of {lost[-1]:.0%} of the weights."
    return Finding(
        "precision", "warning", "code", message, evidence={"rounded_away": lost[-1]}, advice=(WIDEN,), source=source
    )


RULES = (Rule("precision", check, "detailed", Rank.MISTAKE + 70),)
