"""What `check_scaling()` found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from initwatch.findings import Finding


class Slopes(NamedTuple):
    """Log-log slopes against size: 0 is level, and 1 is in proportion. None where there is nothing to measure."""

    activation: float | None
    """Of the standard deviation of the layer's output at the start."""
    update: float | None
    """Of how far training the layer's own weights moved its output: the RMS of (W - W0) x."""


class Series(NamedTuple):
    """The values behind `Slopes`, one for each size."""

    activation: tuple[float | None, ...]
    update: tuple[float | None, ...]


@dataclass(frozen=True, repr=False)
class Scaling:
    """Layers have the names that they have in the largest model, and are in execution order."""

    sizes: tuple[float, ...]
    slopes: Mapping[str, Slopes]
    series: Mapping[str, Series]
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return not any(finding.is_alarm for finding in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        from initwatch.display.scaling import scaling_text

        return scaling_text(self)

    def _repr_html_(self) -> str:
        from initwatch.display.scaling import scaling_html

        return scaling_html(self)
