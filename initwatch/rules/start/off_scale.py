"""One layer, or a few, far larger than the rest."""

from __future__ import annotations

from initwatch.analysis.graph import Graph, ratio
from initwatch.dataflow import MATRIX_ROLES, Weight
from initwatch.findings import Finding
from initwatch.planning.edits import normal
from initwatch.planning.plans import SMALLER, Remedy
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_of, listed, number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import LARGE_BESIDE_TOKENS, SMALLEST_SOURCE, SOUND_SCALE, Thresholds

TABLE_ROLES = ("embedding", "shift")


def check(context: RuleContext) -> Finding | None:
    graph = context.graph
    culprits = {w: size for w in graph.weights.values() if (size := _excess(context, w)) and w.layer in graph.selected}
    if not culprits:
        return None
    worst = max(culprits, key=culprits.__getitem__)
    measure = (
        "the signal that it is added to"
        if worst.role in TABLE_ROLES
        else "the size that would leave its input's scale unchanged"
    )
    message = f"Off scale: {worst.name} has size {number(worst.rms)}, about {number(culprits[worst])} times {measure}."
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
        drowned = drowned_signal(graph, weight, limits)
        return drowned and weight.rms / drowned
    return size if size > limit else None


def drowned_signal(graph: Graph, table: Weight, limits: Thresholds) -> float | None:
    """The size of what a fresh position table is added to, if it leaves the samples all but alike."""
    if table.role not in TABLE_ROLES or table.like or not table.trainable or table.trained is not False:
        return None
    node = graph.node_of(table)
    for total in [node] if table.role == "shift" else graph.consumers[node.index]:
        others = (graph.nodes[index] for index in total.inputs if index != node.index)
        source = max(others, key=lambda n: n.signal or 0.0, default=node)
        # Beside anything but tokens, a table of ordinary size shows that the data are small.
        is_large = table.rms > (LARGE_BESIDE_TOKENS if source.kind == "embedding" else SOUND_SCALE)
        is_culprit = total.kind == "sum" and is_large and (total.rms or 0.0) < SOUND_SCALE * table.rms
        is_inside = graph.end is not None and graph.depth[total.index] < graph.depth[graph.end.index]
        if is_culprit and is_inside and 0 < (ratio(total.signal, total.rms) or 0.0) < limits.drowned:
            return source.signal
    return None


def remedy(context: RuleContext) -> Remedy:
    sizes = (
        (weight, drowned_signal(context.graph, weight, context.limits)) for weight in context.graph.weights.values()
    )
    return Remedy(SMALLER, [normal(table, size) for table, size in sizes if size])


RULES = (Rule("off-scale", check, "start", Rank.START + 35, remedy=remedy),)
