"""What the rules conclude, and what they advise."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from initwatch.wording import code_lines, first_sentence, layer_label, layer_list, printable, wrapped

Severity = Literal["info", "warning", "error"]
Cause = Literal["init", "learning-rate", "data", "architecture", "code", "unknown"]

SEVERITIES: tuple[Severity, ...] = ("info", "warning", "error")
CONSEQUENCES_SHOWN = 4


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
    """The rule's page, which `initwatch explain` prints; None for a rule of the user's own."""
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

    @property
    def page_name(self) -> str | None:
        """What to ask `initwatch explain` for."""
        return self.page and self.page.rpartition("/")[2].removesuffix(".md")

    def circumstances(self) -> str:
        """The cause, the time and the place, as in "cause: init, step 0, cleared at step 50"."""
        parts = [f"cause: {printable(self.cause)}", f"step {self.step}"]
        if self.cleared_step is not None:
            parts.append(f"cleared at step {self.cleared_step}")
        if self.rank is not None:
            parts.append(f"rank {self.rank}")
        return ", ".join(parts)

    def whereabouts(self) -> str:
        """The step and the first layer, as in "step 50, layer fc1 and 3 more"."""
        more = f" and {len(self.layers) - 1:,} more" if len(self.layers) > 1 else ""
        return f"step {self.step}" + (f", layer {layer_label(self.layers[0])}{more}" if self.layers else "")

    def evidence_items(self) -> list[str]:
        return [
            f"{printable(name)}={value:{'.0f' if value % 1 == 0 and abs(value) < 1e6 else '.3g'}}"
            for name, value in self.evidence.items()
        ]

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
        lines = wrapped(f"[{self.severity}] {self.message}")
        lines += wrapped(f"Rule: {printable(self.rule)}, {self.circumstances()}", "  ")
        if self.source:
            lines.append(f"  At: {printable(self.source)}")
            lines += [f"      {printable(self.source_line)}"] if self.source_line else []
        if self.layers:
            lines += wrapped(f"Layers: {layer_list(self.layers)}", "  ")
        if self.evidence:
            lines += wrapped(f"Evidence: {', '.join(self.evidence_items())}", "  ")
        for symptom in self.consequences[:CONSEQUENCES_SHOWN]:
            lines += wrapped(f"Leads to ({symptom.whereabouts()}): {first_sentence(symptom.message)}", "  ")
        if rest := self.consequences[CONSEQUENCES_SHOWN:]:
            others = ", ".join(f"{printable(symptom.rule)} ({symptom.whereabouts()})" for symptom in rest)
            lines += wrapped(f"Also leads to: {others}", "  ")
        for position, advice in enumerate(self.advice):
            lines += wrapped(f"{'Or' if position else 'Fix'}: {advice.message}", "  ")
            lines += code_lines(advice.code) if advice.code else []
        if self.page_name:
            lines.append(f"  More: initwatch explain {printable(self.page_name)}")
        return "\n".join(lines).rstrip("\n")


def plain(value: Any) -> Any:
    """`value` as strict JSON can hold it: non-finite numbers become "nan", "inf" and "-inf", which `float` reads."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
