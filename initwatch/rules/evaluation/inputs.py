"""Evaluation inputs on another scale than the training inputs."""

from __future__ import annotations

import math
from itertools import combinations

from initwatch.findings import Advice, Finding
from initwatch.loop_facts import Spread
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import FEWEST_IN_A_TREND

SAME_STEPS = Advice(
    "match-preprocessing", "Scale and standardise the evaluation data exactly as the training data, and only once."
)
BEYOND_TRAINING = 2.0
"""Times the largest distance between two batches of one kind, which a curriculum or a noise schedule makes large."""


def check(context: RuleContext) -> Finding | None:
    seen = context.record.loop.evaluation
    if seen is None or not seen.inputs or len(seen.training_inputs) < FEWEST_IN_A_TREND or not context.course.is_steady:
        return None
    # Constant inputs are a probe, such as for a model's summary or its export.
    if not all(0 < spread.std < math.inf for spread in (*seen.inputs, *seen.training_inputs)):
        return None
    nearest = min(_distance(given, usual) for given in seen.inputs for usual in seen.training_inputs)
    variety = max(_distance(*pair) for own in (seen.inputs, seen.training_inputs) for pair in combinations(own, 2))
    if nearest < max(context.limits.evaluation_inputs, BEYOND_TRAINING * variety):
        return None
    given, usual = seen.inputs[0], seen.training_inputs[-1]
    message = (
        f"Evaluation inputs are unlike those of training: they have mean {number(given.mean)} and std "
        f"{number(given.std)}, against {number(usual.mean)} and {number(usual.std)}. The two are not scaled or "
        "normalised alike."
    )
    evidence = {"mean": given.mean, "std": given.std, "training_mean": usual.mean, "training_std": usual.std}
    return Finding(
        "evaluation-inputs",
        "warning",
        "data",
        message,
        step=seen.step,
        evidence=evidence,
        advice=(SAME_STEPS,),
        source=seen.line,
    )


def _distance(one: Spread, other: Spread) -> float:
    """Masking and padding add zeros, so the two must differ, half as much, without those as well."""
    pairs = (one, other), (_without_zeros(one), _without_zeros(other))
    whole, rest = (abs(math.log(a.std / b.std)) + abs(a.mean - b.mean) / max(a.std, b.std) for a, b in pairs)
    return min(whole, 2 * rest)


def _without_zeros(spread: Spread) -> Spread:
    mean, square = spread.mean / spread.nonzero, (spread.std**2 + spread.mean**2) / spread.nonzero
    return Spread(mean, math.sqrt(max(square - mean * mean, 1e-4 * square)), 1.0)  # bits have no spread left


RULES = (Rule("evaluation-inputs", check, "recorded", Rank.LOOP + 51, leads_to=(), explains=("running-statistics",)),)
