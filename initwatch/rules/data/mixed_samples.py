"""Samples that flow into each other, through a layer that runs along the batch or a reshape that scrambles it."""

from __future__ import annotations

from initwatch.analysis.axes import is_leading, origins, sample_axis
from initwatch.analysis.loss import LossGraph
from initwatch.dataflow import Node, Span
from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.mistakes import mistake
from initwatch.rules.phrases import layer
from initwatch.rules.rule import Rank, Rule

TRANSPOSE = Advice(
    "transpose", "Move dimensions with transpose() or permute(). Use view() and reshape() only to split or join them."
)
BATCH_FIRST = Advice(
    "set-batch-first",
    "Set batch_first to match the input: torch's recurrent and attention layers take (time, batch, features) unless "
    "they are built with batch_first=True.",
)
OTHER_DIM = Advice("change-axis", "Take it over the dimension that holds each sample's positions.")


def scrambled(context: RuleContext) -> Finding | None:
    loss = context.loss_graph
    in_order = [
        node.span.along for node in loss.live if node.span and (_is_sequential(node) or "conv" in node.operation)
    ]
    for axes in (*in_order, *(axes for layout in loss.predictions for axes in layout)):
        for axis in axes:
            if axis.moved is not None:
                message = (
                    f"Values scrambled: {axis.moved.operation} puts an axis of length {axis.size} in another place, "
                    "which only a transpose can do. A view or reshape keeps the values in their old order, so it "
                    "mixes those of different samples or positions."
                )
                return mistake("mixed-samples", axis.moved, message, TRANSPOSE)
    return None


def along_batch(context: RuleContext) -> Finding | None:
    loss = context.loss_graph
    spans = [(node, node.span) for node in loss.live if node.span and _is_sequential(node)]
    followed = {origin for _, span in spans for origin in origins(span.along)}
    for node, span in spans:
        if _spans_samples(loss, node, span) or _crosses_time(loss, span, followed):
            is_softmax = node.kind == "softmax"
            message = (
                f"Samples mix: {'softmax' if is_softmax else 'the ' + node.kind + ' layer'} in {layer(node.layer)} "
                f"runs across the batch, and takes its {span.width} samples for the positions of one sequence."
            )
            message += "" if is_softmax else " Its batch_first does not match its input."
            return mistake("mixed-samples", node, message, OTHER_DIM if is_softmax else BATCH_FIRST)
    return None


def positions_across(context: RuleContext) -> Finding | None:
    loss = context.loss_graph
    encodings = [(node, node.span) for node in loss.used if node.span and node.kind == "sum"]
    attentions = [(node, node.span) for node in loss.live if node.span and node.kind == "attention"]
    numbered = {origin for _, span in encodings for origin in origins(span.along)}
    if not attentions or any(numbered & origins(span.along) for _, span in attentions):
        return None
    attention, attended = attentions[0]
    for node, span in encodings:
        if (span.along, span.beside) == (attended.beside[:1], attended.along) and len(
            origins(span.along + span.beside)
        ) == 2:
            is_encoding_wrong = any(sample_axis(layout) in span.along for layout in loss.predictions)
            message = (
                "Samples and positions mixed up: the position encoding varies along a dimension of length "
                f"{span.width}, and attention in {layer(attention.layer)} runs along the other. One of "
                "them runs across the batch, so batch_first does not match."
            )
            return mistake("mixed-samples", node if is_encoding_wrong else attention, message, BATCH_FIRST)
    return None


def flattened_apart(context: RuleContext) -> Finding | None:
    """Targets that are the input one position on show the order in which they were flattened."""
    for node, target in context.loss_graph.comparisons:
        rows = [axis.origin for axis in target.layout[0]] if target.copies and target.layout else []
        if target.copies and rows == [(target.copies[0][0], 1), (target.copies[0][0], 0)]:
            message = (
                "Samples mix: the predictions and the targets are flattened in different orders, one with the batch "
                "first and one with time first. Each prediction meets the target of another sample or position."
            )
            return mistake("mixed-samples", node, message, TRANSPOSE)
    return None


def _is_sequential(node: Node) -> bool:
    return node.kind in ("recurrent", "attention", "softmax")


def _spans_samples(loss: LossGraph, node: Node, span: Span) -> bool:
    """There is one prediction for each place along the layer, and none for each of the rows that it keeps apart."""
    rows = [axis for axis in span.beside if not axis.is_features and axis not in span.along]
    if not (origins(rows) - origins(span.along) if node.kind == "softmax" else rows) or len(span.along) != 1:
        return False
    is_batch = is_leading(span.along) or node.kind != "softmax"
    return (
        is_batch and bool(loss.predictions) and all(sample_axis(layout) == span.along[0] for layout in loss.predictions)
    )


def _crosses_time(loss: LossGraph, span: Span, followed: set[tuple[int, ...]]) -> bool:
    """Targets that are the input one position on show which axis is time, and no layer runs along that one."""
    times = {target.copies[0] for _, target in loss.comparisons if target.copies and target.copies[1]}
    unfollowed = (times - followed) & origins(span.beside)
    return any((node, 1 - position) in origins(span.along) for node, position in unfollowed)


RULES = (
    Rule("mixed-samples", scrambled, "traced", Rank.MISTAKE + 50),
    Rule("mixed-samples", along_batch, "traced", Rank.MISTAKE + 51),
    Rule("mixed-samples", positions_across, "traced", Rank.MISTAKE + 52),
    Rule("mixed-samples", flattened_apart, "traced", Rank.MISTAKE + 53),
)
