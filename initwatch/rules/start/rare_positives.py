"""A yes-or-no head that starts at even odds, where almost every answer is no."""

from __future__ import annotations

import math
from dataclasses import dataclass

from initwatch.analysis.graph import Graph
from initwatch.dataflow import LOGISTIC, Node, Weight
from initwatch.findings import Advice, Finding
from initwatch.planning.edits import filled
from initwatch.planning.plans import Remedy
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_listed, layers_of, number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.start.suspects import as_suspect

NO_PRIOR = -2.0
"""A mean logit above this, a probability of 0.12, shows that nobody has set a prior."""
UNBALANCED = 0.8
"""The gradient's sum over the sum of its sizes. A loss that weights the positives up brings it near 0."""
USUAL_PRIOR = 0.01
"""RetinaNet's. The repair goes only half of the way from there to the base rate, as losses often clamp at 1e-4."""


@dataclass(frozen=True)
class _Head:
    layers: list[Node]
    rate: float
    """Of the targets that are positive, which are those whose gradient asks for a larger logit."""
    push: float
    """The loss's slope along a shift of all the logits."""
    biases: list[Weight]
    """Empty unless they feed these logits alone."""

    @property
    def prior_bias(self) -> float:
        prior = math.sqrt(self.rate * max(self.rate, USUAL_PRIOR))
        return math.log(prior / (1 - prior))


def _head(context: RuleContext) -> _Head | None:
    graph = context.graph
    readers: dict[int, Node] = {}
    for node in graph.nodes:
        if node.operation in LOGISTIC and node.inputs and (signs := node.gradient_signs):
            is_rare = signs.negative < context.limits.rare_positives and signs.net > UNBALANCED * signs.total
            if is_rare and (graph.nodes[node.inputs[0]].mean or 0.0) > NO_PRIOR:
                readers.setdefault(node.inputs[0], node)
    found = [(graph.nodes[index], node.gradient_signs) for index, node in readers.items() if node.gradient_signs]
    found = [(logits, signs) for logits, signs in found if graph.is_fresh(_heads_above(graph, logits))]
    if not any(signs.negative for _, signs in found):
        return None
    layers = list({head.index: head for logits, _ in found for head in _heads_above(graph, logits)}.values())
    count = sum(signs.size for _, signs in found)
    rate = sum(signs.negative * signs.size for _, signs in found) / count
    is_whole = all(signs.size >= logits.size for logits, signs in found)
    biases = [bias for head in layers for bias in graph.weights_of(head, ["bias"]) if is_whole]
    return _Head(layers, rate, sum(signs.net for _, signs in found), biases)


def _heads_above(graph: Graph, node: Node) -> list[Node]:
    return [layer for layer in graph.layers_feeding(node) if layer in graph.heads]


def at_start(context: RuleContext) -> Finding | None:
    """A loss that is summed over the negatives gives a first step that wrecks the head."""
    head, optimizer = _head(context), context.record.optimizer
    if head is None or head.push < context.limits.negatives_push:
        return None
    # Adam remembers that step's gradient and crawls from then on. SGD recovers, unless the step itself overshoots.
    if optimizer and not optimizer.adaptive and _first_shift(context.graph, head, optimizer.learning_rate or 0.0) < 1:
        return None
    return _finding(context, head)


def _first_shift(graph: Graph, head: _Head, learning_rate: float) -> float:
    """How far one step of SGD moves the logits, through the bias and through the mean of the head's input."""
    layer = head.layers[0]
    matrix, source = graph.weights_of(layer)[0], graph.nodes[layer.inputs[0]]
    return (
        learning_rate
        * head.push
        / matrix.shape[matrix.unit_axis or 0]
        * (1 + matrix.fan_in * (source.mean or 0.0) ** 2)
    )


def in_hindsight(context: RuleContext) -> Finding | None:
    head = _head(context)
    return _finding(context, head) if head else None


def _finding(context: RuleContext, head: _Head) -> Finding:
    layers, loss = layers_of(head.layers), context.record.loss
    message = (
        f"Rare positives: about 1 target in {number(1 / head.rate)} is positive, but {layers_listed(layers)} starts "
        "near even odds. The first steps only push every output down, and can push them too far to come back."
    )
    if loss is not None:
        message += f" The first loss is {number(loss)}."
    by_hand = Advice("reset-bias", f"Give the outputs that predict these targets a bias of {head.prior_bias:.2g}.")
    evidence = {"positive_rate": head.rate, "prior_bias": head.prior_bias}
    advice = () if head.biases else (by_hand,)
    return Finding("rare-positives", "warning", "init", message, layers, evidence=evidence, advice=advice)


def remedy(context: RuleContext) -> Remedy:
    head = _head(context)
    edits = [filled(bias, head.prior_bias, "reset-bias") for bias in head.biases] if head else []
    return Remedy(edits=edits, advice="Start the head's bias at a low prior, so that it first answers no:")


_RULE = Rule("rare-positives", at_start, "start", Rank.START + 65, remedy=remedy)
RULES = (_RULE, as_suspect(_RULE, in_hindsight))
