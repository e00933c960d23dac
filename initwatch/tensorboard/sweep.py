"""The table of runs."""

from __future__ import annotations

from collections.abc import Mapping

from initwatch.display import markup
from initwatch.display.plots import run_line
from initwatch.display.text import active_alarms, outcome
from initwatch.tensorboard.run import Run
from initwatch.wording import printable

HEADINGS = ("Run", "Verdict", "Cause", "Step", "Last loss", "NaN")
GRAVITY = ("error", "warning", "empty", "ok")


def sweep_html(runs: Mapping[Run, int], *, choosable: bool) -> str:
    """`runs` has the index of each run's colour. Runs are chosen with inputs in the tab, and by links in a file."""
    rows = [_row_html(run, colour, choosable) for run, colour in runs.items()]
    head = markup.headings_html(HEADINGS) + '<th scope="col">Overlay</th>' * choosable
    return f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"


def _row_html(run: Run, colour: int, choosable: bool) -> str:
    name, summary = markup.escape(printable(run.name)), run.summary()
    status, verdict = markup.status(summary), markup.escape(outcome(summary))
    lead = next(iter(active_alarms(run.findings)), None)

    swatch = f'<span class="iw-swatch" style="background:{run_line(colour)["color"]}"></span>'
    choice = f'<label><input type="radio" name="run" value="{name}">{swatch}{name}</label>'
    cells = [
        f"<td data-text>{choice if choosable else f'<a href=#run-{colour}>{swatch}{name}</a>'}</td>",
        f'<td data-text="{verdict}" data-order="{GRAVITY.index(status)} {verdict}">'
        f"{markup.sign_html(status)}{verdict}</td>",
        f"<td data-text>{markup.escape(lead.cause) if lead else ''}</td>",
        f'<td data-value="{lead.step}">{lead.step:,}</td>' if lead else "<td></td>",
        markup.number_html(run.last_loss, "{:.3g}".format),
        f"<td data-text>{'NaN' * run.went_non_finite}</td>",
        f'<td><input type="checkbox" value="{name}" aria-label="Overlay {name}"></td>' * choosable,
    ]
    return f'<tr data-key="{name}" class="iw-{status}">{"".join(cells)}</tr>'
