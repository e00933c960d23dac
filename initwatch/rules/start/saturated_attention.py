"""Attention that starts one-hot passes almost no gradient to its queries and keys."""

from __future__ import annotations

from statistics import median

from initwatch.analysis.graph import PASS_THROUGH, Graph
from initwatch.dataflow import Node
from initwatch.findings import Finding
from initwatch.planning.plans import SMALLER, Remedy
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_of
from initwatch.rules.rule import Rank, Rule


def check(context: RuleContext) -> Finding | None:
    graph, limits = context.graph, context.limits
    scores = {node: source for node in graph.nodes if node.peak is not None and (source := _scores(graph, node))}
    peaked = [
        node
        for node, source in scores.items()
        if (node.peak or 0.0) > limits.attention_peak
        if node is source or (source.rms or 0.0) > limits.attention_scores
    ]
    if not peaked or context.large_input:
        return None
    targets = {scores[node].index for node in peaked}
    dense = (node for node in graph.nodes if node.kind == "dense" and graph.is_fresh([node]))
    projections = [node for node in dense if (met := graph.follower(node).attention) and met.index in targets]
    # Large embeddings saturate a post-norm model's first layer alone, and it trains all the same.
    too_large = any(weight.gain > limits.attention_gain for node in projections for weight in graph.weights_of(node))
    if not projections or not (too_large or 2 * len(peaked) > len(scores)):
        return None
    peak = median(node.peak or 0.0 for node in peaked)
    message = (
        f"Saturated attention: in {len(peaked)} of {len(scores)} attention layers one key takes {peak:.0%} of each "
        "query's weight before any training. The query and key projections are too large."
    )
    evidence = {"largest_probability": peak}
    return Finding("saturated-attention", "warning", "init", message, layers_of(projections), evidence=evidence)


def _scores(graph: Graph, node: Node) -> Node | None:
    """The product of queries and keys behind a softmax; None for any other softmax, such as a router's."""
    while node.kind in {"softmax", *PASS_THROUGH} and node.inputs:
        node = graph.nodes[max(node.inputs, key=graph.depth.__getitem__)]
    return node if node.kind == "attention" or (node.kind == "product" and node.operation != "mul") else None


RULES = (Rule("saturated-attention", check, "start", Rank.START + 50, remedy=lambda _: Remedy(SMALLER)),)
