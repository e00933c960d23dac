"""A recorded run as the panel shows it: live in the tab, or frozen in a report file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from initwatch.display import markup, views
from initwatch.display.figures import heat_map
from initwatch.records import SECONDARY_STATISTICS
from initwatch.tensorboard.run import Run

SLIDER_STEPS = 2500
HEAT_COLUMNS = range(16, 401)
HEAT_CELLS = 100_000


def overview(run: Run) -> dict[str, Any]:
    steps = run.sample(run.recorded_steps, SLIDER_STEPS)
    return views.overview(run.findings, run.layer_names, steps) | {"diagnosis": markup.diagnosis_html(run.report())}


def step_view(run: Run, step: int, others: Sequence[Run] = ()) -> dict[str, Any]:
    reports = {}
    for member in (run, *others):
        report = member.report(step)
        reports[member.name if report.step in (step, None) else f"{member.name} (step {report.step})"] = report
    return views.step_view(reports, run.layer_names)


def heat_view(run: Run, figure: str, cells: int = HEAT_CELLS) -> dict[str, Any]:
    columns = min(max(cells // max(len(run.layer_names), 1), HEAT_COLUMNS[0]), HEAT_COLUMNS[-1])
    steps = run.sample((figure in SECONDARY_STATISTICS and run.detailed_steps) or run.recorded_steps, columns)
    history = run.history(figure, steps, run.layer_names)
    rows = np.flatnonzero(history.measured.any(axis=1))  # an activation has no weight gradient, for one
    picture = heat_map(
        figure, [run.layer_names[row] for row in rows], steps, history.values[rows], history.measured[rows]
    )
    return {"steps": steps, "positions": rows.tolist(), "figure": views.figure_data(picture)}
