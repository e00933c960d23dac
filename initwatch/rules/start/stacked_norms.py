"""Many normalised layers with no skips, through which a gradient grows at any scale of the weights."""

from __future__ import annotations

from dataclasses import replace

from initwatch.analysis import gains
from initwatch.analysis.gains import Chain
from initwatch.analysis.graph import Graph
from initwatch.findings import Advice, Finding
from initwatch.planning.edits import Edit, filled
from initwatch.planning.plans import Remedy
from initwatch.planning.schemes import RELU_FAMILY, SOFT_RELUS, Schemes
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layer, layers_of, number, typical_stage
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.start.suspects import as_suspect
from initwatch.rules.thresholds import FEWEST_IN_A_TREND, SOUND_NORM_GAIN, SOUND_SCALE

SHIFT = 2.0
"""With this bias a ReLU is nearly linear on a normalised input, and the growth per layer falls from 1.21 to 1.01."""
SMALL_GAIN = 0.3
"""The same for a tanh or a sigmoid, which are nearly linear around zero."""
ADD_SKIPS = Advice("add-skip-connections", "Add skip connections, or use fewer layers.")


def is_their_doing(graph: Graph, growing: Chain) -> bool:
    """Whether most of the growth comes from plain normalised layers whose own weights and gains are not to blame."""
    normalised = growing.only(lambda stage, _: stage.is_normalised and stage.layers_in_series > 0)
    weights = [weight for stage in growing.stages for node in stage.weighted for weight in graph.weights_of(node)]
    norm_gains = [w for stage in growing.stages for node in stage.nodes for w in graph.weights_of(node, ["gain"])]
    return (
        len(normalised.stages) >= FEWEST_IN_A_TREND
        and gains.is_most_of(normalised.total, growing.total)
        and all(graph.follower(graph.node_of(w)).is_normalised for w in weights if w.gain > SOUND_SCALE)
        and all(weight.rms < SOUND_NORM_GAIN for weight in norm_gains)
    )


def _stack(context: RuleContext, limit: float) -> Chain | None:
    graph = context.graph
    for trunk in graph.trunks:
        chain = Chain.of(trunk, gains.backward).watched(graph)
        growing = chain.growing()
        allowance = 1 if gains.is_most_of(growing.fresh(graph).total, limit) else context.limits.trained_allowance
        if is_their_doing(graph, growing) and chain.gradient_growth > limit * allowance:
            return chain
    return None


def _check(context: RuleContext, limit: float) -> Finding | None:
    if (chain := _stack(context, limit)) is None:
        return None
    growing = chain.growing()
    message = (
        f"Exploding gradients: the input of {layer(chain.stages[0].weighted[0].layer)} gets {number(chain.total)} "
        f"times the last layer's gradient. Each {typical_stage(growing.stages, context.record)} multiplies it by "
        f"{number(growing.typical)}, as normalisation does at any scale of the weights."
    )
    layers = layers_of(node for stage in growing.stages for node in stage.weighted)
    evidence = {"gain_per_layer": growing.typical, "gradient_gain": chain.total}
    finding = Finding("stacked-norms", "warning", "init", message, layers, evidence=evidence)
    return (
        finding if _straightened(context.graph, chain) else replace(finding, cause="architecture", advice=(ADD_SKIPS,))
    )


def _straightened(graph: Graph, chain: Chain) -> list[Edit]:
    """Move each norm's output to where the activation that follows is nearly linear."""
    edits: list[Edit] = []
    for norm in (node for stage in chain.stages for node in stage.nodes if graph.weights_of(node, ["gain"])):
        activation = graph.follower(norm).activation
        if activation and activation.operation in RELU_FAMILY | SOFT_RELUS:
            edits += (filled(bias, SHIFT, "reset-bias") for bias in graph.weights_of(norm, ["bias"]))
        elif activation:
            edits += (filled(gain, SMALL_GAIN, "reinitialize") for gain in graph.weights_of(norm, ["gain"]))
    return edits


def remedy(context: RuleContext) -> Remedy:
    graph, chain = context.graph, _stack(context, context.limits.exploding_backward)
    if chain is None:
        return Remedy()
    schemes = Schemes(graph)
    hidden = (w for stage in chain.stages for node in stage.weighted for w in graph.weights_of(node, ["matrix"]))
    matrices = [schemes.orthogonal(weight, 1.0) for weight in hidden if weight.name not in graph.head_weights]
    advice = "Start the stack nearly linear, with orthogonal weights and activations that begin on a straight part:"
    return Remedy(edits=[*_straightened(graph, chain), *matrices], advice=advice)


_RULE = Rule(
    "stacked-norms",
    lambda context: _check(context, context.limits.exploding_normalised),
    "start",
    Rank.START + 2,
    remedy=remedy,
)
RULES = (_RULE, as_suspect(_RULE, lambda context: _check(context, context.limits.exploding_backward)))
