"""A loss that is given the wrong kind of value: probabilities for logits, or logits for log-probabilities."""

from __future__ import annotations

from initwatch.analysis.bounds import KEEP_RANGE, is_softmax
from initwatch.analysis.loss import LossGraph
from initwatch.dataflow import Node
from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.mistakes import is_alone, mistake
from initwatch.rules.rule import Rank, Rule

NEED_LOGITS = {
    **dict.fromkeys(("cross_entropy", "log_softmax", "softmax"), "softmax"),
    **dict.fromkeys(("binary_cross_entropy_with_logits", "multilabel_soft_margin_loss"), "sigmoid"),
    **dict.fromkeys(("sigmoid", "log_sigmoid"), "sigmoid"),
}
"""Each with the function that it applies."""
PARTS_OF_SOFTMAX = frozenset({"logsumexp", "exp"})
NEED_LOG_PROBABILITIES = frozenset({"nll_loss", "kl_div", "ctc_loss"})
ASYMMETRIC = frozenset({"cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits"})

PASS_LOGITS = Advice("pass-logits", "Pass the logits to the loss, and make probabilities of them only to predict.")
TAKE_LOG = Advice(
    "pass-log-probabilities", "Apply log_softmax to the logits first.", "log_probabilities = logits.log_softmax(-1)"
)
SWAP = Advice("swap-arguments", "Give the loss the prediction first and the target second.")
SQUARE_FIRST = Advice("square-errors", "Square the errors, and then average them.", "((output - target) ** 2).mean()")
USE_CROSS_ENTROPY = Advice("pass-log-probabilities", "Apply log_softmax to the logits first, or use cross_entropy.")


def squashed_twice(context: RuleContext) -> Finding | None:
    loss = context.loss_graph
    for node in loss.tail:
        bounds = loss.bounds.get(node.inputs[0]) if node.inputs else None
        if bounds is None or not bounds.are_probabilities or (node.comparison and node.comparison.is_swapped):
            continue
        first = "softmax" if is_softmax(bounds.by, loss.nodes) else "sigmoid"
        second = "softmax" if first == "softmax" and node.operation in PARTS_OF_SOFTMAX else None
        second = NEED_LOGITS.get(node.operation, second)
        if second is not None and not bounds.by.operation.startswith(("clamp", "clip", "hardtanh")):
            again = "applies it again" if first == second else f"applies a {second} of its own"
            message = (
                f"Probabilities in place of logits: {first} is applied before {node.operation}, which {again}. "
                "Values between 0 and 1 can only give a nearly uniform guess, and a weak gradient."
            )
            return mistake("loss-input", bounds.by, message, PASS_LOGITS)
    return None


def without_log(context: RuleContext) -> Finding | None:
    loss = context.loss_graph
    for node, comparison in loss.comparisons:
        if comparison.is_swapped and node.operation in ASYMMETRIC:
            message = (
                f"Arguments swapped: {node.operation} is given the target first, and the prediction as its target."
            )
            return mistake("loss-input", node, message, SWAP)
        if node.operation not in NEED_LOG_PROBABILITIES or comparison.is_swapped:
            continue
        bounds = loss.bounds.get(comparison.prediction)
        are_probabilities = bounds is not None and bounds.are_probabilities
        # A loss written by hand may use nll_loss to pick a logit, and take the logarithm elsewhere.
        are_raw = _are_raw(loss, loss.nodes[comparison.prediction]) and all(
            other.operation not in ("logsumexp", "sum") or other.span is None for other in loss.tail
        )
        if are_probabilities or are_raw:
            given = "probabilities from a softmax or a sigmoid" if are_probabilities else "logits, with no log_softmax"
            message = f"Wrong input to the loss: {node.operation} needs log-probabilities, and is given {given}."
            return mistake("loss-input", node, message, TAKE_LOG)
    return None


def signed_errors(context: RuleContext) -> Finding | None:
    loss = context.loss_graph
    if len(loss.comparisons) != 1 or not is_alone(context) or not all(head.weights for head in loss.heads):
        return None
    node, target = loss.comparisons[0]
    users = [other for other in loss.tail if node.index in other.inputs]
    is_error = node.operation == "sub" and len(node.inputs) == 1 and len(set(target.values)) > 1
    if not (is_error and users and all(user.operation in ("mean", "sum") and user.size == 1 for user in users)):
        return None
    if not _are_raw(loss, loss.nodes[target.prediction]) or any(len(set(other.inputs)) > 1 for other in loss.tail):
        return None
    message = (
        f"Signed errors in the loss: the difference between prediction and target goes into {users[0].operation} with "
        "no square or abs before it. Positive and negative errors cancel, so no sample is drawn to its own target."
    )
    return mistake("loss-input", node, message, SQUARE_FIRST)


def unbounded(context: RuleContext) -> Finding | None:
    """A critic's loss is linear in its outputs too, so this waits until the loss has run off."""
    loss = context.loss_graph
    is_linear = all(
        node.kind in ("scale", "sum") or node.operation in ("neg", "sum", "mean", "gather") for node in loss.tail
    )
    if not (loss.tail and loss.tail[-1].size == 1 and is_linear and (context.record.loss or 0.0) < 0):
        return None
    message = (
        "The loss has no lower bound: it is a plain sum of the model's raw outputs, so it falls for ever as they "
        "grow. A cross-entropy needs log-probabilities, not logits."
    )
    return mistake("loss-input", loss.tail[0], message, USE_CROSS_ENTROPY)


def _are_raw(loss: LossGraph, prediction: Node) -> bool:
    """Nothing between the last layers and the prediction could have taken a logarithm."""
    return all(
        node.kind in ("dense", "recurrent", "embedding", "scale", "norm", "activation", "sum")
        or node.operation.startswith(KEEP_RANGE)
        for node in loss.tail_above(prediction)
    )


RULES = (
    Rule("loss-input", squashed_twice, "traced", Rank.MISTAKE + 30),
    Rule("loss-input", without_log, "traced", Rank.MISTAKE + 31),
    Rule("loss-input", signed_errors, "traced", Rank.MISTAKE + 32),
    Rule("loss-input", unbounded, "suspect", Rank.SUSPECT + 10, leads_to=("blow-up",)),
)
