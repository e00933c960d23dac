"""Which steps are recorded, and what is measured in them."""

from __future__ import annotations

from dataclasses import dataclass

DETAIL_GAP = 50
"""Secondary statistics cost more than the others together, and change slowly."""
OPENING_STEPS = 4


@dataclass(frozen=True)
class Plan:
    """What to measure in one step, beyond its loss, its learning rates and whether it is finite."""

    recorded: bool = False
    """Each layer's output and gradients."""
    detailed: bool = False
    """The secondary statistics too."""
    traced: bool = False
    """The dataflow."""
    probed: bool = False
    """The attention scores."""
    sampled: bool = False
    """Values for histograms."""
    replayed: bool = False
    """The model is compiled, so all of the above is measured in an eager replay."""

    @property
    def follows_operations(self) -> bool:
        return self.traced or self.probed


UNRECORDED = Plan()


def is_default_step(step: int) -> bool:
    """0, 1, 2, 4 ... 32, then every 50th up to 5,000, then every 500th."""
    if step <= 32:
        return step & (step - 1) == 0
    return step % _gap(step) == 0


def _gap(step: int, is_replayed: bool = False) -> int:
    """A replay costs more than a whole step, so replays become rare sooner."""
    return 50 if step <= (500 if is_replayed else 5000) else 500


class Schedule:
    """The steps that are recorded whatever happens."""

    def __init__(self, every: int | None) -> None:
        if every is not None and (isinstance(every, bool) or not isinstance(every, int)):
            raise TypeError(f"every must be a whole number of steps or None, not {every!r}")
        if every is not None and every < 1:
            raise ValueError(f"every must be at least 1, not {every}; None records on the default schedule")
        self._every = every

    def next_recorded(self, step: int, *, is_replayed: bool = False) -> int:
        """The first after `step`."""
        if self._every is None and step < 32:
            return 1 << step.bit_length()
        gap = self._every or _gap(step + 1, is_replayed)
        return step + gap - step % gap

    def is_detailed(self, step: int, last_detailed: int) -> bool:
        """For a step that is recorded."""
        is_due = step - last_detailed >= min(DETAIL_GAP, last_detailed)
        return self._every is None or step <= OPENING_STEPS or is_default_step(step) or is_due
