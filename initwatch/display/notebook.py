"""How a `Diagnosis` and a `Repair` show in a notebook."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from initwatch.display import markup, views
from initwatch.display.page import embedded_figure, embedded_panel, fragment
from initwatch.display.profile import Profiled
from initwatch.display.text import touched_tensors
from initwatch.display.trial import curves_figure

if TYPE_CHECKING:
    from initwatch.diagnosis import Diagnosis
    from initwatch.findings import Finding
    from initwatch.repair.result import Repair


def report_html(report: Diagnosis) -> str:
    return _display(markup.diagnosis_html(report), report.findings, {"": report})


def repair_html(repair: Repair) -> str:
    summary = f"<h3>{markup.escape(repair.message)}</h3>"
    summary += "".join(f'<p class="iw-muted">{markup.escape(line)}</p>' for line in touched_tensors(repair))
    if repair.curves:
        summary += embedded_figure(curves_figure(repair.curves))
    if repair.after is repair.before:
        return _display(summary + markup.diagnosis_html(repair.before), repair.before.findings, {"": repair.before})
    summary += markup.verdict_html(repair.before, "Before: ") + markup.diagnosis_html(repair.after, "After: ")
    if repair.code:
        summary += (
            f'<section class="iw-card"><h4>The same in plain PyTorch</h4>{markup.code_html(repair.code)}</section>'
        )
    return _display(summary, repair.after.findings, {"after": repair.after, "before": repair.before})


def _display(diagnosis: str, findings: Sequence[Finding], reports: Mapping[str, Diagnosis]) -> str:
    axis = list(next(iter(reports.values())).layers)
    if not axis:
        return fragment(diagnosis, interactive=False)
    runs = [Profiled(label, report, colour) for colour, (label, report) in enumerate(reports.items())]
    view = views.step_view(runs, axis)
    panel = markup.panel_html("", diagnosis, view.pop("table"), timeline=False, heat_map=False)
    overview = views.overview(findings, axis, [view["step"]]) | {"opensAt": None}
    return fragment(embedded_panel(panel, {"overview": overview, "steps": [view]}))
