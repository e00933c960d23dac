"""A recorded run as the panel shows it: live in the tab, or frozen in a report file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from initwatch.display import markup, views
from initwatch.display.figures import heat_map
from initwatch.display.page import document, embedded_panel
from initwatch.records import FIGURES, SECONDARY_FIGURES
from initwatch.tensorboard.run import Run, last_by

SLIDER_STEPS = 2500
HEAT_COLUMNS = range(16, 401)
HEAT_CELLS = 100_000
FILE_HEAT_CELLS = 30_000
FILE_STEPS = 8


def overview(run: Run) -> dict[str, Any]:
    steps = sample(run, run.recorded_steps, SLIDER_STEPS)
    return views.overview(run.findings, run.layer_names, steps) | {"diagnosis": markup.diagnosis_html(run.report())}


def step_view(run: Run, step: int, others: Sequence[Run] = ()) -> dict[str, Any]:
    reports = {}
    for member in (run, *others):
        report = member.report(step)
        reports[member.name if report.step in (step, None) else f"{member.name} (step {report.step})"] = report
    return views.step_view(reports, run.layer_names)


def heat_view(run: Run, figure: str, cells: int = HEAT_CELLS) -> dict[str, Any]:
    columns = min(max(cells // max(len(run.layer_names), 1), HEAT_COLUMNS[0]), HEAT_COLUMNS[-1])
    steps = sample(run, (figure in SECONDARY_FIGURES and run.detailed_steps) or run.recorded_steps, columns)
    history = run.history(figure, steps)
    rows = np.flatnonzero(history.measured.any(axis=1))  # an activation has no weight gradient, for one
    picture = heat_map(
        figure, [run.layer_names[row] for row in rows], steps, history.values[rows], history.measured[rows]
    )
    return {"steps": steps, "positions": rows.tolist(), "figure": views.figure_data(picture)}


def sample(run: Run, steps: Sequence[int], count: int) -> list[int]:
    """About `count` of `steps`, evenly spread, with the first, the last and those at which a finding was raised."""
    if len(steps) <= count:
        return list(steps)
    even = (steps[round(index)] for index in np.linspace(0, len(steps) - 1, count))
    return sorted({*even, *(last_by(steps, finding.step) for finding in run.findings)})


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
    steps = sample(run, run.recorded_steps, FILE_STEPS)
    frozen: dict[str, Any] = {
        "overview": views.overview(run.findings, run.layer_names, steps),
        "steps": {step: step_view(run, step) for step in steps},
        "heat": {figure: heat_view(run, figure, FILE_HEAT_CELLS) for figure in FIGURES},
    }
    return embedded_panel(markup.panel_html(diagnosis, frozen["steps"][steps[-1]]["table"]), frozen)
