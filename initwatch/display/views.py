"""What `panel.js` asks for, as JSON-ready data: the same whether it is served live or embedded in a page."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from initwatch.display.blocks import depths
from initwatch.display.markup import PROFILES, table_html
from initwatch.display.plots import figure_data
from initwatch.display.profile import Profiled, depth_profile
from initwatch.display.text import active_alarms, named_layers, provenance
from initwatch.findings import Finding

MAX_SPANS = 40
BRIDGED_GAP = 2  # the norm and the activation between two weight layers


def overview(findings: Sequence[Finding], axis: Sequence[str], steps: Sequence[int]) -> dict[str, Any]:
    """What does not depend on the chosen step. `axis` has the layers in the order of the table and the profiles."""
    placed, row = depths(tuple(axis)), {name: index for index, name in enumerate(axis)}
    gap = 0 if placed.stacks else max(len(axis) // MAX_SPANS, BRIDGED_GAP)
    highlights = [
        {
            "key": finding_key(finding),
            "step": finding.step,
            "rows": _positions(finding, row),
            "spans": spans(finding, placed.position, gap),
        }
        for finding in findings
    ]
    alarms = active_alarms(findings)
    return {"steps": list(steps), "findings": highlights, "opensAt": alarms[0].step if alarms else None}


def step_view(runs: Sequence[Profiled], axis: Sequence[str]) -> dict[str, Any]:
    """The profiles of all `runs`, and the table of the first."""
    first = runs[0].report
    return {
        "step": first.step or 0,
        "profiles": {statistic: figure_data(depth_profile(statistic, axis, runs)) for statistic in PROFILES},
        "table": table_html(first, axis),
        "provenance": " ".join(provenance(first)),
    }


def finding_key(finding: Finding) -> str:
    return f"{finding.rule}@{finding.step}" + ("" if finding.rank is None else f"@{finding.rank}")


def spans(finding: Finding, position: Mapping[str, int], bridged_gap: int) -> list[list[int]]:
    """First and last of each stretch of the finding's layers. Gaps are bridged, as stripes are hard on the eye."""
    stretches: list[list[int]] = []
    for place in _positions(finding, position):
        if stretches and place - stretches[-1][1] <= bridged_gap + 1:
            stretches[-1][1] = place
        else:
            stretches.append([place, place])
    return stretches


def _positions(finding: Finding, position: Mapping[str, int]) -> list[int]:
    return sorted({position[name] for name in finding.layers or named_layers(finding) if name in position})
