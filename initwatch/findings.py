"""What the rules conclude, and what they advise."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Severity = Literal["info", "warning", "error"]
Cause = Literal["init", "learning-rate", "data", "architecture", "code", "unknown"]

SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error")


@dataclass(frozen=True)
class Advice:
    """One thing to do about a finding. `code` is plain PyTorch that expects the name `model`."""

    action: str
    message: str
    code: str | None = None


@dataclass(frozen=True)
class Finding:
    """One fault, with the symptoms that follow from it folded into `consequences`."""

    rule: str
    severity: Severity
    cause: Cause
    message: str
    layers: tuple[str, ...] = ()
    step: int = 0
    cleared_step: int | None = None
    rank: int | None = None
    evidence: Mapping[str, float] = field(default_factory=dict)
    consequences: tuple[Finding, ...] = ()
    advice: tuple[Advice, ...] = ()
    page: str | None = None
    """The manual's page for the rule; None for a rule of the user's own."""
    source: str | None = None
    """Where in the user's code the fault is made, as "path:line"."""
    source_line: str | None = None
    """The text of that line, kept because the log may be read where the code is not."""

    @property
    def is_alarm(self) -> bool:
        return self.severity != "info"

    @property
    def is_active(self) -> bool:
        return self.cleared_step is None

    def to_dict(self) -> dict[str, Any]:
        """Builtins only, so that it fits strict JSON and a `weights_only` checkpoint."""
        return plain(asdict(self))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Finding:
        nested = {
            "layers": tuple(data["layers"]),
            "evidence": {name: float(value) for name, value in data["evidence"].items()},
            "consequences": tuple(map(cls.from_dict, data["consequences"])),
            "advice": tuple(Advice(**advice) for advice in data["advice"]),
        }
        return cls(**{**data, **nested})

    def __str__(self) -> str:
        from initwatch.display.terminal import finding_text

        return finding_text(self)


def plain(value: Any) -> Any:
    """`value` as strict JSON can hold it: non-finite numbers become "nan", "inf" and "-inf", which `float` reads."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
