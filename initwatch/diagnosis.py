"""What is known of a model at one step: its layers' statistics, and what is wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

from initwatch.findings import Finding, plain
from initwatch.records import SECONDARY_STATISTICS, LayerStats, StepRecord

D = TypeVar("D", bound="Diagnosis")


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The data of a `Report`. `findings` has the root cause first; `layers` is in execution order."""

    layers: Mapping[str, LayerStats] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    step: int | None = None
    replayed: bool = False
    """The statistics come from an eager replay: of a compiled step, or of an unrecorded one that went wrong."""
    detail_step: int | None = None
    """Set when the secondary statistics are those of an earlier step than `step`."""
    notes: tuple[str, ...] = ()
    """What could not be measured, and why."""
    is_complete: bool = True
    """False when part of the run was not seen, or its log was lost. The notes say which."""
    blocks: Mapping[str, LayerStats] = field(default_factory=dict)
    """The output of each repeated block, such as `layers.7`. In a residual network, that is the residual stream."""

    @classmethod
    def of(
        cls: type[D],
        record: StepRecord | None,
        detailed: StepRecord | None,
        findings: Sequence[Finding],
        notes: Sequence[str] = (),
        *,
        is_complete: bool = True,
    ) -> D:
        """The report on `record`, with the statistics that it lacks taken from `detailed`, the last detailed step."""
        if record is None:
            return cls(findings=list(findings), notes=tuple(notes), is_complete=is_complete)
        layers, detail_step = dict(record.layers), None
        if detailed is not None and not record.detailed:
            detail_step = detailed.step
            for name in layers.keys() & detailed.layers.keys():
                secondary = {statistic: getattr(detailed.layers[name], statistic) for statistic in SECONDARY_STATISTICS}
                layers[name] = replace(layers[name], **secondary)
        return cls(
            layers, list(findings), record.step, record.replayed, detail_step, tuple(notes), is_complete, record.blocks
        )

    @property
    def ok(self) -> bool:
        """The whole run was seen, and it has no active alarm."""
        return bool(self.layers) and self.is_complete and not any(f.is_alarm and f.is_active for f in self.findings)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "step": self.step,
            "replayed": self.replayed,
            "detail_step": self.detail_step,
            "notes": list(self.notes),
            "is_complete": self.is_complete,
            "findings": [finding.to_dict() for finding in self.findings],
            "layers": {name: plain(asdict(stats)) for name, stats in self.layers.items()},
            "blocks": {name: plain(asdict(stats)) for name, stats in self.blocks.items()},
        }
