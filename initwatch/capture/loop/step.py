"""One step while it is under way: its backward passes, its loss and its gradients."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from initwatch.capture.loop.backward_pass import BackwardPass
from initwatch.capture.loop.loss import Loss, combined
from initwatch.capture.loop.schedule import Plan
from initwatch.capture.replay.calls import Call
from initwatch.capture.stats.readback import Readback
from initwatch.capture.stats.readings import Reading, pool_peaks
from initwatch.capture.stats.reducer import Number, read_sum

MOST_PASSES = 4096
"""A loop that never steps must not fill the memory."""


class Step:
    """Passes are pending until an optimizer uses their gradients, or until those are cleared."""

    loss: float | None = None
    """Settled when the first optimizer steps."""
    worst_loss: Loss | None = None
    worst_calls: list[Call] | tuple[()] = ()
    worst_batch: Any = None
    """Of the first pass that was not finite, or else of the one with the highest loss."""
    batch: Any = None
    learning_rates: tuple[float, ...] = ()
    passes_made = 0
    has_rivals = False
    """Its optimizers used different passes."""
    has_strangers = False
    """An optimizer of some other network stepped meanwhile."""
    has_dropped = updates_in_backward = False

    def __init__(self, number: int, plan: Plan) -> None:
        self.number, self.plan = number, plan
        self.pending: deque[BackwardPass] = deque(maxlen=MOST_PASSES)
        self.used: list[BackwardPass] = []
        self.losses: list[Loss] = []
        """Those that `loss` is made of."""
        self.stepped: list[Optimizer] = []
        self.latest_squares: dict[int, Number] = {}
        """Of each weight's gradient after the latest pass, by the weight's id."""
        self.stepped_squares: dict[int, Number] = {}
        """As they stood when their own optimizer stepped: a later pass may add to them."""
        self._set_aside: list[BackwardPass] = []
        self._observed: deque[tuple[int, Readback | float]] = deque(maxlen=MOST_PASSES)
        self._worst = -math.inf
        self._peaks: dict[tuple[str, int], Reading] = {}
        """Of the pending passes, which are used or dropped together."""

    def observe(self, loss: Tensor | float | None, batch: Any) -> None:
        if loss is not None:
            value = Readback([loss.detach().float().mean()]) if isinstance(loss, Tensor) else float(loss)
            self._observed.append((self.passes_made, value))
        if batch is not None:
            if self.pending and self.batch is None:  # it is shown after its pass
                self.worst_batch = batch if self.worst_batch is None else self.worst_batch
            self.batch = batch

    def add(self, backward: BackwardPass, *, is_finite: bool) -> None:
        if self.plan.detailed:
            self._peaks = self._peaks if self.pending else {}
            pool_peaks(self._peaks, (reading for call in backward.calls for reading in call.readings))
        value, was_worst = 0.0 if backward.loss is None else backward.loss.value, self.worst_loss
        badness = value if is_finite and math.isfinite(value) else math.inf
        if badness > self._worst:
            # Copies keep their inputs when the calls themselves must give them up.
            self._worst, self.worst_loss, self.worst_batch = badness, backward.loss, self.batch
            self.worst_calls = [call.duplicate() for call in backward.calls_in_order()]
        if self.pending:
            self._condense(self.pending[-1], backward, was_worst)
        self.pending.append(backward)
        self.passes_made += 1

    def _condense(self, previous: BackwardPass, latest: BackwardPass, was_worst: Loss | None) -> None:
        """Keep no more tensors for many passes than for a few.

        The inputs and targets of the worst pass and of the last are judged, and the first two outputs and the last.
        """
        for call in previous.calls.keys() - latest.calls.keys():
            call.logits = call.logits if len(self.pending) <= 2 else None
            if not (previous.keeps_graph or self.plan.replayed):
                call.drop_inputs()
        for loss in (previous.loss, was_worst) if latest.loss is not None else ():
            if loss is not None and loss is not self.worst_loss and loss not in self.losses[-1:]:
                loss.targets = None

    def drop_pending(self) -> None:
        """Their gradients were cleared before any optimizer used them."""
        for backward in self.pending:
            backward.drop_gradients()
        self.pending.clear()
        self._worst, self.has_dropped = -math.inf, True
        while self._observed and self._observed[0][0] < self.passes_made and not self.used:
            self._observed.popleft()

    def set_pending_aside(self) -> None:
        """A scaler has skipped one optimizer. Another may still step on the same passes."""
        self._set_aside, self._worst = list(self.pending), -math.inf
        self.pending.clear()

    def use_pending(self) -> bool:
        """Says whether the step has any pass at all."""
        passes = list(self.pending) or ([] if self.used else self._set_aside)
        self.has_rivals |= bool(passes and self.used)
        if passes and not self.used:
            self.losses = [backward.loss for backward in passes if backward.loss is not None]
            observed = [value.values()[0] if isinstance(value, Readback) else value for _, value in self._observed]
            self.loss = combined(self.losses, [loss.value for loss in self.losses])
            self.loss = sum(observed) / len(observed) if observed else self.loss
        self.used += passes
        self.pending.clear()
        return bool(self.used)

    def release(self) -> None:
        """Let go of all but the worst pass's inputs."""
        for backward in (*self.used, *self.pending) if self.plan.recorded else ():
            backward.drop_gradients()
        self.used, self.losses, self._set_aside, self._peaks = [], [], [], {}
        self.pending.clear()
        self.batch = self.worst_batch = self.worst_loss = None

    def keep_gradients_of(self, parameters: Iterable[Tensor]) -> None:
        own = (key for key in map(id, parameters) if key in self.latest_squares)
        self.stepped_squares |= {key: self.latest_squares[key] for key in own}

    def loss_is_finite(self) -> bool:
        return math.isfinite((self.loss or 0.0) + (0.0 if self.worst_loss is None else self.worst_loss.value))

    def gradients_are_finite(self) -> bool:
        """As far as they were measured."""
        return math.isfinite(read_sum(self.latest_squares.values()) or 0.0)
