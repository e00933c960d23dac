"""Puts a number to the advice to change the learning rate."""

from __future__ import annotations

import math
from dataclasses import replace
from statistics import median

from initwatch.analysis.graph import ratio
from initwatch.dataflow import MATRIX_ROLES, Weight
from initwatch.findings import Finding
from initwatch.rules.context import RuleContext, finite
from initwatch.rules.phrases import LOWER_RATE, RAISE_RATE, number

KEY = "suggested_learning_rate"
ADAM_UPDATE, HIGHEST_ADAM_RATE = 0.025, 5e-3
"""Over a sound weight's size. It gives 3e-3 at a width of 64, 9e-4 at 768 and 4e-4 at 4,096."""
SGD_RATE, MOMENTUM_POWER = 0.07, 0.75
"""Without momentum, and 0.012 at 0.9. Momentum lengthens the steps by 1 / (1 - momentum), but also steadies them."""
ORDINARY_GRADIENTS = (0.05, 0.25)
"""Over their weights: the least for the steepest layer, and the most for the median one, that `SGD_RATE` suits."""
FINE_TUNING = 0.05
WITH_MOMENTUM, ROUNDING = 1.15, 1e-7
LEAST_CHANGE, BLIND_CHANGE = 3.0, 10.0


def with_rate(finding: Finding, context: RuleContext) -> Finding:
    """Fill in the rate, if the finding advises another and names none."""
    advice = next((advice for advice in finding.advice if advice in (LOWER_RATE, RAISE_RATE)), None)
    if advice is None:
        return finding
    now, rate = context.peak_rate, usual_rate(context)
    if now and advice == LOWER_RATE:
        rate = now / BLIND_CHANGE if rate is None else min(rate, now / LEAST_CHANGE)
    elif now:
        rate = now * BLIND_CHANGE if rate is None else max(rate, now * LEAST_CHANGE)
    if rate is None:
        return finding
    rate = float(f"{rate:.2g}")
    numbered = replace(advice, message=f"{advice.message.removesuffix('.')}: start again with {number(rate)}.")
    advised = tuple(numbered if own is advice else own for own in finding.advice)
    return replace(finding, evidence={**finding.evidence, KEY: rate}, advice=advised)


def usual_rate(context: RuleContext, *, lifts_small_gradients: bool = True) -> float | None:
    """The rate that suits such weights, first gradients and optimizer; None where that cannot be worked out."""
    facts, layers = context.first.optimizer, matrices(context)
    family, momentum = (facts.family, facts.momentum) if facts else _as_the_updates_show(context)
    if family == "other":
        rates = (ratio(digest.learning_rate, digest.update) for digest in context.opening)
        rate = next((ADAM_UPDATE * rate for rate in finite(rates) if rate), None)
    elif not layers:
        return None
    elif family == "adam":
        rate = min(ADAM_UPDATE / math.sqrt(median(weight.fan_in for weight in layers)), HIGHEST_ADAM_RATE)
    else:
        rate = SGD_RATE * max(1 - momentum, 0.01) ** MOMENTUM_POWER
        if gradients := finite(_relative_gradient(context, weight) for weight in layers):
            least, most = ORDINARY_GRADIENTS
            rate *= max(lifts_small_gradients * least / max(gradients), 1.0) * min(most / median(gradients), 1.0)
    is_trained = context.is_fresh and context.is_pretrained
    return rate and rate * (FINE_TUNING if is_trained and family != "sgd" else 1.0)


def matrices(context: RuleContext) -> list[Weight]:
    """The trainable ones, at the start."""
    weights = context.first_graph.weights.values() if context.first_graph else ()
    return [weight for weight in weights if weight.role in MATRIX_ROLES and weight.trainable and not weight.is_buffer]


def _as_the_updates_show(context: RuleContext) -> tuple[str, float]:
    """Adam's first update does not follow the gradient, and with momentum the second is not like the first."""
    updates = [update for digest in context.opening if (update := digest.loop.hand_update)][:2]
    if updates and updates[0].rate is None and max(updates[0].ratios.values(), default=0.0) > ROUNDING:
        return "other", 0.0
    return "sgd", 0.9 if len(updates) > 1 and updates[1].size > WITH_MOMENTUM * updates[0].size else 0.0


def _relative_gradient(context: RuleContext, weight: Weight) -> float | None:
    stats = context.first.layers.get(weight.layer)
    size = math.sqrt(math.prod(weight.shape)) * max(weight.rms, 0.5 / math.sqrt(weight.fan_in))
    return stats.weight_grad_norm / size if stats and stats.weight_grad_norm else None
