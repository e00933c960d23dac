"""Layers that the model uses and does not own, so that no optimizer updates them."""

from __future__ import annotations

from dataclasses import replace

from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.mistakes import mistake
from initwatch.rules.phrases import layer
from initwatch.rules.rule import Rank, Rule

REGISTER = Advice(
    "register-layers",
    "Keep layers in an nn.ModuleList or nn.ModuleDict, and wrap tensors in nn.Parameter. Freeze those that are meant "
    "to stay as they are with requires_grad_(False).",
)
MAKE_ONCE = Advice(
    "register-layers", "Create it once, in __init__. If its size is not known there, use nn.LazyLinear or its like."
)


def check(context: RuleContext) -> Finding | None:
    nodes = [node for node in context.loss_graph.live if node.foreign_shape is not None]
    if made := next((node for node in nodes if node.made_at), None):
        message = (
            f"Layer created inside forward: {layer(made.layer)} makes new weights for {made.operation} as it runs. "
            "The optimizer does not hold them, so they are never trained."
        )
        return replace(mistake("unregistered-layer", made, message, MAKE_ONCE), source=made.made_at)
    held = context.record.optimizer.foreign_shapes if context.record.optimizer else frozenset()
    if not (nodes := [node for node in nodes if node.foreign_shape not in held]):
        return None
    message = (
        f"Layer not registered: {layer(nodes[0].layer)} applies {nodes[0].operation} with weights that are not among "
        "model.parameters(), as happens with layers in a plain list or dict. No optimizer updates them."
    )
    return mistake("unregistered-layer", nodes[0], message, REGISTER, operations=len(nodes))


RULES = (Rule("unregistered-layer", check, "traced", Rank.MISTAKE + 15),)
