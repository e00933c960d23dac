"""Dropout that stays on in an evaluation."""

from __future__ import annotations

from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.rule import Rank, Rule

FOLLOW_MODE = Advice(
    "follow-mode",
    "Pass the module's mode to functional dropout, or use an nn.Dropout that is made in __init__.",
    "x = F.dropout(x, p, training=self.training)",
)
CALL_EVAL = Advice("call-eval", "Switch to eval mode before evaluating, and back after it.", "model.eval()")


def check(context: RuleContext) -> Finding | None:
    seen = context.record.loop.evaluation
    if seen is None or not seen.dropouts:
        return None
    worst = max(seen.dropouts, key=lambda dropout: dropout.probability)
    if not seen.in_training_mode:
        reason, advice = "though the model is in eval mode: this call does not follow self.training", FOLLOW_MODE
    # An agent acts in training mode, and so does a generator. A little dropout barely changes a score.
    elif context.course.is_measure and worst.probability >= context.limits.evaluation_dropout:
        reason, advice = "as model.eval() has not been called", CALL_EVAL
    else:
        return None
    message = (
        f"Dropout stays on in evaluation, {reason}. It drops {worst.probability:.0%} of the values, so the results are "
        "random, and worse than the model is."
    )
    layers = tuple(dropout.layer for dropout in seen.dropouts if seen.in_training_mode)
    return Finding(
        "evaluation-dropout",
        "warning",
        "code",
        message,
        layers,
        seen.step,
        evidence={"probability": worst.probability},
        advice=(advice,),
        source=worst.line or seen.line,
    )


RULES = (Rule("evaluation-dropout", check, "recorded", Rank.LOOP + 50, leads_to=()),)
