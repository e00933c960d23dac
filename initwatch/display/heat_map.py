"""A statistic of every layer against time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import plotly.graph_objects as go

from initwatch.display import plots
from initwatch.display.text import FRACTIONS, TITLES
from initwatch.records import BLOCK_MARK
from initwatch.wording import layer_label, shared_prefix

SET_APART = {"zero": "#C4C4C4", "NaN or inf": plots.NON_FINITE}
TICKS = 22


def heat_map(
    statistic: str, groups: Mapping[str, Sequence[str]], steps: Sequence[int], values: np.ndarray, measured: np.ndarray
) -> go.Figure:
    """`values` and `measured` have a column per step, and a row per layer of `groups`, which has the layers by role."""
    layers = [name for names in groups.values() for name in names]
    if not layers:
        return plots.message_figure("No layer has this statistic.")
    finite = measured & np.isfinite(values)
    is_fraction = statistic in FRACTIONS
    ordinary = finite if is_fraction else finite & (values != 0)
    z = np.full(values.shape, np.nan, np.float32)
    z[ordinary] = values[ordinary] if is_fraction else np.log10(np.abs(values[ordinary]))
    scale: dict[str, Any]
    scale = {"zmin": 0, "zmax": 1, "colorbar": {"tickformat": ".0%"}} if is_fraction else _log_scale(z[ordinary])
    # Above the map, where it takes none of a narrow screen's width.
    scale["colorbar"] |= {"orientation": "h", "thickness": 9, "outlinewidth": 0, "tickfont": {"size": 11}}
    scale["colorbar"] |= {"x": 0, "xanchor": "left", "xpad": 0, "len": 0.6, "ypad": 0, "y": 1.02, "tickangle": 0}

    # Plotly would read a name such as "0.5" as a position; the zero-width space keeps it a name.
    rows = [
        f"output of {name.removesuffix(BLOCK_MARK)}" if name.endswith(BLOCK_MARK) else layer_label(name)
        for name in layers
    ]
    cells = {
        "x": [f"{step}\u200b" for step in steps],
        "y": [f"{plots.label(row)}\u200b" for row in rows],
        "hoverongaps": False,
    }
    hover = "%{y}<br>step %{x}<br>"
    number = f"{TITLES[statistic]} %{{customdata:{'.1%' if is_fraction else '.3~g'}}}<extra></extra>"
    traces = [go.Heatmap(z=z, customdata=values, colorscale="Viridis", hovertemplate=hover + number, **scale, **cells)]
    for (meaning, colour), where in zip(SET_APART.items(), (finite & ~ordinary, measured & ~finite), strict=True):
        if where.any():
            traces.append(
                go.Heatmap(
                    z=np.where(where, np.float32(1), np.float32("nan")),
                    name=meaning,
                    colorscale=[(0, colour), (1, colour)],
                    showscale=False,
                    showlegend=True,
                    hovertemplate=f"{hover}{meaning}<extra></extra>",
                    **cells,
                )
            )
    ticks, borders = _rows_axis(groups)
    category = {"type": "category", "showgrid": False, "ticks": "outside"}
    layout = plots.layout(
        height=min(560, 150 + 16 * len(layers)),
        xaxis=category | {"title": {"text": "recorded step", "standoff": 6}, "tickangle": 0},
        yaxis=category | ticks | {"autorange": "reversed", "ticklen": 10},
        legend={"orientation": "h", "x": 1, "xanchor": "right", "y": 0, "yref": "container", "yanchor": "bottom"},
        shapes=[
            {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y, "line": {"color": "#fff", "width": 1}}
            for y in borders
        ],
        uirevision=statistic,  # another statistic has other rows, so a zoom must not carry over
    )
    return go.Figure(traces, layout)


def _log_scale(powers_of_ten: np.ndarray) -> dict[str, Any]:
    # At least two powers of ten, or the noise of a sound run would look like a pattern.
    low, high = (float(powers_of_ten.min()), float(powers_of_ten.max())) if len(powers_of_ten) else (0, 0)
    low, high = min(low, (low + high) / 2 - 1), max(high, (low + high) / 2 + 1)
    powers = list(range(math.ceil(low), math.floor(high) + 1, math.ceil((high - low) / 4)))
    labels = [f"{10.0**power:g}" if abs(power) < 4 else f"1e{power}" for power in powers]
    return {"zmin": low, "zmax": high, "colorbar": {"tickvals": powers, "ticktext": labels}}


def _rows_axis(groups: Mapping[str, Sequence[str]]) -> tuple[dict[str, Any], list[float]]:
    """The ticks, one for each role or for every few layers, and the borders between the roles."""
    if len(groups) == 1:
        [names] = groups.values()
        rows, prefix = range(0, len(names), len(names) // TICKS + 1), shared_prefix(names)
        return {"tickvals": list(rows), "ticktext": [plots.tick_label(names[row], prefix) for row in rows]}, []
    ends = list(accumulate(map(len, groups.values())))
    middles = [end - (len(names) + 1) / 2 for end, names in zip(ends, groups.values(), strict=True)]
    roles = [role if len(role) <= plots.TICK_LENGTH else f"{role[: plots.TICK_LENGTH - 1]}…" for role in groups]
    return {"tickvals": middles, "ticktext": list(map(plots.label, roles))}, [end - 0.5 for end in ends[:-1]]
