"""A term of the loss so large that another counts for nothing."""

from __future__ import annotations

import math
from statistics import pstdev

from initwatch.analysis.loss import Term
from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.mistakes import has_had_time, mistake
from initwatch.rules.phrases import number
from initwatch.rules.rule import Rank, Rule

MEANT_TO_COUNT = 0.1
"""A term that is multiplied by less than this, or is this small already, is meant to be a small one."""
FAINT_SIGNAL = 0.2
"""The output's spread across samples, over that of the targets; or over 1, for logits."""
NOTICEABLE = 0.1
"""A penalty that starts below this share of the error cannot be what has flattened the output."""
BALANCE = Advice(
    "balance-terms",
    "Reduce all the terms in the same way, as a sum is larger than a mean by the number of values. Then standardise "
    "the targets, or weight the terms, until they are of a similar size.",
)


def between_targets(context: RuleContext) -> Finding | None:
    terms = [term for term in context.loss_graph.terms if term.is_supervised]
    meant = [term for term in terms if min(term.factor, abs(term.node.mean or 0.0)) >= MEANT_TO_COUNT and term.value]
    if not meant:
        return None
    small, large = min(meant, key=_value), max(terms, key=_value)
    if not large.value > context.limits.swamping_target * small.value:
        return None
    return _finding("one term", large, "the term for another target", small.value)


def after_stall(context: RuleContext) -> Finding | None:
    return _by_penalty(context, context.limits.swamping_penalty)


def once_output_is_constant(context: RuleContext) -> Finding | None:
    """The loss falls with the penalty, so no stall is seen. What gives it away is an output that ignores the input."""
    signal, is_late = context.recent[-1].signal, has_had_time(context)
    if signal is None or not context.course.is_measure or context.age < context.limits.plateau_steps / 3:
        return None
    # Early on, an output may be faint because it has not learnt yet. Then it must have faded, under a large penalty.
    spreads = [pstdev(target.values) for _, target in context.loss_graph.distances if target.values]
    faint = min(
        FAINT_SIGNAL * min(spreads, default=1.0), math.inf if is_late else (context.opening[0].signal or 0.0) / 2
    )
    finding = (
        _by_penalty(context, NOTICEABLE if is_late else context.limits.swamping_penalty) if signal < faint else None
    )
    is_squeezed_out = finding and context.course.first - context.course.level > finding.evidence["large_term"] / 2
    return finding if is_squeezed_out else None


def _by_penalty(context: RuleContext, factor: float) -> Finding | None:
    terms = context.loss_graph.terms
    penalty = max((term for term in terms if not term.is_supervised), key=_value, default=None)
    error = sum(term.value for term in terms if term.is_supervised)
    if penalty is None or not penalty.value > factor * error > 0:
        return None
    name = (
        "the regularisation penalty on the weights"
        if penalty.node is penalty.total
        else "a penalty, such as a KL term,"
    )
    return _finding(name, penalty, "the error on the targets", error)


def _value(term: Term) -> float:
    return term.value


def _finding(name: str, large: Term, other: str, small: float) -> Finding:
    message = (
        f"One term of the loss swamps the others: {name} starts at {number(large.value)}, and {other} at "
        f"{number(small)}. The model learns to make that term small, and little else."
    )
    return mistake("swamped-term", large.total, message, BALANCE, large_term=large.value, small_term=small)


RULES = (
    Rule("swamped-term", between_targets, "start", Rank.DATA + 20),
    Rule("swamped-term", after_stall, "suspect", Rank.SUSPECT + 15, leads_to=("stall",)),
    Rule("swamped-term", once_output_is_constant, "later", Rank.DATA + 21, leads_to=("stall",)),
)
