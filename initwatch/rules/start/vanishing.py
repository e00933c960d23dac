"""The signal, or the gradient, shrinks layer by layer until the first layers cannot learn."""

from __future__ import annotations

from initwatch.analysis import gains
from initwatch.analysis.gains import Chain
from initwatch.analysis.graph import Graph, Stage, ratio
from initwatch.analysis.zeros import FACTOR_ROLES, gates_in_series, stuck_weights
from initwatch.findings import Finding
from initwatch.planning.plans import LARGER, LEVEL_ENOUGH, Remedy
from initwatch.planning.schemes import Schemes
from initwatch.rules.context import RuleContext, first_trunk_layer
from initwatch.rules.phrases import layer, layers_of, listed, number, typical_stage
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.start.dead_units import dead_nodes
from initwatch.rules.thresholds import FEWEST_IN_A_TREND, ROUNDING_FLOOR

NOTABLE_SHARE = 0.07
"""A first layer that gets less of the gradient than this makes the clearest headline."""


def at_start(context: RuleContext) -> Finding | None:
    graph = context.graph
    for trunk in graph.trunks:
        chains = [Chain.of(trunk, gain).watched(graph) for gain in (gains.forward, gains.backward)]
        if fading := [chain for chain in chains if fades(chain, context)]:
            chain = fading[-1] if _is_lost_in_rounding(trunk) else fading[0]
            return _fading(context, trunk, chain, is_forward=chain is chains[0])
        silent = next((stage for stage in trunk if stage.forward_gain == 0), None)
        if silent is not None and (_is_flat(graph, silent) or stuck_weights(graph) or dead_nodes(context)):
            blocked = layer(silent.weighted[0].layer)
            message = f"Vanishing gradients: no signal gets past {blocked}, so no gradient gets back through it."
            return Finding("vanishing", "error", "init", message, layers_of(silent.weighted), evidence={"gain": 0.0})
    gates, limits = gates_in_series(graph), context.limits
    if gates and len(gates) >= (limits.zero_gates_adaptive if context.is_adaptive else limits.zero_gates):
        message = (
            f"Vanishing gradients: {listed([gate.name for gate in gates])} all start at zero, with no way around them. "
            "Each gets a useful gradient only once the others have grown."
        )
        return Finding("vanishing", "warning", "init", message, layers_of(gates), evidence={"zero_gates": len(gates)})
    return None


def _is_lost_in_rounding(trunk: list[Stage]) -> bool:
    """From there on the signal is noise, with a gain of 1, and only the gradient shows what a layer passes on."""
    shares = (ratio(stage.start.signal, stage.start.rms) for stage in trunk)
    return sum(share is not None and share < ROUNDING_FLOOR for share in shares) >= FEWEST_IN_A_TREND


def _is_flat(graph: Graph, stage: Stage) -> bool:
    """No zero shuts it, so its activation sits where the curve is flat, as GELU's is far below zero."""
    factors = (weight for node in stage.nodes for weight in graph.weights_of(node, {*FACTOR_ROLES, "buffer", "other"}))
    is_gate = any(weight.is_zero for weight in factors) or any(node.constant == 0 for node in stage.nodes)
    is_fed = any(n.kind == "activation" and n.inputs and graph.nodes[n.inputs[0]].rms for n in stage.nodes)
    return stage.is_plain and is_fed and not is_gate and graph.is_fresh(stage.weighted)


def fades(chain: Chain, context: RuleContext) -> bool:
    """Whether the fresh stages shrink the signal too far, with no trained stage to make up for it."""
    fresh = max(chain.fresh(context.graph).without_weakest, chain.without_weakest)
    is_faint = fresh < context.vanishing_limit or chain.without_weakest < context.limits.vanishing_trained
    return is_faint and chain.total < 1


def _fading(context: RuleContext, trunk: list[Stage], chain: Chain, *, is_forward: bool) -> Finding:
    shrinking = chain.driving()
    what = "signal" if is_forward else "gradient"
    evidence = {"gain_per_layer": shrinking.typical, f"{what}_gain": chain.total}
    name = first_trunk_layer(context.graph, context.record.layers)
    share = None if name is None else context.record.layers[name].grad_norm_ratio
    if share and share < NOTABLE_SHARE:
        evidence["grad_norm_ratio"] = share
        symptom = f"Vanishing gradients: {layer(name)} gets {number(share)} of the last layer's gradient."
    else:
        symptom = f"Vanishing {what}: {number(chain.total)} of it is left after {len(chain.stages)} layers."
    first = shrinking.stages[0]
    onset = "" if first in trunk[:2] else f", from {layer(first.weighted[0].layer)} on"
    stage = typical_stage(shrinking.stages, context.record)
    message = f"{symptom} Each {stage} passes on {number(shrinking.typical)} of the {what}{onset}."
    layers = layers_of(node for stage in shrinking.stages for node in stage.weighted)
    return Finding("vanishing", "warning", "init", message, layers, evidence=evidence)


def remedy(context: RuleContext) -> Remedy:
    gates = gates_in_series(context.graph)
    too_many = gates if len(gates) >= context.limits.zero_gates else []
    return Remedy(LARGER, list(map(Schemes(context.graph).edit, too_many)), rest_gain=LEVEL_ENOUGH)


RULES = (Rule("vanishing", at_start, "start", Rank.START + 5, leads_to=("stall",), remedy=remedy),)
