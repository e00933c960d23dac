"""A recorded run as the panel shows it: live in the tab, or frozen in a report file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from initwatch.display import markup, views
from initwatch.display.blocks import depths
from initwatch.display.heat_map import heat_map
from initwatch.display.plots import figure_data
from initwatch.display.profile import Profiled
from initwatch.display.timeline import Curve, timeline
from initwatch.records import SECONDARY_STATISTICS
from initwatch.tensorboard.run import Run

SLIDER_STEPS = 2500
HEAT_COLUMNS = range(16, 401)
HEAT_CELLS = 100_000

Shown = Mapping[Run, int]
"""A run and then those that are overlaid on it, each with the index of its colour."""


def overview(run: Run, steps: int = SLIDER_STEPS) -> dict[str, Any]:
    report = run.report()
    view = views.overview(run.findings, run.layer_names, run.sample(run.recorded_steps, steps))
    return view | {"verdict": markup.verdict_html(report), "findings_html": markup.findings_html(report)}


def step_view(runs: Shown, step: int) -> dict[str, Any]:
    """Each run at its recorded step that is nearest: after a spike, that is the next one."""
    profiled: list[Profiled] = []
    for run, colour in runs.items():
        report = run.report(min(run.recorded_steps, key=lambda recorded: abs(recorded - step), default=None))
        is_level = not profiled or report.step in (profiled[0].report.step, None)
        profiled.append(Profiled(run.name if is_level else f"{run.name} (step {report.step})", report, colour))
    return views.step_view(profiled, next(iter(runs)).layer_names)


def timeline_view(runs: Shown, window: tuple[float, float] | None = None) -> dict[str, Any]:
    curves = [Curve(run.name, run.points, colour) for run, colour in runs.items()]
    return {"figure": figure_data(timeline(curves, next(iter(runs)).findings, window))}


def heat_view(run: Run, statistic: str, cells: int = HEAT_CELLS) -> dict[str, Any]:
    columns = min(max(cells // max(len(run.layer_names), 1), HEAT_COLUMNS[0]), HEAT_COLUMNS[-1])
    steps = run.sample((statistic in SECONDARY_STATISTICS and run.detailed_steps) or run.recorded_steps, columns)
    roles = depths(tuple(run.layer_names)).by_role()
    names = [name for members in roles.values() for name in members]
    history = run.history(statistic, steps, names)
    kept = np.flatnonzero(history.measured.any(axis=1))  # an activation has no weight gradient, for one
    row = {names[source]: index for index, source in enumerate(kept)}
    groups = {role: own for role, members in roles.items() if (own := [name for name in members if name in row])}
    gap = max(len(row) // 100, views.BRIDGED_GAP if len(groups) == 1 else 0)
    return {
        "steps": steps if row else [],
        "spans": {views.finding_key(finding): views.spans(finding, row, gap) for finding in run.findings},
        "figure": figure_data(heat_map(statistic, groups, steps, history.values[kept], history.measured[kept])),
    }
