"""Targets that do not belong to their inputs."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from initwatch.findings import Advice, Finding
from initwatch.records import BatchSample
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
    paired = (b for b in context.record.batches if b.targets is not None and b.inputs.dtype.kind == "f")
    batches: list[BatchSample] = []
    count = 0
    for batch in paired:
        if count < MOST_SAMPLES and _widths(batch) == _widths(batches[0] if batches else batch):
            batches.append(batch)
            count = min(count + len(batch.inputs), MOST_SAMPLES)
    if count < FEWEST_SAMPLES or not (score := _relation(tuple(batches))) < BY_CHANCE:
        return None
    message = (
        f"Targets unrelated to the inputs: the model learns next to nothing, and among {count} samples, those "
        "with nearly the same input agree on their target or label no more often than any two. They seem to have been "
        "shuffled or ordered apart."
    )
    return Finding("unrelated-targets", "warning", "data", message, evidence={"agreement": score}, advice=(PAIR_UP,))


def while_memorising(context: RuleContext) -> Finding | None:
    return after_stall(context) if levels_off_above(context, MEMORISED) else None


def _widths(batch: BatchSample) -> list[int]:
    return [rows.shape[1] for rows in (batch.inputs, batch.targets) if rows is not None]


@lru_cache(maxsize=4)  # the samples are of the first batches, so most records bring the same ones
def _relation(batches: tuple[BatchSample, ...]) -> float:
    """The agreement of neighbours' targets; infinite where it cannot be told."""
    inputs = np.concatenate([batch.inputs for batch in batches])[:MOST_SAMPLES]
    targets = np.concatenate([batch.targets for batch in batches if batch.targets is not None])[:MOST_SAMPLES]
    neighbours = _neighbours(inputs.astype(np.float64)) if np.isfinite(inputs).all() else None
    return math.inf if neighbours is None else _agreement(targets, neighbours)


def _neighbours(inputs: np.ndarray) -> np.ndarray | None:
    """Each sample's nearest others, if those are near enough to tell anything."""
    if ((inputs == inputs.min()) | (inputs == inputs.max())).all():  # one bit can change any answer
        return None
    import torch  # not NumPy, whose product would wake threads of its own, which then compete with the training's

    scaled = torch.from_numpy((inputs - inputs.mean(0)) / np.maximum(np.ptp(inputs, axis=0), 1e-30))
    lengths = scaled.square().sum(1)
    distances = (lengths[:, None] + lengths).addmm_(scaled, scaled.T, alpha=-2)
    usual = float(distances.mean())
    distances.masked_fill_(distances <= 1e-9 * usual, math.inf)  # the sample itself, perhaps drawn twice
    if not distances.amin(1).median() < CLOSE_NEIGHBOURS * usual:
        return None
    return distances.topk(NEIGHBOURS, largest=False).indices.numpy()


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
