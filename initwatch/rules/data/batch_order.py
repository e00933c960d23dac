"""Batches that are all the same, or that come sorted by their targets."""

from __future__ import annotations

from collections import Counter
from functools import lru_cache

import numpy as np

from initwatch.findings import Advice, Finding
from initwatch.records import BatchSample
from initwatch.rules.context import RuleContext
from initwatch.rules.rule import Rank, Rule

FEWEST_BATCHES, FEWEST_SAMPLES = 8, 8
SLICE_SHARE, LARGEST_BATCH = 0.25, 256
"""A whole small data set is rightly given at every step, so a batch must look like a part of something larger."""
FEWEST_OTHERS = 6
"""Labels besides the commonest. With fewer, pure batches are what an imbalanced data set gives."""

ADVANCE = Advice(
    "check-loader",
    "Look for next(iter(loader)) or a seed inside the loop, and for an index that never moves. To overfit one batch "
    "on purpose, fetch it once, before the loop.",
)
USE_INDEX = Advice("check-loader", "Check that the data set's __getitem__ uses its index.")
SHUFFLE = Advice("shuffle", "Shuffle the training set in every epoch.", "DataLoader(dataset, batch_size, shuffle=True)")


def identical(context: RuleContext) -> Finding | None:
    batches = _batches(context)
    if not batches or not context.course.is_measure:
        return None
    first = batches[0]
    if all((batch.inputs == batch.inputs[0]).all() and batch.inputs.shape[1] > 1 for batch in batches):
        message = f"Identical samples: in each of {len(batches)} batches, all {first.size} inputs are the same one."
        return Finding("batch-order", "warning", "data", message, advice=(USE_INDEX,))
    is_part = first.share < SLICE_SHARE if first.share else first.size <= LARGEST_BATCH and first.size % 8 == 0
    if not is_part or not all(batch.is_new and _is_same(batch, first) for batch in batches):
        return None
    message = (
        f"Identical batches: the loop fetches a batch at every step, and gets the same {first.size} samples each "
        "time. The model will learn those by heart."
    )
    return Finding("batch-order", "warning", "data", message, evidence={"samples": first.size}, advice=(ADVANCE,))


def sorted_by_target(context: RuleContext) -> Finding | None:
    are_classes, share = _spread_in_batch(tuple(_batches(context)))
    if not (are_classes or context.course.is_measure):  # the targets of a value function drift as it learns
        return None
    if not share < context.limits.sorted_batches ** (1 if are_classes else 2):
        return None
    alike = "hold a single class, or nearly so" if are_classes else "each hold nearly the same target"
    message = (
        f"Sorted batches: the data is not shuffled, so the batches {alike}. Each one pulls the model towards its own "
        "targets, and it forgets the others."
    )
    return Finding("batch-order", "warning", "data", message, evidence={"spread_in_batch": share}, advice=(SHUFFLE,))


@lru_cache(maxsize=4)  # the samples are of the first batches, so most records bring the same ones
def _spread_in_batch(batches: tuple[BatchSample, ...]) -> tuple[bool, float]:
    """Whether the targets are classes, and their spread within a batch over that in all; 1 where it cannot be told."""
    targets = [batch.targets for batch in batches if batch.targets is not None]
    if len(targets) < FEWEST_BATCHES or any(rows.shape[1] != targets[0].shape[1] for rows in targets):
        return False, 1.0
    pooled = np.concatenate(targets)
    are_classes = pooled.dtype.kind == "i" or bool(np.isin(pooled, (0, 1)).all())
    spread = _impurity if are_classes else _variance
    overall = spread(pooled)
    if not overall > (2 * FEWEST_OTHERS / len(pooled) if are_classes else 0.0):
        return are_classes, 1.0
    return are_classes, float(np.mean([spread(rows) for rows in targets])) / overall


def _batches(context: RuleContext) -> list[BatchSample]:
    """Empty where the model makes its own data, or has a rival."""
    batches = [batch for batch in context.record.batches if len(batch.inputs) >= FEWEST_SAMPLES]
    return batches if len(batches) >= FEWEST_BATCHES and context.course.is_steady else []


def _is_same(one: BatchSample, other: BatchSample) -> bool:
    return np.array_equal(one.inputs, other.inputs) and np.array_equal(one.targets, other.targets)  # type: ignore[arg-type]


def _impurity(rows: np.ndarray) -> float:
    """The chance that two samples have different labels."""
    counts = Counter(map(tuple, rows.tolist())).values()
    return 1 - sum(count * (count - 1) for count in counts) / (len(rows) * (len(rows) - 1))


def _variance(rows: np.ndarray) -> float:
    return float(rows.var(0, ddof=1, dtype=np.float64).mean()) if np.isfinite(rows).all() else 0.0


RULES = (
    Rule("batch-order", identical, "later", Rank.DATA + 30),
    Rule("batch-order", sorted_by_target, "later", Rank.DATA + 31),
)
