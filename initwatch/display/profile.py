"""A statistic against depth: layer by layer, or block by block with a line for each role."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import plotly.graph_objects as go

from initwatch.diagnosis import Diagnosis
from initwatch.display import plots
from initwatch.display.blocks import OUTSIDE, STREAM, Depths, depths, typical
from initwatch.records import BLOCK_MARK, with_blocks
from initwatch.wording import layer_label, shared_prefix

BANDS = {"activation_std": (0.1, 10.0), "grad_norm_ratio": (1e-2, 50.0)}
BAND_COLOUR = "rgba(0,158,115,0.13)"
RESCALING_KIND = re.compile("Norm|Attention|Embed")
"""Beside such layers, a sound network's statistics can be of any size, and a band would mislead."""
TEXT_COLOUR = "currentColor"
"""`panel.js` puts the page's text colour in its place."""
MARKERS_UP_TO = 120
TICKS = 10
LEAST_POWERS_OF_TEN = 1.6
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down")


@dataclass(frozen=True)
class Profiled:
    """One run in a profile."""

    label: str
    report: Diagnosis
    colour: int = 0


@dataclass(frozen=True)
class _Series:
    role: str
    x: np.ndarray
    values: np.ndarray
    names: np.ndarray

    @property
    def fits_log_axis(self) -> np.ndarray:
        return np.isfinite(self.values) & (self.values > 0)


def depth_profile(statistic: str, axis: Sequence[str], runs: Sequence[Profiled]) -> go.Figure:
    """`statistic` against the layers of `axis`, on a log scale. Colour tells the runs apart, or else one run's roles.

    The axis is the first run's. A run of another network is stretched to it, and so compared by relative depth.
    """
    placed = depths(tuple(axis))
    drawn = [(run, list(_series(statistic, axis, run.report, run is runs[0]))) for run in runs]
    if not any(own for _, own in drawn):
        return plots.message_figure("Not measured in this step.")
    is_chain = not placed.stacks and not any(RESCALING_KIND.search(s.kind) for s in runs[0].report.layers.values())
    band = BANDS[statistic] if is_chain else ()
    ordinary = np.concatenate([band, *(series.values[series.fits_log_axis] for _, own in drawn for series in own)])
    low, high = np.log10([ordinary.min(), ordinary.max()] if len(ordinary) else [1, 1])
    # A log axis has no place for zeros and non-finite values, so they line its bottom and its top.
    margin = max(0.06 * (high - low) + 0.1, (LEAST_POWERS_OF_TEN - high + low) / 2)
    floor, ceiling = 10 ** max(low - margin, -300), 10 ** min(high + margin, 300)

    roles = [role for role in placed.by_role() if role not in (STREAM, OUTSIDE)]
    traces: list[go.Scatter] = []
    for place, (run, own) in enumerate(drawn):
        for series in own:
            by_role = len(runs) == 1 and series.role
            style = _role_style(series, roles) if by_role else _run_style(series, run, place, own)
            is_named = len(runs) > 1 or bool(series.role)
            style["showlegend"] = is_named and all(trace.legendgroup != style["legendgroup"] for trace in traces)
            hover = f"<extra>{'%{fullData.name}' * (len(runs) > 1)}</extra>"
            y = np.where(series.fits_log_axis, series.values, np.nan)
            traces.append(
                go.Scatter(x=series.x, y=y, text=series.names, hovertemplate="%{text}<br>%{y:.3~g}" + hover, **style)
            )
    for run, own in drawn:
        traces += _off_the_axis(own, run, floor, ceiling, is_alone=len(runs) == 1)

    # Unseen, it keeps the axes at least this long: the noise of a level profile must not look like a pattern.
    extent = {"type": "rect", "x0": -0.5, "x1": len(placed.stops) - 0.5, "y0": floor, "y1": ceiling, "opacity": 0}
    shapes = [extent]
    if band:
        shapes.append(
            {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "y0": band[0], "y1": band[1]}
            | {"fillcolor": BAND_COLOUR, "line": {"width": 0}, "layer": "below"}
            | {"label": {"text": "usual range", "textposition": "top left", "font": {"size": 11}}}
        )
    legend_rows = -(-sum(bool(trace.showlegend) for trace in traces) // 3)
    settings = {"height": 300 + 19 * min(legend_rows, 6), "shapes": shapes}
    return go.Figure(traces, plots.layout(_depth_axis(placed), plots.LOG_AXIS, **settings))


def _series(statistic: str, axis: Sequence[str], report: Diagnosis, owns_axis: bool) -> Iterator[_Series]:
    """One for a plain network. For repeated blocks, the residual stream and each role of each stack."""
    stats, names = with_blocks(report.layers, report.blocks), list(report.layers)
    placed, stretch = depths(tuple(axis)), 1.0
    if not (owns_axis or (set(names) <= set(axis) and list(axis[-1:]) == names[-1:])):
        length, placed = len(placed.stops), depths(tuple(names))
        stretch = max(length - 1, 0) / max(len(placed.stops) - 1, 1)
    groups = [(STREAM, [[block + BLOCK_MARK] for block in stack.blocks]) for stack in placed.stacks]
    groups += [group for stack in placed.stacks for group in stack.roles.items()]
    groups.append((OUTSIDE if placed.stacks else "", [[name] for name in placed.outside]))
    for role, stops in groups:
        points = []
        for members in stops:
            present = [name for name in members if name in stats]
            if (value := typical(getattr(stats[name], statistic) for name in present)) is not None:
                name, kind = present[0].removesuffix(BLOCK_MARK), stats[present[0]].kind
                text = f"{layer_label(name)}  {kind}" + f", median of {len(present)} like it" * (len(present) > 1)
                points.append((placed.position[present[0]] * stretch, value, plots.label(text)))
        if points:
            x, values, texts = zip(*points, strict=True)
            yield _Series(role, np.array(x), np.array(values, float), np.array(texts, object))


def _role_style(series: _Series, roles: Sequence[str]) -> dict[str, Any]:
    named = {"name": plots.label(series.role), "legendgroup": series.role}
    if series.role == OUTSIDE:
        return named | {"mode": "markers", "marker": {"color": plots.GREY, "symbol": "diamond", "size": 7}}
    if series.role == STREAM:
        return named | {"mode": "lines", "line": {"width": 3.2}, "meta": TEXT_COLOUR, "zorder": 1}
    index = roles.index(series.role)
    line = plots.run_line(index, index // len(plots.COLOURS)) | {"width": 1.3}
    return named | {"mode": "lines+markers", "line": line, "marker": {"size": 3}}


def _run_style(series: _Series, run: Profiled, place: int, own: Sequence[_Series]) -> dict[str, Any]:
    line, mode = plots.run_line(run.colour, place), "lines+markers" if len(series.x) <= MARKERS_UP_TO else "lines"
    style = {"name": plots.label(run.label), "legendgroup": run.label, "mode": mode, "line": line}
    style["marker"] = {"size": 6, "symbol": SYMBOLS[place % len(SYMBOLS)]}
    if series.role == OUTSIDE:
        return style | {"mode": "markers"}
    if series.role == STREAM:
        return style | {"mode": "lines", "line": line | {"width": 3.2}, "zorder": 1}
    if series.role:
        return style | {"mode": "lines", "line": line | {"width": 1}, "opacity": 0.4 if own[0].role == STREAM else 0.8}
    return style


def _off_the_axis(
    own: Sequence[_Series], run: Profiled, floor: float, ceiling: float, *, is_alone: bool
) -> Iterator[go.Scatter]:
    """The markers of a run's zeros and of its non-finite values."""
    if not own:
        return
    x, values, names = (np.concatenate([getattr(series, part) for series in own]) for part in ("x", "values", "names"))
    for meaning, where, level, symbol, colour, side in (
        ("zero", values == 0, floor, "circle-open", plots.GREY, "top"),
        ("NaN or inf", ~np.isfinite(values), ceiling, "x", plots.NON_FINITE, "bottom"),
    ):
        if where.any():
            first = np.arange(where.sum()) == x[where].argmin()
            yield go.Scatter(
                x=x[where],
                y=np.full(where.sum(), level),
                name=plots.label(run.label),
                legendgroup=None if is_alone else run.label,
                showlegend=False,
                hovertext=names[where],
                hovertemplate=f"%{{hovertext}}<br>{meaning}<extra></extra>",
                text=np.where(first, meaning, ""),
                textposition=f"{side} {'right' if x[where].min() <= x.mean() else 'left'}",
                mode="markers+text",
                marker={"color": colour if is_alone else plots.run_line(run.colour)["color"], "symbol": symbol},
                cliponaxis=False,
            )


def _depth_axis(placed: Depths) -> dict[str, Any]:
    blocks = [block for stack in placed.stacks for block in stack.blocks]
    names = blocks or placed.stops
    prefix, title = shared_prefix(names), "layer, from input to output"
    if len(placed.stacks) == 1:
        prefix = blocks[0].rstrip("0123456789")
        title = f"block ({plots.label(prefix)}N)" if prefix else "block"
    elif blocks:
        title = "block, from input to output"
    ticked, stop = names[:: len(names) // TICKS + 1], {name: index for index, name in enumerate(placed.stops)}
    return {
        "tickvals": [stop[name] for name in ticked],
        "ticktext": [plots.tick_label(name, prefix) for name in ticked],
        "title": {"text": title, "standoff": 6},
        "showgrid": False,
        "ticks": "outside",
        "autotickangles": [0, -30],
        "ticklabeloverflow": "allow",
    }
