"""One layer, or a few, far larger than the rest."""

from __future__ import annotations

from initwatch.dataflow import MATRIX_ROLES, Weight
from initwatch.findings import Finding
from initwatch.planning.plans import SMALLER, Remedy
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_of, listed, number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.start.large_targets import matches_large_targets
from initwatch.rules.thresholds import SMALLEST_SOURCE, SOUND_SCALE


def check(context: RuleContext) -> Finding | None:
    graph = context.graph
    culprits = {w: size for w in graph.weights.values() if (size := _excess(context, w)) and w.layer in graph.selected}
    if not culprits or matches_large_targets(context):
        return None
    worst = max(culprits, key=culprits.__getitem__)
    excess = number(culprits[worst])
    message = f"Off scale: {worst.name} has size {number(worst.rms)}, about {excess} times what suits its input."
    if others := [weight.name for weight in culprits if weight is not worst]:
        message += f" Also too large: {listed(others)}."
    return Finding("off-scale", "warning", "init", message, layers_of(culprits), evidence={"gain": culprits[worst]})


def _excess(context: RuleContext, weight: Weight) -> float | None:
    graph, limits = context.graph, context.limits
    if weight.like or weight.multiplier is None or not weight.rms < limits.garbage:
        return None
    node = graph.node_of(weight)
    if weight.role in MATRIX_ROLES:
        common = abs(weight.mean) * weight.multiplier * weight.fan_in
        if max(weight.gain, common) < limits.off_scale_recurrent:
            return None
        follower = graph.follower(node)
        source = graph.nodes[node.inputs[0]].rms if node.inputs else None
        # Large weights are right for small inputs, and before a small constant.
        damping = min(follower.factor, 1.0) * min(max(source or 1.0, SMALLEST_SOURCE) * SOUND_SCALE, 1.0)
        size, limit = weight.gain * damping, limits.off_scale
        if weight.trained:
            limit *= limits.trained_layer_allowance
        elif follower.is_normalised:
            limit = limits.off_scale_normalised
        elif weight.role == "recurrent":
            size, limit = max(weight.gain, common * (weight.trained is False)), limits.off_scale_recurrent
        elif size <= limit and weight.trainable and not weight.is_constant:
            size, limit = common * damping, limits.common_gain
    elif weight.role == "bias" and weight.name not in graph.head_weights and not weight.trained:
        size, limit = weight.rms, limits.large_bias
        if size > limit and graph.follower(node).is_normalised:
            return None
    else:
        return None
    return size if size > limit else None


RULES = (Rule("off-scale", check, "start", Rank.START + 35, remedy=lambda _: Remedy(SMALLER)),)
