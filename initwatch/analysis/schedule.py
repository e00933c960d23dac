"""What the learning rate has done over a run."""

from __future__ import annotations

NEGLIGIBLE = 0.03
"""Of the mean rate until then. A decay of 1/t never gets there, and the usual floor of a tenth does not either."""


class RateSchedule:
    """Fed with every step's rate or, for updates by hand, with that of the detailed steps."""

    def __init__(self) -> None:
        self.steps = self.changes = 0
        self.working_steps = 0
        """Up to the last step whose rate was not negligible."""
        self.working_rate = 0.0
        """The mean over those."""
        self.latest = 0.0
        self._total = 0.0

    def add(self, rate: float, steps: int = 1) -> None:
        self.changes += self.steps > 0 and rate != self.latest
        self.steps, self._total, self.latest = self.steps + steps, self._total + rate * steps, rate
        if rate >= NEGLIGIBLE * self.working_rate:
            self.working_steps, self.working_rate = self.steps, self._total / self.steps
