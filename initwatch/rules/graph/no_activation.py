"""Layers with nothing between them that bends the signal."""

from __future__ import annotations

from dataclasses import replace

from initwatch.analysis.loss import LINEAR_STEPS
from initwatch.dataflow import Node
from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.mistakes import levels_off_above, mistake
from initwatch.rules.phrases import layers_listed, layers_of
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import LEFT_OVER

ADD_ACTIVATION = Advice(
    "add-activation",
    "Put an activation such as ReLU between the layers. If there is one, use its result: `x = F.relu(x)`.",
)


def check(context: RuleContext) -> Finding | None:
    """A low-rank linear model is sound for a task that is linear, so this waits for a stall."""
    loss = context.loss_graph
    body = loss.above(loss.heads)
    layers = [node for node in body if node.kind == "dense"]
    if max((loss.graph.depth[head.index] for head in loss.heads), default=0) < 2 or len(layers) < 2:
        return None
    if not all(_is_linear(node) for node in body if loss.graph.depth[node.index]):
        return None
    message = (
        f"No activation between {layers_listed(layers_of(layers))}: together they are one linear layer, and can "
        "only fit a straight line or plane."
    )
    return replace(
        mistake("no-activation", layers[1], message, ADD_ACTIVATION, "architecture"), layers=layers_of(layers)
    )


def once_level(context: RuleContext) -> Finding | None:
    """The linear part of the task has been learnt, and most of the loss is left. A bottleneck may account for that."""
    if not levels_off_above(context, LEFT_OVER):
        return None
    matrices = [weight for weight in context.loss_graph.graph.weights.values() if weight.role == "matrix"]
    narrowest = min((weight.fan_out for weight in matrices[:-1]), default=0)
    return check(context) if matrices and narrowest >= min(matrices[0].fan_in, matrices[-1].fan_out) else None


def _is_linear(node: Node) -> bool:
    is_average = node.operation == "batch_norm" or "avg_pool" in node.operation or node.operation in LINEAR_STEPS
    return is_average or node.kind in ("dense", "embedding", "scale", "sum") or node.constant == 1


RULES = (
    Rule("no-activation", check, "suspect", Rank.SUSPECT + 35, leads_to=("stall",)),
    Rule("no-activation", once_level, "later", Rank.SUSPECT + 36, leads_to=("stall",)),
)
