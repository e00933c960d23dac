"""A classifier that starts out sure of wrong answers."""

from __future__ import annotations

import math

from initwatch.findings import Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_of, number
from initwatch.rules.rule import Rank, Rule


def check(context: RuleContext) -> Finding | None:
    graph, limits, logits = context.graph, context.limits, context.record.logits
    heads = [node for node in graph.heads if node.index in graph.above_end and node.layer in graph.selected]
    allowance = 1.0 if graph.is_fresh(heads) else math.sqrt(limits.trained_allowance)
    if context.large_input:
        allowance *= context.large_input.start.rms or 1.0
    if logits is not None and heads:
        chance = math.log(logits.classes)
        if not math.inf > logits.loss - chance > limits.first_loss * allowance:
            return None
        message = (
            f"First loss far from chance: it is {number(logits.loss)}, where a uniform guess over {logits.classes} "
            f"classes gives {chance:.2g}. The logits are too large, so the model is sure of wrong answers."
        )
        evidence = {"loss": logits.loss, "chance": chance}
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


RULES = (Rule("first-loss", check, "start", Rank.START + 60),)
