"""A position table so much larger than the input that it is added to that all samples look alike."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from initwatch.analysis.graph import ratio
from initwatch.dataflow import Node, Weight
from initwatch.findings import Advice, Finding
from initwatch.planning.edits import normal
from initwatch.planning.plans import Remedy
from initwatch.planning.schemes import Schemes
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_of, number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.start.suspects import as_suspect
from initwatch.rules.thresholds import LARGE_BESIDE_TOKENS, SOUND_SCALE

SCALE_TOKENS = Advice(
    "increase-variance",
    "Multiply the token embeddings by about {factor} before adding the positions. The table cannot be drawn larger, "
    "as it also makes the logits.",
)


@dataclass(frozen=True)
class _Drowning:
    total: Node
    signal: float
    tokens: Weight | None
    table: Weight | None
    """None if the positions are fixed, and so are not ours to change."""


def _drownings(context: RuleContext, *, any_size: bool) -> Iterator[_Drowning]:
    graph, limits = context.graph, context.limits
    for total in graph.nodes:
        if total.kind != "sum" or graph.end is None or graph.depth[total.index] >= graph.depth[graph.end.index]:
            continue
        share, size = ratio(total.signal, total.rms) or 0.0, total.rms or 0.0
        if not 0 < share < max(limits.drowned, limits.drowned_tokens):
            continue
        terms = [graph.nodes[index] for index in total.inputs]
        terms.sort(key=lambda node: (node.size, node.signal or 0.0), reverse=True)  # what differs by sample first
        source = graph.nodes[terms[0].inputs[0]] if terms[0].kind == "scale" else terms[0]
        tokens = next(iter(graph.weights_of(source, ["embedding"])), None) if source.kind == "embedding" else None
        tables = [w for node in (total, *terms[1:]) for w in graph.weights_of(node, ["embedding", "shift"])]
        tables = [table for table in tables if len(table.shape) > 1]
        table = next((w for w in tables if w.trainable and not w.is_patterned and size < SOUND_SCALE * w.rms), None)
        # Beside anything but tokens, a table of ordinary size shows that the data are small.
        smallest = SOUND_SCALE if tokens is None else 0.0 if any_size else LARGE_BESIDE_TOKENS
        is_drowned = size > smallest and share < (limits.drowned_tokens if tokens else limits.drowned)
        culprit = table or (tokens if (terms[0].rms or 0.0) * SOUND_SCALE < size else None)
        if is_drowned and culprit and culprit.trained is False and culprit.layer in graph.selected:
            yield _Drowning(total, terms[0].signal or 0.0, tokens, table)


def _check(context: RuleContext, *, any_size: bool = False) -> Finding | None:
    found = next(_drownings(context, any_size=any_size), None)
    if found is None or not found.signal:
        return None
    excess = (found.total.rms or 0.0) / found.signal
    message = (
        f"Drowned input: {found.table.name if found.table else 'the fixed position encoding'} is {number(excess)} "
        f"times the size of the {'token embeddings' if found.tokens else 'input'} that it is added to, so all samples "
        "look nearly alike to the layers after it."
    )
    advice = Advice(SCALE_TOKENS.action, SCALE_TOKENS.message.format(factor=number(excess)))
    layers = layers_of(filter(None, [found.table or found.tokens]))
    by_hand = () if remedy(context).edits else (advice,)
    return Finding("drowned-input", "warning", "init", message, layers, evidence={"excess": excess}, advice=by_hand)


def remedy(context: RuleContext) -> Remedy:
    edits = []
    for found in _drownings(context, any_size=True):
        if found.table:
            edits.append(normal(found.table, found.signal))
        elif found.tokens and found.signal and not Schemes(context.graph).is_tied(found.tokens):
            edits.append(normal(found.tokens, found.tokens.rms * (found.total.rms or 0.0) / found.signal))
    return Remedy(edits=edits, advice="Give the tokens and the positions the same size:")


_RULE = Rule("drowned-input", _check, "start", Rank.START + 36, leads_to=("stall",), remedy=remedy)
RULES = (_RULE, as_suspect(_RULE, lambda context: _check(context, any_size=True)))
