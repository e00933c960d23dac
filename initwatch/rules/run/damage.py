"""Layers that started soundly, and that have since blown up, faded, died or stopped depending on the input."""

from __future__ import annotations

import math

from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext, StepDigest, first_trunk_layer
from initwatch.rules.phrases import damage_advice, damage_reason, layer, number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import FEWEST_DEAD_VALUES, FEWEST_IN_A_TREND, LOSS_LAG, SMALLEST_LOSS, SOUND_SCALE

PUSH_APART = Advice(
    "prevent-collapse",
    "Check whether one output for every input would minimise this loss. If so, add a term that pushes different "
    "samples apart, such as negatives or a variance penalty.",
)
FEWEST_ROWS = 8


def exploding(context: RuleContext) -> Finding | None:
    """A spike that the run recovers from is no alarm, so it must last."""
    first, limit = context.opening[0], context.limits.blow_up
    growth = [_growth(first, digest) for digest in context.recent[-2:]]
    if not (min(growth) > limit or growth[-1] > limit**2):
        return None
    now, cause = context.recent[-1], context.blame_for_damage()
    layers = tuple(name for name, stats in context.record.layers.items() if stats.activation_std == now.largest_std)
    message = (
        f"Exploding activations: {layer(layers[0])} has std {number(now.largest_std or 0)}, where the largest at step "
        f"{first.step} was {number(first.largest_std or 0)}, and the loss has grown with it. {damage_reason(cause)}"
    )
    evidence = {"growth": growth[-1], "largest_update": context.peak_update}
    return Finding("exploding", "error", cause, message, layers[:1], evidence=evidence, advice=damage_advice(cause))


def _growth(first: StepDigest, now: StepDigest) -> float:
    if now.loss is not None and first.loss is not None:
        loss = now.loss / max(abs(first.loss), now.chance or 0.0, SMALLEST_LOSS)
    else:
        loss = (now.output_gradient or 0.0) / (first.output_gradient or math.inf)
    return min((now.largest_std or 0.0) / max(first.largest_std or math.inf, 1.0), loss * LOSS_LAG)


def vanishing(context: RuleContext) -> Finding | None:
    ratios, limit = [digest.first_ratio for digest in context.recent[-FEWEST_IN_A_TREND:]], context.limits.faded
    was_open = not context.is_fresh or any((digest.first_ratio or 0) > limit for digest in context.opening)
    has_faded = len(ratios) == FEWEST_IN_A_TREND and all(r is not None and r < limit for r in ratios)
    if not (was_open and has_faded) or context.is_solved:
        return None
    name, cause = first_trunk_layer(context.first_graph, context.record.layers) or "", context.blame_for_damage()
    share = ratios[-1] or 0.0
    message = f"Vanishing gradients: {layer(name)} gets {number(share)} of the last layer's gradient. "
    evidence = {"grad_norm_ratio": share}
    advice = damage_advice(cause)
    return Finding(
        "vanishing", "warning", cause, message + damage_reason(cause), (name,), evidence=evidence, advice=advice
    )


def dead_units(context: RuleContext) -> Finding | None:
    graph, layers = context.first_graph, context.record.layers
    dead = {name: stats.dead_fraction or 0.0 for name, stats in layers.items()}
    dead = {name: share for name, share in dead.items() if share >= context.limits.dead}
    if graph is None or not dead:
        return None
    nodes = [
        node
        for node in graph.nodes
        if node.dead is not None and node.dead < context.limits.dead and node.size >= FEWEST_DEAD_VALUES and node.inputs
        if node.layer in dead or graph.nodes[node.inputs[0]].layer in dead
    ]
    if not graph.blocks(nodes) or context.is_solved:
        return None
    name, cause = next(iter(dead)), context.blame_for_damage()
    message = f"Dead units: {dead[name]:.0%} of {layer(name)} has died since the start. {damage_reason(cause)}"
    evidence = {"dead_fraction": dead[name], "largest_update": context.peak_update}
    return Finding("dead-units", "warning", cause, message, tuple(dead), evidence=evidence, advice=damage_advice(cause))


def collapse(context: RuleContext) -> Finding | None:
    """An output with a large mean may vary little and be right, so its variation must not have grown either."""
    first, recent, course = context.opening[0], context.recent[-FEWEST_IN_A_TREND:], context.course
    if not first.signal_share or context.age < context.limits.plateau_steps or not course.is_steady:
        return None
    if not _can_show_collapse(context):
        return None
    limit = min(context.limits.collapsed, first.signal_share * context.limits.collapsed_since_start)
    is_right = course.constant is not None and course.level < context.limits.plateau * course.constant
    if is_right or not all(digest.signal_share is not None and digest.signal_share < limit for digest in recent):
        return None
    now = recent[-1]
    if (now.signal or 0.0) > SOUND_SCALE * (first.signal or 0.0):
        return None
    name = next(name for name, stats in reversed(list(context.record.layers.items())) if stats.grad_norm is not None)
    message = (
        f"Collapse: the output no longer depends on the input. Only {number(now.signal_share or 0)} of what "
        f"{layer(name)} gives differs between samples, where {number(first.signal_share)} did at step {first.step}."
    )
    evidence = {"signal_share": now.signal_share or 0.0, "first_signal_share": first.signal_share}
    cause = context.blame_for_damage(has_blown_up=False)
    message += f" {damage_reason(cause)}" * (cause != "unknown")
    advice = (PUSH_APART,) if cause == "unknown" else damage_advice(cause)
    return Finding("collapse", "warning", cause, message, (name,), evidence=evidence, advice=advice)


def _can_show_collapse(context: RuleContext) -> bool:
    """A few samples may be alike, and a value function is right to give much the same for neighbouring states."""
    rows = max((head.samples for head in context.loss_graph.heads), default=FEWEST_ROWS)
    return rows >= FEWEST_ROWS and (context.course.is_measure or context.record.direction_spread is not None)


RULES = (
    Rule("exploding", exploding, "later", Rank.SYMPTOM + 10, symptom_of="blow-up"),
    Rule("vanishing", vanishing, "later", Rank.SYMPTOM + 30, symptom_of="stall", leads_to=("stall",)),
    Rule("dead-units", dead_units, "later", Rank.SYMPTOM + 50, symptom_of="stall", leads_to=("stall",)),
    Rule("collapse", collapse, "later", Rank.SYMPTOM + 95, symptom_of="stall", leads_to=("stall",)),
)
