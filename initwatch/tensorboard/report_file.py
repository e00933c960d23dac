"""The HTML file that `initwatch report` writes: the tab's panels, with their data frozen in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from initwatch.display import markup, views
from initwatch.display.page import document, embedded_panel
from initwatch.records import STATISTICS
from initwatch.tensorboard.run import Run
from initwatch.tensorboard.run_views import heat_view, step_view

FILE_HEAT_CELLS = 30_000
FILE_STEPS = 8


def report_document(title: str, runs: Sequence[Run]) -> str:
    """A page with a section per run. Several runs are also overlaid, at their first step."""
    body = f"<h1>{markup.escape(title)}</h1>"
    measured = [run for run in runs if run.layer_names]
    if len(runs) > 1:
        body += "".join(
            f'<a href="#run-{index}">{markup.verdict_html(run.report(), f"{run.name}: ")}</a>'
            for index, run in enumerate(runs)
        )
    if len(measured) > 1:
        step = measured[0].recorded_steps[0]
        overlay = {"profiles": step_view(measured[0], step, measured[1:])["profiles"]}
        body += f"<h2>All runs at step {step}</h2>" + embedded_panel(
            markup.panel_html(table=None, heat_maps=False),
            {"overview": views.overview([], [], [step]), "steps": {step: overlay}},
        )
    for index, run in enumerate(runs):
        heading = f'<h2 id="run-{index}">{markup.escape(run.name)}</h2>' if len(runs) > 1 else ""
        body += heading + _frozen_panel(run)
    return document(title, body)


def _frozen_panel(run: Run) -> str:
    diagnosis = markup.diagnosis_html(run.report())
    if not run.layer_names:
        return diagnosis
    steps = run.sample(run.recorded_steps, FILE_STEPS)
    frozen: dict[str, Any] = {
        "overview": views.overview(run.findings, run.layer_names, steps),
        "steps": {step: step_view(run, step) for step in steps},
        "heat": {figure: heat_view(run, figure, FILE_HEAT_CELLS) for figure in STATISTICS},
    }
    return embedded_panel(markup.panel_html(diagnosis, frozen["steps"][steps[-1]]["table"]), frozen)
