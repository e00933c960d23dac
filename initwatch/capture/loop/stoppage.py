"""Notices a loop that goes on calling the model, and takes no more steps."""

from __future__ import annotations

from typing import Any

from initwatch.capture.replay.calls import Call
from initwatch.capture.tensors import has_non_finite, main_tensor
from initwatch.records import Stoppage

SKIPS_REPORTED_AT = 30
"""A scaler starts at 2**16 and halves at each skip, so by now no scale can be to blame. Nor can bad luck."""
FEWEST_CALLS, MOST_CALLS = 100, 2000
"""With no backward pass and finite outputs it may be an evaluation, unless it outlasts the training so far."""
BEYOND_USUAL = 4


class StoppageWatch:
    """Counts what happens between steps, and compares it with the most that any step has taken."""

    def __init__(self) -> None:
        self.is_non_finite = False
        """Of the stoppage that was last found."""
        self._calls = self._passes = self._non_finite = self._like_training = 0
        self._most_calls = self._most_passes = self._calls_in_steps = 0
        self._shapes: list[Any] | None = None
        self.current: Stoppage | None = None
        """Until a step ends."""

    def step_ends(self, typical_call: Call | None = None) -> None:
        if typical_call is not None:
            self._shapes = [tensor.shape[:1] for tensor in typical_call.inputs()]
        self._most_calls, self._most_passes = max(self._most_calls, self._calls), max(self._most_passes, self._passes)
        self._calls_in_steps += self._calls
        self._calls = self._passes = self._non_finite = self._like_training = 0
        self.current = None

    def after_call(self, call: Call, output: Any) -> bool:
        """For a call in training mode, with gradients. Says whether a stoppage has just been found."""
        self._calls += 1
        if self._calls <= self._most_calls or self.current:
            return False
        main = main_tensor(output)
        self._non_finite += main is not None and has_non_finite(main) and not bool(main.isneginf().any())
        self._like_training += [tensor.shape[:1] for tensor in call.inputs()] == self._shapes
        patience = max(min(self._calls_in_steps, MOST_CALLS), FEWEST_CALLS, BEYOND_USUAL * self._most_calls)
        return self._stoppage(self._like_training >= patience)

    def after_backward(self, *, is_finite: bool, was_dropped: bool) -> bool:
        """The same for a backward pass. `was_dropped`: earlier passes were cleared without being used."""
        self._passes += 1
        self._non_finite += not is_finite
        is_long = self._passes >= max(FEWEST_CALLS, BEYOND_USUAL * self._most_passes)
        return self._stoppage(is_long and was_dropped and self._most_passes > 0)

    def _stoppage(self, is_long: bool) -> bool:
        self.is_non_finite = self._non_finite >= max(SKIPS_REPORTED_AT, self._calls / 2)
        if self.current or not (is_long or self.is_non_finite):
            return False
        self.current = Stoppage(self._calls, self._passes)
        return True
