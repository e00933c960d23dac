"""HTML that carries its own data, style and scripts, and so needs neither a server nor the internet."""

from __future__ import annotations

import base64
import gzip
import json
from functools import cache
from importlib.resources import files
from typing import Any

from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from initwatch.display.markup import escape
from initwatch.display.plots import figure_data


def asset(name: str) -> str:
    return (files("initwatch.display") / "static" / name).read_text(encoding="utf-8")


def panel_script() -> str:
    return "\n".join(map(asset, ("plot.js", "table.js", "panel.js")))


@cache
def plotly_gzip() -> bytes:
    return gzip.compress(get_plotlyjs().encode(), compresslevel=3, mtime=0)


def embedded_panel(panel: str, views: dict[str, Any]) -> str:
    """`views` has the `overview` and, as needed, `timeline`, `steps` (a list) and `heat` (by statistic)."""
    packed = gzip.compress(json.dumps(views).encode(), compresslevel=3, mtime=0)
    return f'<div data-initwatch-views="{base64.b64encode(packed).decode()}">{panel}</div>'


def embedded_figure(figure: Figure) -> str:
    return embedded_panel("", {"figure": figure_data(figure)})


def fragment(body: str, *, interactive: bool = True) -> str:
    """For a host page, whose text colour and background it takes on."""
    markup = f'<style>{asset("style.css")}</style><div class="initwatch tex2jax_ignore mathjax_ignore">{body}</div>'
    if not interactive:
        return markup
    plotly = base64.b64encode(plotly_gzip()).decode()
    return f'{markup}<script>{{\n{panel_script()}\n{asset("embed.js")}\nmountAll("{plotly}");\n}}</script>'


def document(title: str, body: str) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f'<title>{escape(title)}</title></head><body class="iw-document">{fragment(body)}</body></html>\n'
    )
