"""Settings other than the rate that stop a model from learning: clipping, epsilon, decay, dropout and momentum."""

from __future__ import annotations

import math
from collections import Counter
from statistics import median

from initwatch.findings import Advice, Finding
from initwatch.loop_facts import Dropout
from initwatch.records import StepRecord
from initwatch.rules.context import RuleContext, finite
from initwatch.rules.phrases import layers_listed, number
from initwatch.rules.rate_advice import matrices, usual_rate
from initwatch.rules.rule import SIGNAL_RULES, Rank, Rule, borne_out

CLIP_LESS = Advice(
    "relax-clipping",
    "Clip at about the gradients' usual norm, so that only outliers are cut. Under a GradScaler, call "
    "scaler.unscale_(optimizer) first.",
)
LOWER_EPSILON = Advice("lower-epsilon", "Set the optimizer's eps well below the size of the gradients' entries.")
DECAY_LESS = Advice(
    "lower-weight-decay", "Use a weight_decay of about 1e-4 with SGD or Adam, or of 0.01 to 0.1 with AdamW."
)
DROP_LESS = Advice("lower-dropout", "Give dropout the share to drop, such as 0.1, and not the share to keep.")
LOWER_MOMENTUM = Advice("lower-momentum", "Use a momentum, or a first beta, of about 0.9.")
USUAL_EPSILON = 1e-4
"""Libraries' defaults and common recipes go up to here."""
ADAM_STEP = 0.3
"""Of the learning rate: what Adam moves a weight by when its gradient is noisy."""
HEAVY_DROPOUT = 0.65
HEAVY_DECAY = 0.1
"""Below it, a decay only outweighs a gradient that is too small."""
CERTAIN = 5.0
"""A setting this many times past its limit needs no run to convict it."""
SHRUNK = 0.8


def clipping(context: RuleContext) -> Finding | None:
    """An adaptive optimizer undoes it, unless it takes the gradients down to its epsilon."""
    facts, handover = context.optimizer, context.record.loop.handover
    factors = [factor for digest in context.recent if (factor := digest.loop.handover.factor)]
    if facts is None or not factors:
        return None
    factor = median(factors)
    clipped, unclipped = (_damping(context, context.record, own) for own in (factor, 1.0))
    slowing = clipped / unclipped if facts.adaptive else 1 / factor
    if not _is_to_blame(context, slowing):
        return None
    norm = factor * (context.record.grad_norm or 0.0)
    message = (
        f"Clipping is too tight: it cuts the gradients to {number(factor)} of their size, to a norm of about "
        f"{number(norm)}, so the steps are {number(slowing)} times too small for the learning rate."
    )
    if handover.loss_scale * factor > factor and norm * handover.loss_scale > 0.01:
        message += " They seem to be clipped while the GradScaler's scale is still on them, before unscale_()."
    lines = context.record.loop.lines
    evidence, source = {"clipped_to": factor, "clipped_norm": norm}, lines.get("clipping") or lines.get("step")
    return Finding("clipping", "warning", "code", message, evidence=evidence, advice=(CLIP_LESS,), source=source)


def large_epsilon(context: RuleContext) -> Finding | None:
    facts, damping = context.optimizer, _damping(context, context.record)
    if facts is None or facts.epsilon <= USUAL_EPSILON or not _is_to_blame(context, damping):
        return None
    return _epsilon_finding(context, f"Epsilon too large: the optimizer's eps of {number(facts.epsilon)} is", damping)


def huge_epsilon(context: RuleContext) -> Finding | None:
    """Even for the steepest layer, as gates that start at zero keep the others' gradients small for a while."""
    least = min(_dampings(context, context.record), default=1.0)
    return large_epsilon(context) if context.record.loss and _is_to_blame(context, least / CERTAIN) else None


def sunk_gradients(context: RuleContext) -> Finding | None:
    """Those of a solved task sink too, and those that were never above it are the start's fault."""
    facts, damping = context.optimizer, _damping(context, context.record)
    sunk = context.limits.sunk_gradients
    if facts is None or damping < sunk or _damping(context, context.first) >= sunk or not context.record.grad_norm:
        return None
    course = context.course
    if not course.is_measure or course.level < context.limits.unfinished * course.untrained:
        return None
    if context.age < context.limits.patience or context.blame_for_damage() != "unknown":
        return None
    opening = f"The gradients have sunk to the optimizer's epsilon: its eps of {number(facts.epsilon)} is now"
    return _epsilon_finding(context, opening, damping)


def small_gradients(context: RuleContext) -> Finding | None:
    """From the start, and in the last layer too, as when the loss is tiny."""
    facts, damping = context.optimizer, _damping(context, context.record)
    if facts is None or not _is_to_blame(context, min(_dampings(context, context.first), default=1.0)):
        return None
    opening = f"The gradients are below the optimizer's epsilon: its eps of {number(facts.epsilon)} is"
    return _epsilon_finding(context, opening, damping)


def weight_decay(context: RuleContext) -> Finding | None:
    growth = context.record.loop.weight_growth
    if growth is None or growth > SHRUNK or _decay_pull(context) < context.limits.decay_pull:
        return None
    return _decay_finding(context, f"has shrunk the weights to {number(growth)} of their first size")


def ruinous_decay(context: RuleContext) -> Finding | None:
    facts = context.optimizer
    if facts is None or facts.weight_decay < HEAVY_DECAY or context.first.loss is None or context.is_solved:
        return None
    if _decay_pull(context) < CERTAIN * context.limits.decay_pull or context.is_pretrained:
        return None
    return _decay_finding(context, "will shrink the weights to nothing")


def dropout(context: RuleContext, limit: float | None = None) -> Finding | None:
    """Each dropout adds noise of p / (1 - p) times the signal's power."""
    heavy = [own for own in _dropouts(context) if own.probability > HEAVY_DROPOUT]
    noise = sum(own.probability / (1 - own.probability) if own.probability < 1 else math.inf for own in heavy)
    if not noise >= (context.limits.dropout_noise if limit is None else limit):
        return None
    worst, layers = max(heavy, key=lambda own: own.probability), tuple(dict.fromkeys(own.layer for own in heavy))
    message = (
        f"Dropout too high: {layers_listed(layers)} drop{'s' * (len(layers) == 1)} up to {worst.probability:.0%} of "
        "the values, which drowns the signal. Its p is the share to drop, not the share to keep."
    )
    evidence = {"probability": worst.probability}
    return Finding(
        "dropout", "warning", "code", message, layers, evidence=evidence, advice=(DROP_LESS,), source=worst.line
    )


def total_dropout(context: RuleContext) -> Finding | None:
    return dropout(context, math.inf)


def momentum(context: RuleContext) -> Finding | None:
    facts = context.optimizer
    if facts is None or facts.momentum < context.limits.momentum:
        return None
    message = (
        f"Momentum too high: at {facts.momentum:g}, old gradients hardly fade, so the steps pile up and overshoot."
    )
    evidence, source = {"momentum": facts.momentum}, context.record.loop.lines.get("step")
    return Finding("momentum", "warning", "code", message, evidence=evidence, advice=(LOWER_MOMENTUM,), source=source)


def endless_momentum(context: RuleContext) -> Finding | None:
    """A low rate can make up for a momentum that is just under 1."""
    facts = context.optimizer
    if facts is None or facts.momentum < context.limits.momentum:
        return None
    is_too_fast = facts.family == "sgd" and context.peak_rate > CERTAIN * (usual_rate(context) or math.inf)
    return momentum(context) if facts.momentum >= 1 or is_too_fast else None


def _is_to_blame(context: RuleContext, slowing: float) -> bool:
    """Whether a setting slows the steps more than a low rate does, and no high rate makes up for it."""
    rate, usual = context.peak_rate, usual_rate(context)
    shortfall = usual / rate if rate and usual else 1.0
    return slowing > shortfall and slowing * min(shortfall, 1.0) > context.limits.slowing


def _dampings(context: RuleContext, record: StepRecord, factor: float = 1.0) -> list[float]:
    """How many times smaller epsilon makes each layer's steps, with the gradients multiplied by `factor`."""
    facts, sizes = context.optimizer, Counter[str]()
    for weight in matrices(context):
        sizes[weight.layer] += math.prod(weight.shape)
    norms = ((record.layers[name].weight_grad_norm, size) for name, size in sizes.items() if name in record.layers)
    if facts is None or facts.family != "adam":
        return []
    return finite(1 + facts.epsilon * math.sqrt(size) / (norm * factor) for norm, size in norms if norm)


def _damping(context: RuleContext, record: StepRecord, factor: float = 1.0) -> float:
    return median(_dampings(context, record, factor) or [1.0])


def _epsilon_finding(context: RuleContext, opening: str, damping: float) -> Finding:
    epsilon = context.optimizer.epsilon if context.optimizer else 0.0
    size = epsilon / max(damping - 1, 1e-30)
    message = (
        f"{opening} above the gradients' entries, which are about {number(size)}. It makes the steps "
        f"{number(damping)} times smaller than the learning rate would."
    )
    evidence, source = {"epsilon": epsilon, "gradient_size": size}, context.record.loop.lines.get("step")
    return Finding("epsilon", "warning", "code", message, evidence=evidence, advice=(LOWER_EPSILON,), source=source)


def _decay_pull(context: RuleContext) -> float:
    """The decay's pull on the first weights, over the loss's."""
    facts, weights = context.optimizer, matrices(context)
    if facts is None or not weights or not context.first.grad_norm:
        return 0.0
    if facts.decouples_decay:
        return facts.weight_decay * median(weight.rms for weight in weights) / ADAM_STEP
    size = math.sqrt(sum(weight.rms**2 * math.prod(weight.shape) for weight in weights))
    return facts.weight_decay * size / context.first.grad_norm


def _decay_finding(context: RuleContext, effect: str) -> Finding:
    decay, pull = context.optimizer.weight_decay if context.optimizer else 0.0, _decay_pull(context)
    message = (
        f"Weight decay too strong: at {number(decay)}, it pulls {number(pull)} times as hard as the loss did at the "
        f"start, and {effect}."
    )
    evidence, source = {"weight_decay": decay, "decay_pull": pull}, context.record.loop.lines.get("step")
    return Finding("weight-decay", "warning", "code", message, evidence=evidence, advice=(DECAY_LESS,), source=source)


def _dropouts(context: RuleContext) -> list[Dropout]:
    """The modules', and the functional ones of the first step."""
    modules = {own.layer: own for own in context.record.loop.modes.dropouts}
    first = context.first.dataflow.dropouts if context.first.dataflow else ()
    traced = (Dropout(place.layer or "", share, place.source) for place, share in first)
    return [*modules.values(), *(own for own in traced if own.layer not in modules)]


RULES = (
    Rule("epsilon", huge_epsilon, "traced", Rank.LOOP + 20, leads_to=("stall",)),
    Rule("weight-decay", ruinous_decay, "detailed", Rank.LOOP + 21, leads_to=("stall",)),
    Rule("dropout", total_dropout, "detailed", Rank.MISTAKE + 5, explains=(*SIGNAL_RULES, "cut-graph")),
    Rule("momentum", endless_momentum, "detailed", Rank.LOOP + 22),
    *borne_out("clipping", clipping, Rank.SUSPECT + 2),
    *borne_out("epsilon", large_epsilon, Rank.SUSPECT + 2),
    *borne_out("epsilon", small_gradients, Rank.SUSPECT + 47),
    *borne_out("weight-decay", weight_decay, Rank.SUSPECT + 2),
    *borne_out("dropout", dropout, Rank.SUSPECT + 3),
    *borne_out("momentum", momentum, Rank.SUSPECT + 3, ("stall", "blow-up")),
    Rule("epsilon", sunk_gradients, "later", Rank.SYMPTOM + 58, symptom_of="stall", leads_to=("stall",)),
)
