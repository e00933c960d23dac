"""The loss and the learning rate of every step, with the findings marked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import plotly.graph_objects as go

from initwatch.display import plots
from initwatch.display.text import finding_title
from initwatch.findings import Finding

BUCKETS = 700
"""About one to a pixel."""
LOG_FROM_RATIO = 20
ALARMS_WITH_A_LINE = 4
MARKS = {
    "error": {"color": "#D55E00", "symbol": "diamond", "size": 11},
    "warning": {"color": "#D9A000", "symbol": "diamond", "size": 11},
    "info": {"color": plots.GREY, "symbol": "triangle-down", "size": 9},
}


@dataclass(frozen=True)
class Curve:
    """One run in a timeline. `points` has the fields `step`, `loss`, `learning_rate`, `has_loss` and `has_rate`."""

    label: str
    points: np.ndarray
    colour: int = 0


def timeline(
    curves: Sequence[Curve], findings: Sequence[Finding], window: tuple[float, float] | None = None
) -> go.Figure:
    """`findings` are the first curve's. With `window`, a range of steps, only that is drawn, and so in more detail."""
    has_rate = any(curve.points["has_rate"].any() for curve in curves)
    has_loss = any(curve.points["has_loss"].any() for curve in curves)
    if not (has_rate or has_loss):
        return plots.message_figure("This log holds no loss and no learning rate.")
    traces, losses = [], []
    colours = [plots.run_line(curve.colour)["color"] for curve in curves]
    for place, curve in enumerate(curves):
        # Dashes are hard to read on a noisy curve, so only a run whose colour is taken gets them.
        line = plots.run_line(curve.colour, colours[:place].count(colours[place])) | {"width": 1.3}
        shared: dict[str, Any] = {"name": plots.label(curve.label), "legendgroup": curve.label, "showlegend": False}
        shared["opacity"] = 0.7 if place else 1
        run = f"<extra>{'%{fullData.name}' * (len(curves) > 1)}</extra>"
        for field, known, yaxis in (("loss", "has_loss", "y"), ("learning_rate", "has_rate", "y2")):
            steps, values = (curve.points[name][curve.points[known]] for name in ("step", field))
            start, stop = np.searchsorted(steps, window) if window else (0, len(steps))
            start = max(start - 1, 0)
            kept = start + thinned(values[start : stop + 1])
            x, y, broken = steps[kept].astype(float), values[kept], ~np.isfinite(values[kept])
            hover = f"{field.replace('_', ' ')} %{{y:.4~g}}{run}"
            style = shared | {"showlegend": field == "loss" and len(curves) > 1, "yaxis": yaxis, "line": line}
            traces.append(go.Scatter(x=x, y=np.where(broken, np.nan, y), hovertemplate=hover, **style))
            if field == "loss":
                losses.append(values[np.isfinite(values)])
                marker = {"color": plots.NON_FINITE if len(curves) == 1 else line["color"], "symbol": "x", "size": 6}
                strip = _in_strip(x[broken], 0, marker) | shared
                traces.append(go.Scatter(hovertemplate=f"loss NaN or inf{run}", **strip))
    for severity, marker in MARKS.items():
        marked = [finding for finding in findings if finding.severity == severity]
        strip = _in_strip([finding.step for finding in marked], 1, marker)
        texts = [plots.label(finding_title(finding)[0]) for finding in marked]
        traces.append(go.Scatter(name=severity, text=texts, hovertemplate="%{text}<extra></extra>", **strip))

    alarms = [finding for finding in findings if finding.is_alarm]
    line = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    shapes = [
        line
        | {"x0": alarm.step, "x1": alarm.step, "line": {"color": MARKS["error"]["color"], "width": 1, "dash": "dot"}}
        for alarm in alarms[:ALARMS_WITH_A_LINE]
    ]
    behind_rate = {"type": "rect", "xref": "paper", "yref": "paper", "x0": 0, "x1": 1, "y0": 0, "y1": 0.21}
    shapes += [
        behind_rate | {"fillcolor": plots.GRID, "opacity": 0.4, "line": {"width": 0}, "layer": "below"}
    ] * has_rate
    # Unseen, it keeps the whole run as the range that a double click goes back to.
    ends = [int(step) for curve in curves if len(curve.points) for step in curve.points["step"][[0, -1]]]
    shapes.append(line | {"x0": min(ends), "x1": max(ends), "opacity": 0})
    finite = np.concatenate(losses)
    is_log = len(finite) > 0 and 0 < finite.min() < finite.max() / LOG_FROM_RATIO
    scale = plots.LOG_AXIS if is_log else {"type": "linear", "tickformat": ".4~g"}
    layout = plots.layout(
        xaxis={"anchor": "y2" if has_rate else "y", "tickformat": ",~f", "hoverformat": ",d", "showgrid": False}
        | {"ticks": "outside"},
        yaxis=scale | {"domain": [0.3 if has_rate else 0, 0.87], "nticks": 6, "title": _title("loss")},
        yaxis2=plots.axis(domain=[0, 0.18], title=_title("rate"), tickformat=".2~g", nticks=2, rangemode="tozero")
        | {"visible": has_rate},
        yaxis3={"domain": [0.87, 1], "range": [-0.6, 1.6], "fixedrange": True, "visible": False},
        height=240 + 20 * (len(curves) > 1),
        margin={"l": 60, "r": 16, "t": 24, "b": 22},
        hovermode="x",
        hoverdistance=-1,
        shapes=shapes,
        uirevision=scale["type"],
    )
    return go.Figure([trace for trace in traces if len(trace.x)], layout)


def thinned(values: np.ndarray) -> np.ndarray:
    """The indices of the points to draw. Each stretch keeps its extremes and its first NaN, so no spike is lost."""
    if len(values) <= 3 * BUCKETS:
        return np.arange(len(values))
    length = -(-len(values) // BUCKETS)
    stretches = np.pad(values, (0, -len(values) % length), "edge").reshape(-1, length)
    broken = ~np.isfinite(stretches)
    extremes = np.where(broken, np.inf, stretches).argmin(1), np.where(broken, -np.inf, stretches).argmax(1)
    kept = [np.arange(len(stretches)) * length + index for index in (*extremes, broken.argmax(1))]
    return np.unique(np.concatenate([*kept, [0, len(values) - 1]]).clip(max=len(values) - 1))


def _in_strip(steps: Any, row: int, marker: dict[str, Any]) -> dict[str, Any]:
    """Markers in the strip above the loss."""
    return {
        "x": steps,
        "y": [row] * len(steps),
        "yaxis": "y3",
        "mode": "markers",
        "marker": marker,
        "showlegend": False,
    }


def _title(text: str) -> dict[str, Any]:
    return {"text": text, "standoff": 4, "font": {"size": 12}}
