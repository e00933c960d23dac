"""What the Plotly figures share. They have no background or text colour, so they suit light and dark pages.

No figure gives the range of an axis. Plotly would take a new range for an order to drop the user's zoom.
"""

from __future__ import annotations

import html
import json
from typing import Any

import plotly.graph_objects as go

from initwatch.wording import layer_label, printable

# The first six are of Okabe and Ito's colour-blind-safe set. Line styles differ too, so colour is never the only cue.
COLOURS = ("#2B8CCB", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#9370DB", "#A0A018", "#B07A58", "#17BEBB")
DASHES = ("solid", "dash", "dot", "dashdot")
GRID = "rgba(128,128,128,0.2)"
GREY = "#909090"
NON_FINITE = "#E8290B"
LOG_AXIS = {
    "type": "log",
    "tickformat": ".4~g",
    "nticks": 5,
    "tickformatstops": [{"dtickrange": [2, None], "value": "~e"}],
}
"""With a format, Plotly writes each tick's whole number, also within one power of ten."""
TICK_LENGTH = 16


def run_line(colour: int, dash: int = 0) -> dict[str, Any]:
    """The line of a run or a role. Both indices go round."""
    return {"color": COLOURS[colour % len(COLOURS)], "dash": DASHES[dash % len(DASHES)], "width": 1.6}


def layout(xaxis: dict[str, Any], yaxis: dict[str, Any], **settings: Any) -> dict[str, Any]:
    return {
        "template": {},
        "margin": {"l": 52, "r": 16, "t": 26, "b": 40},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "font": {"size": 11}},
        "modebar": {"bgcolor": "rgba(0,0,0,0)", "color": GREY, "activecolor": COLOURS[0]},
        "hovermode": "closest",
        "xaxis": axis(**xaxis),
        "yaxis": axis(**yaxis),
        **settings,
    }


def axis(**settings: Any) -> dict[str, Any]:
    plain = {"gridcolor": GRID, "tickcolor": GRID, "zeroline": False, "automargin": True, "tickfont": {"size": 11}}
    return plain | settings


def message_figure(text: str) -> go.Figure:
    """In place of a figure that would be empty."""
    note = {"text": text, "showarrow": False, "xref": "paper", "yref": "paper"}
    return go.Figure(layout=layout({"visible": False}, {"visible": False}, height=90, annotations=[note]))


def figure_data(figure: go.Figure) -> dict[str, Any]:
    return json.loads(figure.to_json())


def label(text: str) -> str:
    """`text` escaped, as Plotly reads a subset of HTML, links included, in every label."""
    return html.escape(printable(text), quote=False)


def tick_label(name: str, prefix: str = "") -> str:
    """The end of a long name, which is what tells it from its neighbours."""
    text = layer_label(name.removeprefix(prefix))
    return label(text if len(text) <= TICK_LENGTH else f"…{text[1 - TICK_LENGTH :]}")
