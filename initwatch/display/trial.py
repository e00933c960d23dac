"""The loss curves of a repair's trial."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from initwatch.display.table import table_lines

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Curves = Mapping[str, Sequence[float]]
COLUMNS = 6


def curves_table(curves: Curves) -> list[str]:
    """The losses at a few evenly spaced steps."""
    last = min(map(len, curves.values())) - 1
    steps = [round(last * column / (COLUMNS - 1)) for column in range(COLUMNS)]
    rows = [[name, *(f"{losses[step]:.3g}" for step in steps)] for name, losses in curves.items()]
    return table_lines(["loss at step", *map(str, steps)], rows)


def curves_figure(curves: Curves) -> Figure:
    import plotly.graph_objects as go

    from initwatch.display import plots

    finite = {name: [loss if math.isfinite(loss) else None for loss in losses] for name, losses in curves.items()}
    lines = [
        go.Scatter(y=losses, name=name + " (until NaN)" * (None in losses), line=plots.run_line(index, dash=index))
        for index, (name, losses) in enumerate(reversed(finite.items()))
    ]
    is_positive = all(loss is None or loss > 0 for losses in finite.values() for loss in losses)
    losses_axis = {**(plots.LOG_AXIS if is_positive else {}), "title": "loss"}
    return go.Figure(lines, plots.layout({"title": "step of the trial"}, losses_axis, height=260))
