"""A loss that is lowest where the predictions are worst."""

from __future__ import annotations

from statistics import fmean

from initwatch.analysis.loss import LossGraph
from initwatch.dataflow import LOGISTIC, Comparison, Node, is_named_loss
from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.mistakes import is_alone, mistake
from initwatch.rules.rule import Rank, Rule

UNANIMOUS = 0.99
"""Of the mean sign of a gradient."""
FEWEST_STEPS = 16
SAMPLING = frozenset({"multinomial", "bernoulli", "normal"})
FLIP = Advice(
    "flip-sign", "The optimizer makes the loss smaller, so negate a score that should grow, and only such a score."
)
ADD_NEGATIVES = Advice("add-term", "Add the term (1 - y) * log(1 - p), or use BCEWithLogitsLoss on the logits.")


def at_start(context: RuleContext) -> Finding | None:
    """Updates that are written by hand may climb, so a watched run with no optimizer has to show which way it goes."""
    return None if context.record.optimizer is None and context.record.points else _all_reversed(context)


def once_falling(context: RuleContext) -> Finding | None:
    course = context.course
    is_falling = context.age >= FEWEST_STEPS and course.count > 0 and course.typical < course.start - course.spread
    return _all_reversed(context) if is_falling and context.first.optimizer is None else None


def suspected(context: RuleContext) -> Finding | None:
    loss = context.loss_graph
    if not (context.record.loss or 0.0) < 0:  # NaN has no sign
        return None
    wrong = [node for node, target in loss.comparisons if _direction(loss, node, target) < -UNANIMOUS]
    if wrong:
        return _finding(wrong[0])
    penalties = [term for term in loss.terms if not term.is_supervised]
    if len(penalties) != 1:
        return None
    message = "Wrong sign: the loss runs off below zero. The term beside its error rewards what it should penalise."
    return mistake("loss-sign", penalties[0].total, message, FLIP)


def is_error(loss: LossGraph) -> bool:
    """Whether the loss is certain to be lower where the predictions are better."""
    directions = [_direction(loss, node, target) for node, target in loss.comparisons]
    return any(direction > UNANIMOUS for direction in directions) and min(directions) >= 0


def one_sided(context: RuleContext) -> Finding | None:
    """`-y * log(p)` is a whole cross-entropy after a softmax, and half of one after a sigmoid."""
    loss = context.loss_graph
    sigmoids = [node for node in loss.tail if node.operation in LOGISTIC]
    if len(sigmoids) != 1 or len(loss.comparisons) != 1 or any(len(set(node.inputs)) > 1 for node in loss.tail):
        return None
    (node, target), signs = loss.comparisons[0], sigmoids[0].gradient_signs
    is_half = node.kind == "scale" and set(target.values) == {0, 1} and _direction(loss, node, target) > UNANIMOUS
    if not is_half or signs is None or not signs.negative == signs.nonzero > 0 or not _is_minimised(context):
        return None
    message = (
        "Half of the binary cross-entropy is missing: the loss pushes up the sigmoid where the target is 1, and no "
        "term pushes it down where the target is 0. It is lowest for a model that always answers 1."
    )
    return mistake("loss-sign", node, message, ADD_NEGATIVES)


def _all_reversed(context: RuleContext) -> Finding | None:
    """Rivals, unlearning, attacks on the input and rewards all have good reasons to push a loss up."""
    loss = context.loss_graph
    directions = [_direction(loss, node, target) for node, target in loss.comparisons]
    if not directions or min(directions) > -UNANIMOUS or max(directions) > 0 or not _is_minimised(context):
        return None
    is_rewarded = any(node.operation in SAMPLING for node in loss.nodes) or any(map(_may_flip, loss.tail))
    is_attack = any(node.kind == "input" and node.grad_norm is not None for node in loss.nodes)
    has_critic = any(not head.weights for head in loss.heads)
    if is_rewarded or is_attack or has_critic or context.is_pretrained:
        return None
    return _finding(loss.comparisons[directions.index(min(directions))][0])


def _is_minimised(context: RuleContext) -> bool:
    optimizer = context.record.optimizer
    return is_alone(context) and not (optimizer and optimizer.maximizes)


def _direction(loss: LossGraph, node: Node, target: Comparison) -> float:
    """1 if a step brings the prediction closer to the target, -1 if it moves it away, 0 if that cannot be told."""
    slope, bounds = target.slope or 0.0, loss.bounds.get(target.prediction)
    if is_named_loss(node.operation) or (node, target) in loss.distances:
        return slope
    if node.operation == "cosine_similarity":
        return -slope
    if target.is_index and any(n.operation == "logsumexp" and n.inputs == (target.prediction,) for n in loss.tail):
        return -slope
    if bounds is None or len(target.values) < 2 or not (bounds.are_probabilities or abs(bounds.high) < 0.01):
        return 0.0
    is_mask = "mul" in node.operation and 0 <= target.lowest < target.highest <= 1
    if not (target.is_index or (is_mask and target.shapes[0] == target.shapes[1])):
        return 0.0
    # One minus a probability should fall, and so should that of the wrong classes, whose mask is mostly ones.
    above = loss.tail_above(loss.nodes[target.prediction])
    is_flipped = any(step.operation in ("neg", "rsub") or (step.constant or 0) < 0 for step in above)
    return 0.0 if bounds.are_probabilities and (is_flipped or (is_mask and fmean(target.values) > 0.5)) else -slope


def _may_flip(node: Node) -> bool:
    """A factor from outside, such as a reward or a cost, unlike a minus sign or a label."""
    if node.kind != "scale" or "mul" not in node.operation:
        return False
    if node.comparison is not None:
        return node.comparison.lowest < 0 or node.comparison.highest > 1
    return node.constant is not None and node.constant < 0 and node.constant != -1


def _finding(node: Node) -> Finding:
    what = "the error" if is_named_loss(node.operation) or node.kind == "sum" else None
    effect = f"maximises {what}" if what else "minimises the agreement between prediction and target"
    message = f"Wrong sign: the loss {effect} in {node.operation}, so each step moves the model away from its targets."
    return mistake("loss-sign", node, message, FLIP)


RULES = (
    Rule("loss-sign", at_start, "start", Rank.MISTAKE + 45),
    Rule("loss-sign", once_falling, "later", Rank.MISTAKE + 47),
    Rule("loss-sign", one_sided, "traced", Rank.MISTAKE + 46),
    Rule("loss-sign", suspected, "suspect", Rank.SUSPECT + 11, leads_to=("blow-up",)),
)
