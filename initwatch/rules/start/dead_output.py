"""An output whose activation is flat for every sample, so that the loss cannot move it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from initwatch.analysis.graph import Graph
from initwatch.dataflow import RECTIFIERS, Node
from initwatch.findings import Finding
from initwatch.planning.edits import Edit, filled, normal
from initwatch.planning.plans import Remedy
from initwatch.planning.schemes import HEAD_STD
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layer, layers_of, number
from initwatch.rules.rule import Rank, Rule

CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max", "clip"})
CLEAR_MARGIN = 2.0
"""Standard deviations between the outputs' mean and zero. With fewer, another batch would have live samples."""
LIVE_BIAS = 0.1
"""Above a ReLU's corner, and inside a clamp to [0, 1]."""


def _dead_heads(context: RuleContext) -> Iterator[tuple[Node, Node]]:
    """Each head whose only reader is an activation that gets a gradient and passes next to none of it back."""
    graph = context.graph
    for head in graph.heads:
        last = head
        while len(below := graph.consumers[last.index]) == 1 and below[0].kind in ("scale", "sum"):
            if len(below[0].inputs) > 1:
                break
            last = below[0]
        if len(below) != 1 or not (below[0].kind == "activation" or below[0].operation in CLAMPS):
            continue
        activation = below[0]
        if last.grad_norm is None or not activation.grad_norm or not last.rms or not graph.is_fresh([head]):
            continue
        spread = max(last.rms**2 - (last.mean or 0.0) ** 2, 0.0) ** 0.5
        is_clear = abs(last.mean or 0.0) > CLEAR_MARGIN * spread or activation.operation not in RECTIFIERS
        is_flat = last.grad_norm < context.limits.output_slope * activation.grad_norm
        if is_clear and is_flat and not (last.grad_norm and _is_undone(graph, activation)):
            yield head, activation


def _is_undone(graph: Graph, activation: Node) -> bool:
    """A logarithm in the loss makes up for a small slope. Where the loss is not seen, it may have one."""
    if activation.operation not in ("sigmoid", "softplus"):
        return False
    after = [graph.nodes[index] for index in graph.below(activation) if index != activation.index]
    return not after or any(node.operation.startswith(("log", "binary_cross_entropy", "xlogy")) for node in after)


def check(context: RuleContext) -> Finding | None:
    dead = list(_dead_heads(context))
    if not dead or context.large_input:
        return None
    head, activation = dead[0]
    source = context.graph.nodes[activation.inputs[0]]
    slope = (source.grad_norm or 0.0) / (activation.grad_norm or 1.0)
    message = (
        f"Dead output: {layer(head.layer)} gives values with mean {number(source.mean or 0)}, where the "
        f"{activation.operation} after it is flat. {'Almost none' if slope else 'None'} of the loss's gradient gets "
        "back to it, so it stays there."
    )
    layers = layers_of(head for head, _ in dead)
    return Finding("dead-output", "warning", "init", message, layers, evidence={"slope": slope})


def _revived(graph: Graph, head: Node, activation: Node) -> Iterator[Edit]:
    has_corner = activation.operation in RECTIFIERS | CLAMPS
    biases = graph.weights_of(head, ["bias"])
    for weight in graph.weights_of(head, ["matrix"]):
        if has_corner and not biases:  # its inputs have one sign, or it would not be dead for all of them
            sign = -1.0 if (graph.nodes[head.inputs[0]].mean or 0.0) < 0 else 1.0
            yield filled(weight, sign / weight.fan_in, "reinitialize")
        else:
            yield replace(normal(weight, HEAD_STD / weight.fan_in**0.5), action="reinitialize")
    yield from (filled(bias, LIVE_BIAS * has_corner, "reset-bias") for bias in biases)


def remedy(context: RuleContext) -> Remedy:
    edits = [edit for head, activation in _dead_heads(context) for edit in _revived(context.graph, head, activation)]
    return Remedy(edits=edits, advice="Start the output where its activation has a slope:")


RULES = (Rule("dead-output", check, "start", Rank.START + 47, leads_to=("stall",), remedy=remedy),)
