"""The two slow instabilities of transformers: attention scores that grow, and output logits that drift."""

from __future__ import annotations

from initwatch.findings import Advice, Finding, Severity
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import LOWER_RATE, layer, number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import SOUND_SCALE

NORMALISE = Advice(
    "normalize-queries-and-keys",
    "Normalise the queries and keys of each head before their product.",
    "q, k = F.layer_norm(q, q.shape[-1:]), F.layer_norm(k, k.shape[-1:])",
)
Z_LOSS = Advice(
    "add-z-loss",
    "Hold the logits near zero with a z-loss.",
    "loss = loss + 1e-4 * logits.logsumexp(-1).square().mean()",
)
GROWTH = 10.0
"""Since the start. Some pretrained models come with large values, and work well with them."""


def attention(context: RuleContext) -> Finding | None:
    scores = context.record.attention
    first = next((digest for digest in (*context.opening, *context.recent) if digest.attention is not None), None)
    name = max(scores, key=scores.__getitem__, default=None)
    if (
        name is None
        or first is None
        or scores[name] < max(context.limits.attention_score, GROWTH * (first.attention or 0))
    ):
        return None
    message = (
        f"Attention scores grow: the largest, in {layer(name)}, was {number(first.attention or 0)} at step "
        f"{first.step} and is {number(scores[name])}. Each query then sees a single key, and its gradient vanishes. "
        "The higher the learning rate, the sooner this happens."
    )
    evidence = {"largest_score": scores[name], "first_largest_score": first.attention or 0.0}
    severity: Severity = "info" if context.is_solved else "warning"
    return Finding(
        "attention-growth",
        severity,
        "learning-rate",
        message,
        (name,),
        evidence=evidence,
        advice=(NORMALISE, LOWER_RATE),
    )


def drift(context: RuleContext) -> Finding | None:
    """A softmax does not notice a common offset, so it is an alarm only once the loss has suffered."""
    first, now, course = context.first.logits, context.record.logits, context.course
    if first is None or now is None or abs(now.mean) < max(context.limits.logit_drift, GROWTH * abs(first.mean)):
        return None
    if abs(now.mean) < SOUND_SCALE * (context.recent[-1].signal or 0.0):  # then they have all grown, and not drifted
        return None
    message = (
        f"Output logits drift: their mean has gone from {number(first.mean)} to {number(now.mean)}. "
        "So far from zero, rounding wipes out the differences between them, above all in 16 bits."
    )
    had_learnt = course.is_measure and (course.best or 0) < context.limits.plateau * course.untrained
    has_suffered = had_learnt and course.level - (course.best or 0) > course.untrained - course.level
    return Finding(
        "logit-drift",
        "warning" if has_suffered else "info",
        "architecture",
        message,
        evidence={"mean_logit": now.mean},
        advice=(Z_LOSS,),
    )


RULES = (
    Rule("attention-growth", attention, "later", Rank.SYMPTOM, symptom_of="blow-up"),
    Rule("logit-drift", drift, "later", Rank.SYMPTOM + 85, symptom_of="blow-up"),
)
