"""Notices when the loss jumps, and keeps what was unusual in that step."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from initwatch.capture.loop.loss import Loss, RecentTargets
from initwatch.capture.loop.weight_motion import evenly
from initwatch.capture.model.index import ModelIndex
from initwatch.capture.replay.calls import Call
from initwatch.capture.tensors import is_readable, largest_finite, local_values, spread_runs
from initwatch.records import Jump

SETTLING_STEPS, SMOOTHING = 10, 0.05
JUMP_DEVIATIONS = 9.0
"""Mean absolute deviations: 7 standard deviations of a normal distribution, which is OLMo 2's mark for a spike."""
SMALLEST_JUMP = 0.1
"""Of the way back to the first loss. A solved task's loss jumps by any factor, and no harm is done."""
QUIET_STEPS, QUIET_STEPS_FOR_RECORDS, FAR_LARGER = 10, 200, 10.0
"""After a jump, only a far larger one is examined, or followed by records, within these many steps."""
FOLLOW_UPS = (1, 4, 16)
SAMPLED_LAYERS, SAMPLED_VALUES = 64, 64
REWRITTEN, BEYOND_UPDATES = 0.3, 5.0
"""Weights were rewritten if they changed by this share of their size, and this many times more than before."""


class _WeightSample(NamedTuple):
    step: int
    values: Tensor
    owners: list[tuple[str, int]]
    """The layer of each run of values, and its length."""


class FlightRecorder:
    """Knows what is usual from the detailed steps, so that the steps between cost one comparison each."""

    def __init__(self, model_index: ModelIndex, targets: RecentTargets) -> None:
        self.follow_ups: set[int] = set()
        """The steps that should be recorded because of a jump."""
        self._model_index, self._targets = model_index, targets
        self._jumps: list[Jump] = []
        self._count, self._first, self._mean, self._deviation = 0, 0.0, 0.0, 0.0
        self._examined = self._followed = (-math.inf, 0.0)
        self._input_sizes: deque[Tensor] = deque(maxlen=8)
        self._weights: deque[_WeightSample] = deque(maxlen=2)

    def see(self, step: int, loss: float, worst: Loss | None, calls: Sequence[Call]) -> bool:
        """Whether the loss has jumped. Call it before the update, with the pass whose loss was highest."""
        rise, self._count = loss - self._mean, self._count + 1
        limit = JUMP_DEVIATIONS * self._deviation + SMALLEST_JUMP * abs(self._first - self._mean)
        if self._count == 1:
            self._first = self._mean = loss
            return False
        if has_jumped := self._count > SETTLING_STEPS and rise > limit > 0:
            if _is_news(step, rise, self._examined, QUIET_STEPS):
                self._examined = step, rise
                self._examine(step, loss, worst, calls)
            rise = limit  # one outlier must not hide the next
        share = max(SMOOTHING, 1 / self._count)
        self._mean += share * rise
        self._deviation += share * (abs(rise) - self._deviation)
        return has_jumped

    def take_jumps(self) -> tuple[Jump, ...]:
        jumps, self._jumps = tuple(self._jumps), []
        return jumps

    def note_inputs(self, calls: Sequence[Call]) -> None:
        if (size := _input_size(calls)) is not None:
            self._input_sizes.append(size)

    def note_weights(self, step: int) -> None:
        if (sample := self._sample_weights(step)) is not None:
            self._weights.append(sample)

    def rewritten(self, step: int) -> tuple[str, ...]:
        """The layers, among a sample, that have changed too much since `note_weights` for updates to have done it."""
        now = self._sample_weights(step)
        if now is None or not self._weights or any(sample.owners != now.owners for sample in self._weights):
            return ()
        earlier, last = self._weights[0], self._weights[-1]
        stretch = max((step - last.step) / max(last.step - earlier.step, 1), 1.0)
        before, since = _changes(earlier, last), _changes(last, now)
        return tuple(n for n, change in since.items() if change > max(REWRITTEN, BEYOND_UPDATES * stretch * before[n]))

    def _examine(self, step: int, loss: float, worst: Loss | None, calls: Sequence[Call]) -> None:
        size, sizes = _input_size(calls), [float(size) for size in self._input_sizes]
        usual = size is not None and sizes and (max if float(size) > max(sizes) else min)(sizes)
        targets = worst.targets if worst is not None else None
        usual_target = targets is not None and is_readable(targets) and self._targets.largest()
        jump = Jump(
            step,
            loss,
            self._mean,
            input_growth=float(size) / usual if size is not None and usual else None,
            target_growth=largest_finite(targets) / usual_target if targets is not None and usual_target else None,
            has_targets=targets is not None,
            rewritten=self.rewritten(step),
        )
        self._jumps.append(jump)
        rise = loss - self._mean
        if rise > abs(self._first - self._mean) / 2 and _is_news(step, rise, self._followed, QUIET_STEPS_FOR_RECORDS):
            self._followed, self.follow_ups = (step, rise), {step + offset for offset in FOLLOW_UPS}

    def _sample_weights(self, step: int) -> _WeightSample | None:
        runs: list[Tensor] = []
        owners = []
        for info in evenly(self._model_index.weighted, SAMPLED_LAYERS):
            for values in map(local_values, info.parameters()):
                if is_readable(values) and (not runs or values.device == runs[0].device):
                    runs.append(spread_runs(values, SAMPLED_VALUES, 1))
                    owners.append((info.name, runs[-1].shape[0]))
        return _WeightSample(step, torch.cat(runs).flatten(), owners) if runs else None


def _is_news(step: int, rise: float, last: tuple[float, float], quiet_steps: int) -> bool:
    return step - last[0] > quiet_steps or rise > FAR_LARGER * last[1]


def _input_size(calls: Sequence[Call]) -> Tensor | None:
    """The root mean square of the first real-valued input that is data, and not another layer's work."""
    inputs = (tensor for call in calls[:1] for tensor in call.inputs() if is_readable(tensor))
    data = min(inputs, key=lambda tensor: (tensor.requires_grad, -tensor.numel()), default=None)
    if data is None or data.is_complex():
        return None
    wide = torch.promote_types(data.dtype, torch.float32)
    return torch.linalg.vector_norm(data.detach(), dtype=wide) / data.numel() ** 0.5


def _changes(earlier: _WeightSample, later: _WeightSample) -> dict[str, float]:
    """Each layer's change over its size."""
    old, new = (sample.values.real.cpu().double().numpy() for sample in (earlier, later))
    starts = [0, *accumulate(length for _, length in later.owners[:-1])]
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(np.square([new - old, old]), starts, axis=1).T.tolist()
    squares: dict[str, tuple[float, float]] = {}
    for (name, _), (change, size) in zip(later.owners, sums, strict=True):
        so_far = squares.get(name, (0.0, 0.0))
        squares[name] = so_far[0] + change, so_far[1] + size
    return {name: math.sqrt(change / max(size, 1e-300)) for name, (change, size) in squares.items()}
