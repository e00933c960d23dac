"""A sequence model that is given what it is asked to predict."""

from __future__ import annotations

from initwatch.analysis.axes import origins
from initwatch.dataflow import Node
from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.mistakes import mistake
from initwatch.rules.phrases import layer
from initwatch.rules.rule import Rank, Rule

SHIFT = Advice(
    "shift-targets",
    "Shift the targets by one position, or hide the tokens that are to be predicted.",
    "inputs, targets = tokens[:, :-1], tokens[:, 1:]",
)
MAKE_CAUSAL = Advice(
    "mask-future",
    "Give attention a causal mask (is_causal=True, or -inf above the diagonal), make a recurrent layer one-way, and "
    "pad a convolution on the left only.",
)


def check(context: RuleContext) -> Finding | None:
    loss = context.loss_graph
    for node, target in loss.comparisons:
        if target.copies is None:
            continue
        time, shift = target.copies
        if time not in origins(axis for axes in target.layout for axis in axes):
            continue
        along = [n for n in loss.above([node]) if n.span and n is not node and time in origins(n.span.along)]
        ahead = [n for n in along if n.span and n.span.sees_ahead]
        if shift == 1 and ahead:
            message = (
                f"The model can see its answer: each target is the next position of the input, and {_leak(ahead[0])} "
                "lets a position look at later ones. The loss will fall as it copies from the future."
            )
            return mistake("visible-answer", ahead[0], message, MAKE_CAUSAL)
        # An autoencoder is meant to give back its input, and sees all of it to do so.
        is_sequential = any(n.kind in ("recurrent", "attention", "softmax") for n in along)
        if not shift and target.is_index and is_sequential and (not ahead or target.ignored > 0.5):
            message = (
                "The model can see its answer: the targets are the input tokens themselves, not shifted by one "
                "position and not masked. The loss will fall as it learns to copy them."
            )
            return mistake("visible-answer", node, message, SHIFT)
    return None


def _leak(node: Node) -> str:
    if node.kind in ("attention", "softmax"):
        return f"attention without a causal mask in {layer(node.layer)}"
    return f"the {'bidirectional' if node.kind == 'recurrent' else 'padding on both sides in'} {layer(node.layer)}"


RULES = (Rule("visible-answer", check, "traced", Rank.MISTAKE + 55, leads_to=()),)
