"""Regression targets far from the size of the model's first outputs."""

from __future__ import annotations

import math
from statistics import fmean
from typing import NamedTuple

from initwatch.dataflow import Node
from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.mistakes import has_had_time, mistake
from initwatch.rules.phrases import number
from initwatch.rules.rule import Rank, Rule

STABLE_STEP = 3.0
"""Of the learning rate times the targets' size. A network that fits them has a curvature of about that size."""
SLOW_FALL = 10.0
"""The loss still has this many times its recent fall to go before it is as good as a constant prediction."""
LONG = 1.5
"""Times the steps after which a loss that does not fall is a plateau. By then it should beat a constant."""
STANDARDISE = Advice(
    "normalize-targets",
    "Standardise the targets with the training set's mean and standard deviation, and undo that on the predictions.",
    "y = (y - train_mean) / train_std",
)


class _Mismatch(NamedTuple):
    node: Node
    targets: float
    outputs: float


def too_large_for_sgd(context: RuleContext) -> Finding | None:
    found, optimizer = _mismatch(context), context.record.optimizer
    if found is None or optimizer is None or optimizer.adaptive or context.graph.depth[found.node.index] < 2:
        return None
    # The gradient at the output holds the reduction, and is small for a loss that grows linearly.
    prediction = context.loss_graph.nodes[found.node.comparison.prediction]  # type: ignore[union-attr]
    step = (optimizer.learning_rate or 0.0) * (prediction.grad_norm or 0.0) * math.sqrt(prediction.samples) / 2
    if found.targets < found.outputs or not step > STABLE_STEP:
        return None
    return _finding(found, "The gradients grow with them, so the first steps of SGD wreck the weights.")


def out_of_reach(context: RuleContext) -> Finding | None:
    course = context.course
    if not has_had_time(context):
        return None
    floor = course.constant or course.start / 2
    is_slow = course.level - floor > SLOW_FALL * course.fall() or context.age > LONG * context.limits.plateau_steps
    is_far = course.best is not None and course.best > floor and is_slow
    found = _mismatch(context) if is_far and course.level < 2 * course.start else None
    return found and _finding(found, "The model has not come near them.")


def suspected(context: RuleContext) -> Finding | None:
    found = _mismatch(context)
    if found is None or (found.targets < found.outputs and not context.is_stalled):
        return None
    return _finding(found, "The run has stalled or blown up on them.")


def _mismatch(context: RuleContext) -> _Mismatch | None:
    loss, limit = context.loss_graph, context.limits.off_scale_targets
    for node, target in loss.distances:
        size = math.sqrt(fmean(value * value for value in target.values)) if target.values else 0.0
        outputs = loss.nodes[target.prediction].rms or 0.0
        is_large, is_small = size > limit * max(outputs, 1.0), 0 < limit * size < min(outputs, 1.0)
        if target.is_given and math.isfinite(size) and (is_large or is_small):
            return _Mismatch(node, size, outputs)
    return None


def _finding(found: _Mismatch, effect: str) -> Finding:
    message = (
        f"Targets off scale: they have size {number(found.targets)}, and the model's outputs start at "
        f"{number(found.outputs)}. {effect}"
    )
    return mistake("target-scale", found.node, message, STANDARDISE, "data", target_size=found.targets)


RULES = (
    Rule("target-scale", too_large_for_sgd, "start", Rank.DATA + 10),
    Rule("target-scale", out_of_reach, "later", Rank.DATA + 11, leads_to=("stall",)),
    Rule("target-scale", suspected, "suspect", Rank.SUSPECT + 5),
)
