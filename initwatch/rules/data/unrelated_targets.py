"""Targets that do not belong to their inputs."""

from __future__ import annotations

import math

import numpy as np

from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.mistakes import levels_off_above, mistake
from initwatch.rules.rule import Rank, Rule

FEWEST_SAMPLES, MOST_SAMPLES = 200, 1024
NEIGHBOURS = 8
"""With fewer, a weak relation, as under labels that are mostly noise, passes for none."""
CLOSE_NEIGHBOURS = 0.3
"""The nearest's squared distance over the usual one. In many dimensions all are far apart, and show nothing."""
BY_CHANCE = 3.0
"""Standard errors."""
MEMORISED = 0.8
"""Of an untrained model's loss. Learning a small set of wrong labels by heart takes it below that only slowly."""

PAIR_UP = Advice(
    "check-targets",
    "Look at a few inputs beside their targets. Shuffle, sort, filter and split the two with one and the same index.",
)
SHIFT_ONCE = Advice("shift-targets", "Pass the tokens themselves as the labels.", "model(tokens, labels=tokens)")


def shifted_twice(context: RuleContext) -> Finding | None:
    """A model that predicts several tokens ahead also has a head for the next one."""
    copies = [
        (node, target.copies[1]) for node, target in context.loss_graph.comparisons if target.is_index and target.copies
    ]
    if {shift for _, shift in copies} != {2}:
        return None
    message = (
        "Targets shifted twice: each position is asked for the token after the next. The labels were shifted by hand "
        "for a model, such as those of transformers, that shifts them itself."
    )
    return mistake("unrelated-targets", copies[0][0], message, SHIFT_ONCE)


def after_stall(context: RuleContext) -> Finding | None:
    batches = [b for b in context.record.batches if b.targets is not None and b.inputs.dtype.kind == "f"]
    pairs = [(b.inputs, b.targets) for b in batches if b.targets is not None]
    pairs = [(x, y) for x, y in pairs if (x.shape[1], y.shape[1]) == (pairs[0][0].shape[1], pairs[0][1].shape[1])]
    if sum(len(x) for x, _ in pairs) < FEWEST_SAMPLES:
        return None
    inputs, targets = (np.concatenate(part)[:MOST_SAMPLES] for part in zip(*pairs, strict=True))
    neighbours = _neighbours(inputs.astype(np.float64)) if np.isfinite(inputs).all() else None
    if neighbours is None or not (score := _agreement(targets, neighbours)) < BY_CHANCE:
        return None
    message = (
        f"Targets unrelated to the inputs: the model learns next to nothing, and among {len(inputs)} samples, those "
        "with nearly the same input agree on their target or label no more often than any two. They seem to have been "
        "shuffled or ordered apart."
    )
    return Finding("unrelated-targets", "warning", "data", message, evidence={"agreement": score}, advice=(PAIR_UP,))


def while_memorising(context: RuleContext) -> Finding | None:
    return after_stall(context) if levels_off_above(context, MEMORISED) else None


def _neighbours(inputs: np.ndarray) -> np.ndarray | None:
    """Each sample's nearest others, if those are near enough to tell anything."""
    if len(np.unique(inputs)) <= 2:  # one bit can change any answer
        return None
    scaled = (inputs - inputs.mean(0)) / np.maximum(np.ptp(inputs, axis=0), 1e-30)
    lengths = np.square(scaled).sum(1)
    distances = lengths[:, None] + lengths - 2 * scaled @ scaled.T
    usual = distances.mean()
    distances[distances <= 1e-9 * usual] = np.inf  # the sample itself, perhaps drawn twice
    nearest = distances.argpartition(NEIGHBOURS, axis=1)[:, :NEIGHBOURS]
    return nearest if np.median(distances.min(1)) < CLOSE_NEIGHBOURS * usual else None


def _agreement(targets: np.ndarray, neighbours: np.ndarray) -> float:
    """How much more alike the targets of neighbours are than any two, in standard errors."""
    values = targets.astype(np.float64)
    if targets.dtype.kind == "i":
        values = (targets[:, :1] == np.unique(targets[:, 0])).astype(np.float64)
    centred = values - values.mean(0)
    products = (centred * centred[neighbours].mean(1)).sum(1)
    # Many pairs are each other's neighbours, and so are counted twice.
    error = products.std() * math.sqrt(2 / len(products))
    return float(products.mean() / error) if error > 0 else math.inf


RULES = (
    Rule("unrelated-targets", shifted_twice, "traced", Rank.MISTAKE + 56),
    Rule("unrelated-targets", after_stall, "suspect", Rank.SUSPECT + 90, leads_to=("stall",)),
    Rule("unrelated-targets", while_memorising, "later", Rank.SUSPECT + 91, leads_to=("stall",)),
)
