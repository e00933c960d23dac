"""How a `Scaling` prints, and shows in a notebook."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from initwatch.diagnosis import Diagnosis
from initwatch.display.table import Row, table_lines
from initwatch.display.text import marked_layers
from initwatch.wording import counted, joined, layer_label, wrapped

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from initwatch.scaling.result import Scaling

MOST_LAYERS = 40
"""In the table and in each plot. Beyond it, those with the steepest slopes are shown."""
TITLES = {"activation": "output std at the start", "update": "RMS of (W − W₀)·x"}
LEGEND = "A slope of 0 is level across sizes, and 1 grows in proportion. ! marks the layers that a finding names."


def scaling_text(scaling: Scaling) -> str:
    table = table_lines(["\n  layer", "activation\nslope", "update\nslope"], list(_rows(scaling)))
    findings = ([str(finding)] for finding in scaling.findings)
    return joined([wrapped(f"initwatch: {_verdict(scaling)}"), *findings, table + wrapped(LEGEND)])


def scaling_html(scaling: Scaling) -> str:
    from initwatch.display import markup, page

    body = f"<h3>{markup.escape(_verdict(scaling))}</h3>{markup.findings_html(Diagnosis(findings=scaling.findings))}"
    return page.fragment(body + "".join(page.embedded_figure(scaling_figure(scaling, name)) for name in TITLES))


def scaling_figure(scaling: Scaling, statistic: str) -> Figure:
    """A line for each layer against the size, on log axes. Layers that are off level stand out."""
    import plotly.graph_objects as go

    from initwatch.display import plots

    off_level = marked_layers([finding for finding in scaling.findings if finding.rule.startswith(statistic)])
    lines = []
    for name in _shown(scaling):
        if (slope := getattr(scaling.slopes[name], statistic)) is not None:
            values = [
                value if value and math.isfinite(value) else None for value in getattr(scaling.series[name], statistic)
            ]
            text = f"{plots.label(layer_label(name))}: slope {_slope_text(slope)}"
            line = plots.run_line(5) if name in off_level else plots.run_line(0, dash=2)
            lines.append(
                go.Scatter(
                    x=scaling.sizes,
                    y=values,
                    name=text,
                    line=line,
                    hovertemplate="%{y:.3~g}",
                    hoverlabel={"namelength": -1},
                )
            )
    sizes = {**plots.LOG_AXIS, "title": "size (solid: named by a finding)", "tickvals": scaling.sizes}
    return go.Figure(
        lines, plots.layout(sizes, {**plots.LOG_AXIS, "title": TITLES[statistic]}, height=280, showlegend=False)
    )


def _verdict(scaling: Scaling) -> str:
    sizes = f"from size {scaling.sizes[0]:g} to {scaling.sizes[-1]:g}"
    if scaling.ok:
        return f"Activations and updates stay level {sizes}."
    return f"{counted(len(scaling.findings), 'alarm')}: these settings do not carry over {sizes}."


def _shown(scaling: Scaling) -> list[str]:
    """Layers with weights, in order."""
    marked = marked_layers(scaling.findings)
    names = [name for name, slopes in scaling.slopes.items() if slopes.update is not None or name in marked]
    steepest = sorted(
        names or scaling.slopes, key=lambda n: (n not in marked, -max(abs(s or 0) for s in scaling.slopes[n]))
    )
    kept = set(steepest[:MOST_LAYERS])
    return [name for name in scaling.slopes if name in kept]


def _rows(scaling: Scaling) -> Iterator[Row]:
    marked, shown = marked_layers(scaling.findings), _shown(scaling)
    for name in shown:
        yield [f"{'!' if name in marked else ' '} {layer_label(name)}", *map(_slope_text, scaling.slopes[name])]
    if len(shown) == MOST_LAYERS:
        yield "  These are the steepest; `slopes` has every layer."


def _slope_text(slope: float | None) -> str:
    return "-" if slope is None else f"{round(slope, 2) + 0.0:+.2f}"
