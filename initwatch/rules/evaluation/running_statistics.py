"""Batch norm whose running statistics do not fit what it is given in an evaluation."""

from __future__ import annotations

import math

from initwatch.findings import Advice, Finding
from initwatch.loop_facts import NormFit
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layer, number
from initwatch.rules.rule import Rank, Rule

DEFAULT_MOMENTUM = Advice(
    "reset-norm-momentum",
    "Leave batch norm's momentum at 0.1. In torch it is the newest batch's weight: Keras's 0.9 is 0.1 here.",
)
REFIT = Advice(
    "refit-statistics",
    "Give batch norm large, shuffled batches of one kind of data, or fit its statistics again before evaluating.",
    "torch.optim.swa_utils.update_bn(loader, model)",
)
SETTLING_BATCHES = 100
"""Until then the statistics lag behind weights that change quickly, and catch up by themselves."""
STALE, FORGETFUL = 0.5, 0.8
"""The share of the initial values that is still in the statistics, and the momentum, that count as odd."""
ODD_MOMENTUM_LIMIT = 0.2
"""Of the usual limit, which a batch of a single class must stay under."""


def check(context: RuleContext) -> Finding | None:
    seen, limit = context.record.loop.evaluation, context.limits.running_statistics
    if seen is None or seen.step - context.first.step < SETTLING_BATCHES or not context.course.is_steady:
        return None
    # Statistics that training does not change are part of the model, whatever they are.
    frozen = context.record.loop.modes.frozen_norms
    norms = [norm for norm in seen.norms if norm.batches >= SETTLING_BATCHES and norm.layer not in frozen]
    unfit = [norm for norm in norms if _is_unfit(norm, limit)]
    if not unfit:
        return None
    worst = max(unfit, key=lambda norm: (_has_odd_momentum(norm), norm.shift + abs(math.log(norm.scale))))
    message = (
        f"Running statistics do not fit: in evaluation, the batch norm in {layer(worst.layer)} gives values with a std "
        f"of {number(worst.scale)} and an offset of {number(worst.shift)}, where training gives 1 and 0."
    )
    if is_odd := _has_odd_momentum(worst):
        effect = "keeps little but the last batch" if worst.momentum > FORGETFUL else "has left them near their start"
        message += f" Its momentum of {worst.momentum:g} {effect}."
    return Finding(
        "running-statistics",
        "warning",
        "code",
        message,
        tuple(norm.layer for norm in unfit),
        seen.step,
        evidence={"scale": worst.scale, "shift": worst.shift},
        advice=(DEFAULT_MOMENTUM if is_odd else REFIT,),
        source=seen.line,
    )


def _is_unfit(norm: NormFit, limit: float) -> bool:
    """A batch of one class is off centre and narrow, but its root mean square stays near 1."""
    if not (0 < norm.scale < math.inf and math.isfinite(norm.shift)):
        return False
    if _has_odd_momentum(norm):
        return norm.shift + abs(math.log(norm.scale)) > ODD_MOMENTUM_LIMIT * limit
    return not 1 / limit < math.hypot(norm.shift, norm.scale) < limit


def _has_odd_momentum(norm: NormFit) -> bool:
    return norm.momentum > FORGETFUL or (1 - norm.momentum) ** norm.batches > STALE


RULES = (Rule("running-statistics", check, "recorded", Rank.LOOP + 52, leads_to=()),)
