"""What a section is given, and what it yields."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

GPU_MODELS = ("gpt2", "resnet50")


@dataclass(frozen=True)
class Options:
    device: str
    chosen_models: tuple[str, ...]
    full: bool

    def models(self, *on_cpu: str) -> tuple[str, ...]:
        return self.chosen_models or (GPU_MODELS if self.device == "cuda" else on_cpu)


@dataclass(frozen=True)
class Result:
    what: str
    measured: str
    target: str = ""
    holds: bool | None = None
    """None for a figure that has no target."""

    def __str__(self) -> str:
        verdict = {True: "holds ", False: "MISSED", None: "      "}[self.holds]
        return f"  {verdict} {self.what:<58} {self.measured}" + (f"  (target: {self.target})" if self.target else "")


def at_most(what: str, value: float, limit: float, form: str, note: str = "") -> Result:
    measured = form.format(value) + (f"; {note}" if note else "")
    return Result(what, measured, f"at most {form.format(limit)}", value <= limit)


@dataclass(frozen=True)
class Extra:
    """The mean paired difference between laps with and without a monitor. A median would hide periodic work."""

    seconds: float
    error: float
    baseline: float

    @classmethod
    def between(cls, monitored: Sequence[float], plain: Sequence[float], steps_per_lap: int = 1) -> Extra:
        differences = [(a - b) / steps_per_lap for a, b in zip(monitored, plain, strict=True)]
        return cls(fmean(differences), stdev(differences) / math.sqrt(len(differences)), fmean(plain) / steps_per_lap)

    def __str__(self) -> str:
        share, error = self.seconds / self.baseline, self.error / self.baseline
        return f"{share:+.1%} ± {error:.1%} ({1e3 * self.seconds:+.2f} ms on {1e3 * self.baseline:.1f} ms)"
