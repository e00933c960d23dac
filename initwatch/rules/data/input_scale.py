"""Inputs far from unit scale, with nothing in the model to bring them back."""

from __future__ import annotations

from initwatch.analysis.graph import Stage, ratio
from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import NORMALISE_INPUTS, layer, layers_of, number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import MADE_UP

USE_REAL_BATCH = Advice("use-real-data", "Check the data loader, and give check() a real batch.")


def check(context: RuleContext) -> Finding | None:
    graph, limits, adaptive = context.graph, context.limits, context.is_adaptive
    if graph.inputs and all(node.rms == 0 for node in graph.inputs):
        message = "Inputs off scale: every input is zero, so nothing can be said about the weights."
        return Finding(
            "input-scale", "warning", "data", message, evidence={"input_size": 0.0}, advice=(USE_REAL_BATCH,)
        )
    large = context.large_input
    if large is not None:
        saturates = any((node.saturated or 0.0) > limits.saturated_alone for node in large.nodes)
        limit = limits.large_inputs_adaptive if adaptive and not saturates else limits.large_inputs
        if (large.start.rms or 0.0) > limit:
            return _finding(large, f"have size {number(large.start.rms or 0)}, where about 1 is expected")
    limit = limits.small_inputs_adaptive if adaptive else limits.small_inputs
    for first, *_ in graph.trunks:
        # Both as they arrive and after the first stage, in which a norm or a large weight may make up for it.
        shares = [ratio(node.signal, max(node.rms or 0.0, 1.0)) for node in (first.start, first.end)]
        if shares[0] and shares[0] < limit and shares[1] is not None and shares[1] < MADE_UP * limit:
            return _finding(first, f"differ by only {number(first.start.signal or 0)} from sample to sample")
    return None


def _finding(stage: Stage, problem: str) -> Finding:
    message = f"Inputs off scale: the values that reach {layer(stage.weighted[0].layer)} {problem}."
    evidence = {"input_size": stage.start.rms or 0.0, "input_mean": stage.start.mean or 0.0}
    layers = layers_of(stage.weighted[:1])
    return Finding("input-scale", "warning", "data", message, layers, evidence=evidence, advice=(NORMALISE_INPUTS,))


RULES = (Rule("input-scale", check, "traced", Rank.DATA),)
