"""A classifier that starts out sure of wrong answers."""

from __future__ import annotations

import math
from dataclasses import replace

from initwatch.dataflow import DRAWN_ROLES
from initwatch.findings import Finding
from initwatch.planning.edits import filled
from initwatch.planning.plans import FAR_LARGER, SMALLER, Remedy
from initwatch.planning.schemes import REPAIR_STYLE, Schemes
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_of, number
from initwatch.rules.rule import Rank, Rule


def check(context: RuleContext) -> Finding | None:
    graph, limits, logits = context.graph, context.limits, context.record.logits
    heads = [node for node in graph.heads if node.index in graph.above_end and node.layer in graph.selected]
    allowance = 1.0 if graph.is_fresh(heads) else limits.trained_layer_allowance
    if context.large_input:
        allowance *= context.large_input.start.rms or 1.0
    if logits is not None and heads:
        chance = math.log(logits.classes)
        # The cross-entropy is our estimate from a sample of rows, so the user's own loss must bear it out.
        loss = context.record.loss
        if not math.inf > logits.loss - chance > limits.first_loss * allowance or (loss is not None and loss < chance):
            return None
        message = "First loss far from chance: the logits are too large, so the model is sure of wrong answers."
        evidence = {"chance": chance}
        if loss is not None:
            message += f" The loss is {number(loss)}; a uniform guess over {logits.classes} classes costs {chance:.2g}."
            evidence["loss"] = loss
        return Finding("first-loss", "warning", "init", message, layers_of(heads), evidence=evidence)
    # With no loss to see, a head that shares the embedding's weight is still known to give logits.
    for head in heads:
        if graph.weights_of(head, ["embedding"]) and (head.rms or 0.0) > limits.tied_logits * allowance:
            scaled = (head.rms or 0.0) * graph.follower(head).factor
            if scaled > limits.tied_logits * allowance:
                message = (
                    f"Logits far from chance: the tied embedding gives them size {number(scaled)}; about 1 is sound."
                )
                return Finding("first-loss", "warning", "init", message, layers_of([head]), evidence={"logits": scaled})
    return None


def remedy(context: RuleContext) -> Remedy:
    """Shrink the head, unless that would only hide the growth before it."""
    graph = context.graph
    weights = [weight for weight in graph.weights.values() if weight.name in graph.head_weights]
    biases = [filled(w, 0, "reset-bias") for w in weights if w.role == "bias" and w.std > FAR_LARGER]
    schemes = Schemes(graph, replace(REPAIR_STYLE, small_head=True))
    heads = [schemes.edit(weight) for weight in weights if weight.role in DRAWN_ROLES]
    return Remedy(SMALLER, biases, fallback=heads, shrinks_branches=True, rest_gain=(0.0, FAR_LARGER))


RULES = (Rule("first-loss", check, "start", Rank.START + 60, remedy=remedy),)
