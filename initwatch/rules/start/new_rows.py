"""Rows added to a trained embedding or head, at a scale that has nothing to do with the trained ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from initwatch.analysis.graph import Graph
from initwatch.analysis.training import mostly_trained
from initwatch.dataflow import Node, OddRows, Weight
from initwatch.findings import Finding
from initwatch.planning.edits import Edit, normal
from initwatch.planning.plans import Remedy
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_of, number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.start.suspects import as_suspect
from initwatch.rules.thresholds import SOUND_SCALE

JITTER = 0.1
"""The new rows' spread around the mean of the old, as a share of the old rows' size: enough to tell them apart."""


def _extended(graph: Graph) -> Iterator[tuple[Weight, OddRows, Node | None]]:
    """The trained tables and heads whose last rows stand apart, each with the node at which it makes logits."""
    is_pretrained = mostly_trained(graph.weights.values())
    for weight in graph.weights.values():
        if weight.odd_rows and (weight.trained or is_pretrained) and weight.layer in graph.selected and not weight.like:
            head = next((node for node in graph.heads if weight.name in node.weights), None)
            if weight.role == "embedding" or (head and weight.unit_axis == 0):
                yield weight, weight.odd_rows, head


def _is_large(rows: OddRows) -> bool:
    return rows.size > SOUND_SCALE * rows.usual_size


def _outbids(context: RuleContext, weight: Weight, rows: OddRows, head: Node | None) -> bool:
    """Whether the new rows' logits lie far above the old ones, by being large or as the old are far below 0."""
    if head is None or not head.inputs:
        return False
    graph, limit = context.graph, context.limits.tied_logits
    if _is_large(rows):
        features = (graph.nodes[head.inputs[0]].rms or 0.0) * weight.shape[1] ** 0.5
        return rows.size * features * graph.follower(head).factor > limit
    old_share = rows.start / weight.shape[0]  # the new rows' logits are about 0, and add nothing
    mean = (head.mean or 0.0) / old_share
    spread = max((head.rms or 0.0) ** 2 / old_share - mean**2, 0.0) ** 0.5
    return rows.size < rows.usual_size and -mean > limit + spread


def at_start(context: RuleContext) -> Finding | None:
    found = [(weight, rows) for weight, rows, head in _extended(context.graph) if _outbids(context, weight, rows, head)]
    return _finding(found, "Their logits take nearly all of the probability from the trained ones.")


def in_hindsight(context: RuleContext) -> Finding | None:
    found = [(weight, rows) for weight, rows, _ in _extended(context.graph) if _is_large(rows)]
    return _finding(found, "The trained layers have never seen values of that size.")


def _finding(found: list[tuple[Weight, OddRows]], effect: str) -> Finding | None:
    if not found:
        return None
    weight, rows = found[0]
    message = (
        f"New rows: the last {weight.shape[0] - rows.start} rows of {weight.name} have size {number(rows.size)}, and "
        f"its trained rows {number(rows.usual_size)}. {effect}"
    )
    evidence = {"first_new_row": rows.start, "new_size": rows.size, "trained_size": rows.usual_size}
    return Finding("new-rows", "warning", "init", message, layers_of(w for w, _ in found), evidence=evidence)


def _like_the_rest(weight: Weight, start: int, std: float) -> Edit:
    edit = normal(weight, std, "reinitialize")
    return replace(edit, std=None, rows=(start, weight.shape[0]), around_earlier_rows=True, is_lossless=True)


def remedy(context: RuleContext) -> Remedy:
    graph, edits = context.graph, []
    for weight, rows, head in _extended(graph):
        if weight.trainable and (_is_large(rows) or _outbids(context, weight, rows, head)):
            edits.append(_like_the_rest(weight, rows.start, JITTER * rows.usual_size))
            edits += (
                _like_the_rest(bias, rows.start, 0.0) for bias in (graph.weights_of(head, ["bias"]) if head else ())
            )
    return Remedy(edits=edits, advice="Start the new rows at the mean of the trained ones:")


_RULE = Rule("new-rows", at_start, "start", Rank.START - 5, remedy=remedy)
RULES = (_RULE, as_suspect(_RULE, in_hindsight))
