"""Compare the loss curves of two trials of one length."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean

from initwatch.repair.trial import HOLD_OUT_EVERY

Losses = Sequence[float]

CLEAR_GAP = 0.05
"""Of the other curve's loss."""
SMALLEST_GAP = 0.005
"""Of the first loss. Two models that have both memorised the batch differ by less."""
FALL = 0.15
"""How far below the better of the two first losses a curve must get, to have fallen and not just settled."""
STALLED = 0.3
"""The share of a candidate's progress under which the untouched model has borne a suspicion out."""
HELD_OUT_GAP = 0.3
"""Larger than `CLEAR_GAP`, as a few held-out samples are a noisy measure."""
GENERALISED = 0.4
"""For a suspect, the share of the untouched model's lowest held-out loss that the candidate must get below."""


def beats(losses: Losses, other: Losses) -> bool:
    """Whether it is clearly lower over its second half, and has not fallen behind by the end."""
    return _is_below(_level(losses), _level(other), _start(losses, other)) and keeps_up(losses, other)


def keeps_up(losses: Losses, other: Losses) -> bool:
    """Whether it ends with a finite loss that is not clearly above the other's."""
    end = _level(losses, 0.1)
    return end < math.inf and not _is_below(_level(other, 0.1), end, _start(losses, other))


def falls(losses: Losses, other: Losses) -> bool:
    start = _start(losses, other)
    return start - _level(losses) > FALL * abs(start)


def stalls(untouched: Losses, repaired: Losses) -> bool:
    """Given time any model memorises a batch, so the two are compared when the candidate is half of the way there."""
    start = _start(untouched, repaired)
    halfway = (start + _level(repaired)) / 2
    step = next((step for step, loss in enumerate(repaired) if loss <= halfway), -1)
    return falls(repaired, untouched) and not start - untouched[step] > STALLED * (start - repaired[step])


def generalises_worse(untouched: Losses, repaired: Losses) -> bool:
    """For curves with samples held out. Their lowest points are compared, as both models go on to overfit."""
    return min(untouched) - min(repaired) > HELD_OUT_GAP * abs(min(untouched))


def only_memorises(untouched: Losses, repaired: Losses) -> bool:
    """For curves with samples held out: on those the untouched model never gains, and the candidate does well."""
    at_chance = _start(untouched, repaired) / HOLD_OUT_EVERY
    return min(untouched) > at_chance > 0 and min(repaired) < GENERALISED * min(untouched)


def _level(losses: Losses, share: float = 0.5) -> float:
    """The mean of the last part of a curve; infinite if it broke down."""
    tail = losses[-math.ceil(share * len(losses)) :]
    return fmean(tail) if all(map(math.isfinite, tail)) else math.inf


def _start(*curves: Losses) -> float:
    return min((curve[0] for curve in curves if math.isfinite(curve[0])), default=math.inf)


def _is_below(loss: float, other: float, start: float) -> bool:
    if other == math.inf:
        return loss < math.inf
    return other - loss > max(CLEAR_GAP * abs(other), SMALLEST_GAP * abs(start))
