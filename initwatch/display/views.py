"""What `panel.js` asks for, as JSON-ready data: the same whether it is served live or embedded in a page."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from plotly.graph_objects import Figure

from initwatch.diagnosis import Diagnosis
from initwatch.display.figures import depth_profile
from initwatch.display.markup import PROFILES, table_html
from initwatch.display.text import active_alarms, named_layers, provenance
from initwatch.findings import Finding

MAX_SPANS = 40
BRIDGED_GAP = 2  # the norm and the activation between two weight layers


def overview(findings: Sequence[Finding], axis: Sequence[str], steps: Sequence[int]) -> dict[str, Any]:
    """What does not depend on the chosen step. `axis` is the order in which the figures place the layers."""
    position = {name: index for index, name in enumerate(axis)}
    highlights = []
    for finding in findings:
        positions = sorted({position[name] for name in finding.layers or named_layers(finding) if name in position})
        highlights.append(
            {
                "key": f"{finding.rule} {finding.step} {finding.rank}",
                "step": finding.step,
                "positions": positions,
                "spans": _spans(positions, max(len(axis) // MAX_SPANS, BRIDGED_GAP)),
            }
        )
    alarms = active_alarms(findings)
    return {"steps": list(steps), "findings": highlights, "lead": findings.index(alarms[0]) if alarms else None}


def step_view(reports: Mapping[str, Diagnosis], axis: Sequence[str]) -> dict[str, Any]:
    """The profiles of all `reports`, by label, and the table of the first."""
    first = next(iter(reports.values()))
    runs = {label: report.layers for label, report in reports.items()}
    return {
        "profiles": {figure: figure_data(depth_profile(figure, axis, runs)) for figure in PROFILES},
        "table": table_html(first, axis),
        "provenance": " ".join(provenance(first)),
    }


def figure_data(figure: Figure) -> dict[str, Any]:
    return json.loads(figure.to_json())


def _spans(positions: Sequence[int], bridged_gap: int) -> list[list[int]]:
    """First and last of each stretch. Small gaps are bridged, as stripes are hard on the eye and slow to draw."""
    spans: list[list[int]] = []
    for position in positions:
        if spans and position - spans[-1][1] <= bridged_gap + 1:
            spans[-1][1] = position
        else:
            spans.append([position, position])
    return spans
