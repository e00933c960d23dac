"""The HTML file that `initwatch report` writes: the tab's panels, with their data frozen in."""

from __future__ import annotations

from collections.abc import Sequence

from initwatch.display import markup, views
from initwatch.display.page import document, embedded_panel
from initwatch.records import STATISTICS
from initwatch.tensorboard import run_views
from initwatch.tensorboard.run import Run
from initwatch.tensorboard.sweep import sweep_html

FILE_HEAT_CELLS = 30_000
FILE_STEPS = 8


def report_document(title: str, runs: Sequence[Run]) -> str:
    """A page with a section per run. Several runs are also listed, and overlaid at their first step."""
    body = f"<h1>{markup.escape(title)}</h1>"
    colours = {run: index for index, run in enumerate(runs)}
    if len(runs) == 1:
        return document(title, body + _frozen_panel(runs[0], 0))
    table = markup.table_frame_html("runs", sweep_html(colours, choosable=False))
    body += f'<section class="iw-card iw-runs" data-runs>{table}</section>'
    measured = {run: colour for run, colour in colours.items() if run.layer_names}
    if len(measured) > 1:
        step = next(iter(measured)).recorded_steps[0]
        frozen = {
            "overview": views.overview([], [], [step]),
            "timeline": run_views.timeline_view(measured),
            "steps": [run_views.step_view(measured, step) | {"table": None}],
        }
        body += "<h2>All runs</h2>" + embedded_panel(markup.panel_html(table=None, heat_map=False), frozen)
    for run, colour in colours.items():
        body += f'<h2 id="run-{colour}">{markup.escape(run.name)}</h2>{_frozen_panel(run, colour)}'
    return document(title, body)


def _frozen_panel(run: Run, colour: int) -> str:
    overview = run_views.overview(run, FILE_STEPS)
    steps = [run_views.step_view({run: colour}, step) for step in overview["steps"]]
    panel = markup.panel_html(
        overview.pop("verdict"), overview.pop("findings_html"), steps[-1]["table"] if steps else ""
    )
    heat = {statistic: run_views.heat_view(run, statistic, FILE_HEAT_CELLS) for statistic in STATISTICS}
    timeline = run_views.timeline_view({run: colour})
    return embedded_panel(panel, {"overview": overview, "timeline": timeline, "steps": steps, "heat": heat})
