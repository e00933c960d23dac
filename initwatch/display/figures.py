"""The Plotly figures. They have no background or text colour of their own, so they suit light and dark pages."""

from __future__ import annotations

import html
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from initwatch.display.text import FRACTIONS, TITLES
from initwatch.records import LayerStats
from initwatch.wording import layer_label, printable

HEALTHY_BANDS = {"activation_std": (0.1, 10.0), "grad_norm_ratio": (1e-2, 50.0)}
BAND_LABELS = {"activation_std": "usual", "grad_norm_ratio": "healthy"}

# Okabe and Ito's colour-blind-safe set. Line styles differ too, so colour is never the only cue.
RUN_COLOURS = ("#2B8CCB", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#999999", "#D55E00")
RUN_DASHES = ("solid", "dash", "dot", "dashdot")
RUN_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down")
GRID = "rgba(128,128,128,0.2)"
BAND = "rgba(0,158,115,0.13)"
SET_APART = {"zero": "#C4C4C4", "NaN or inf": "#E8290B"}
MARKERS_UP_TO = 120
TICKS = 11
TICK_LENGTH = 16


def depth_profile(figure: str, axis: Sequence[str], runs: Mapping[str, Mapping[str, LayerStats]]) -> go.Figure:
    """`figure` against the layers of `axis`, on a log scale, with a line for each of `runs`.

    The axis is the first run's. A run of another network is stretched to it, and so compared by relative depth.
    """
    points = {
        label: _points(figure, axis, layers, by_name=index == 0 or _same_network(axis, list(layers)))
        for index, (label, layers) in enumerate(runs.items())
    }
    band = HEALTHY_BANDS[figure]
    drawn = np.concatenate([band, *(values[_fits_log_axis(values)] for _, values, _ in points.values())])
    low, high = np.log10(drawn.min()), np.log10(drawn.max())
    margin = 0.06 * (high - low) + 0.1
    # A log axis has no place for zeros and non-finite values, so they line its bottom and its top.
    floor, ceiling = max(low - margin, -323), min(high + margin, 308)

    lines, outliers = [], []
    for index, (label, (x, values, names)) in enumerate(points.items()):
        colour = RUN_COLOURS[index % len(RUN_COLOURS)]
        shared = {"legendgroup": str(index), "name": _text(label)}
        run = f"<extra>{'%{fullData.name}' if len(runs) > 1 else ''}</extra>"
        lines.append(
            go.Scatter(
                x=x,
                y=np.where(_fits_log_axis(values), values, np.nan),
                text=names,
                mode="lines+markers" if len(x) <= MARKERS_UP_TO else "lines",
                line={"color": colour, "width": 1.6, "dash": RUN_DASHES[index % len(RUN_DASHES)]},
                marker={"size": 6, "symbol": RUN_SYMBOLS[index % len(RUN_SYMBOLS)]},
                hovertemplate="%{text}<br>%{y:.3~g}" + run,
                showlegend=len(runs) > 1,
                **shared,
            )
        )
        for meaning, where, level, symbol in (
            ("zero", values == 0, floor, "circle-open"),
            ("NaN or inf", ~np.isfinite(values), ceiling, "x"),
        ):
            if where.any():
                first = np.arange(where.sum()) == 0
                outliers.append(
                    go.Scatter(
                        x=x[where],
                        y=np.full(where.sum(), 10.0**level),
                        hovertext=names[where],
                        text=np.where(first, meaning, ""),
                        textposition="top right" if meaning == "zero" else "bottom right",
                        mode="markers+text",
                        marker={"color": colour, "symbol": symbol, "size": 7},
                        hovertemplate="%{hovertext}<br>" + meaning + run,
                        cliponaxis=False,
                        showlegend=False,
                        **shared,
                    )
                )

    ticks = list(range(0, len(axis), len(axis) // TICKS + 1))
    pad = max(0.5, len(axis) / 100)
    layout = _layout(
        height=320,
        xaxis={
            "range": [-pad, len(axis) - 1 + pad],
            "tickvals": ticks,
            "ticktext": [_text(_shortened(layer_label(axis[tick]))) for tick in ticks],
            "title": {"text": "layer, from input to output", "standoff": 6},
            "showgrid": False,
            "ticks": "outside",
            "autotickangles": [0, -30],
            "tickfont": {"size": 11},
            "ticklabeloverflow": "allow",
        },
        yaxis={"type": "log", "range": [floor - margin / 2, ceiling + margin / 2], "exponentformat": "power"}
        | {"dtick": max(1, math.ceil((ceiling - floor) / 7)), "minexponent": 2, "tickfont": {"size": 11}},
        shapes=[
            {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "y0": band[0], "y1": band[1]}
            | {"fillcolor": BAND, "line": {"width": 0}, "layer": "below"}
            | {"label": {"text": BAND_LABELS[figure], "textposition": "top left", "font": {"size": 11}}}
        ],
    )
    return go.Figure(lines + outliers, layout)


def heat_map(
    figure: str, layers: Sequence[str], steps: Sequence[int], values: np.ndarray, measured: np.ndarray
) -> go.Figure:
    """`values` and `measured` have a row per layer and a column per step."""
    if not layers:
        note = {"text": "No layer has this figure.", "showarrow": False, "xref": "paper", "yref": "paper"}
        return go.Figure(layout=_layout({"visible": False}, {"visible": False}, height=130, annotations=[note]))
    finite = measured & np.isfinite(values)
    is_fraction = figure in FRACTIONS
    ordinary = finite if is_fraction else finite & (values != 0)
    z = np.full(values.shape, np.nan, np.float32)
    z[ordinary] = values[ordinary] if is_fraction else np.log10(np.abs(values[ordinary]))
    if is_fraction:
        scale: dict[str, Any] = {"zmin": 0, "zmax": 1, "colorbar": {"tickformat": ".0%"}}
    else:
        # At least two powers of ten, or the noise of a sound run would look like a pattern.
        low, high = (float(z[ordinary].min()), float(z[ordinary].max())) if ordinary.any() else (0, 0)
        low, high = min(low, (low + high) / 2 - 1), max(high, (low + high) / 2 + 1)
        powers = list(range(math.ceil(low), math.floor(high) + 1, math.ceil((high - low) / 7)))
        labels = [f"10<sup>{power}</sup>".replace("-", "−") if power else "1" for power in powers]
        scale = {"zmin": low, "zmax": high, "colorbar": {"tickvals": powers, "ticktext": labels}}
    scale["colorbar"] |= {"thickness": 12, "outlinewidth": 0}
    if figure == "activation_mean":
        scale["colorbar"]["title"] = {"text": "magnitude", "side": "right"}

    # Plotly would read a name such as "0.5" as a position; the zero-width space keeps it a name.
    cells = {
        "x": [f"{step}\u200b" for step in steps],
        "y": [f"{_text(layer_label(name))}\u200b" for name in layers],
        "hoverongaps": False,
    }
    hover = "%{y}<br>step %{x}<br>"
    number = f"{TITLES[figure]} %{{customdata:{'.1%' if is_fraction else '.3~g'}}}<extra></extra>"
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
    plain_axis = {"type": "category", "showgrid": False, "ticks": "outside", "tickfont": {"size": 11}}
    layout = _layout(
        height=min(480, 130 + 16 * len(layers)),
        xaxis=plain_axis | {"title": {"text": "recorded step", "standoff": 6}, "nticks": 16, "tickangle": 0},
        yaxis=plain_axis | {"autorange": "reversed", "nticks": 22, "ticklen": 10},
        legend={"orientation": "h", "x": 1, "xanchor": "right", "y": 0, "yref": "container", "yanchor": "bottom"},
    )
    return go.Figure(traces, layout)


def _same_network(axis: Sequence[str], names: Sequence[str]) -> bool:
    return set(names) <= set(axis) and list(axis[-1:]) == names[-1:]


def _points(
    figure: str, axis: Sequence[str], layers: Mapping[str, LayerStats], *, by_name: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The positions, values and names of the layers that have the figure."""
    position: dict[str, float] = {name: index for index, name in enumerate(axis)}
    if not by_name:
        position = dict(zip(layers, np.linspace(0, max(len(axis) - 1, 0), len(layers)), strict=True))
    names = sorted((name for name in layers if getattr(layers[name], figure) is not None), key=position.__getitem__)
    return (
        np.array([position[name] for name in names], float),
        np.array([getattr(layers[name], figure) for name in names], float),
        np.array([_text(f"{layer_label(name)}  {layers[name].kind}") for name in names], object),
    )


def _fits_log_axis(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (values > 0)


def _layout(xaxis: dict[str, Any], yaxis: dict[str, Any], **settings: Any) -> dict[str, Any]:
    axis = {"gridcolor": GRID, "tickcolor": GRID, "zeroline": False, "automargin": True}
    return {
        "template": {},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "margin": {"l": 48, "r": 16, "t": 26, "b": 40},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "modebar": {"bgcolor": "rgba(0,0,0,0)", "color": "#888", "activecolor": RUN_COLOURS[0]},
        "hovermode": "closest",
        "xaxis": axis | xaxis,
        "yaxis": axis | yaxis,
        **settings,
    }


def _shortened(label: str) -> str:
    half = TICK_LENGTH // 2
    return label if len(label) <= TICK_LENGTH + 1 else f"{label[:half]}…{label[-half:]}"


def _text(text: str) -> str:
    """Plotly reads a subset of HTML, links included, in every label."""
    return html.escape(printable(text), quote=False)
