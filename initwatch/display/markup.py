"""The HTML that the tab, the report file and the notebook share. Every outside string passes through `escape`."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence
from itertools import starmap

from initwatch.diagnosis import Diagnosis
from initwatch.display import manual
from initwatch.display.text import TITLES, active_alarms, marked_layers, notes_beside_verdict, statistic_text, verdict
from initwatch.findings import SEVERITIES, Advice, Finding
from initwatch.records import STATISTICS
from initwatch.wording import first_sentence, layer_label, layer_list, printable, printable_lines

PROFILES = {
    "activation_std": "of each layer's output",
    "grad_norm_ratio": "relative to the last layer's",
}
SIGNS = {"error": "✕", "warning": "!", "ok": "✓", "empty": "?"}
LONGEST_TITLE = 48


def escape(text: str) -> str:
    return html.escape("\n".join(printable_lines(text)))


def status(findings: Sequence[Finding], was_seen: bool) -> str:
    """The worst active alarm's severity, else "ok", or "empty" when some or all of the run was not seen."""
    severities = {finding.severity for finding in active_alarms(findings)}
    if severities:
        return "error" if "error" in severities else "warning"
    return "ok" if was_seen else "empty"


def verdict_html(report: Diagnosis, lead: str = "") -> str:
    state = status(report.findings, bool(report.layers) and report.is_complete)
    return (
        f'<p class="iw-verdict iw-{state}" role="status"><span class="iw-sign" aria-hidden="true">{SIGNS[state]}</span>'
        f"<span>{escape(lead + verdict(report))}</span></p>"
    )


def diagnosis_html(report: Diagnosis, lead: str = "") -> str:
    notes = "".join(f'<p class="iw-note">{escape(note)}</p>' for note in notes_beside_verdict(report))
    return verdict_html(report, lead) + notes + "".join(starmap(_finding_html, enumerate(report.findings)))


def code_html(code: str) -> str:
    return (
        f'<div class="iw-code"><pre tabindex="0"><code>{escape(code.expandtabs(4))}</code></pre>'
        '<button type="button" data-copy aria-live="polite">Copy</button></div>'
    )


def table_html(report: Diagnosis, axis: Sequence[str]) -> str:
    """The rows carry their position on `axis`, and the cells their number, for the page to sort by."""
    position = {name: index for index, name in enumerate(axis)}
    marked = marked_layers(report.findings)
    statistics = [f for f in STATISTICS if any(getattr(stats, f) is not None for stats in report.layers.values())]
    head = "".join(
        f'<th scope="col"><button type="button" data-sort="{title}">{title}</button></th>'
        for title in ("#", "Layer", "Kind", *(TITLES[statistic] for statistic in statistics))
    )
    rows = [
        f'<tr data-position="{position[name]}"><td data-value="{position[name]}">{position[name]}</td>'
        f"<td{' class=iw-named' * (name in marked)}>{escape(layer_label(name))}</td><td>{escape(stats.kind)}</td>"
        f"{''.join(_cell_html(statistic, getattr(stats, statistic)) for statistic in statistics)}</tr>"
        for name, stats in report.layers.items()
    ]
    return f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"


def panel_html(diagnosis: str = "", table: str | None = "", *, heat_maps: bool = True) -> str:
    """The parts that `panel.js` fills and wires. What is passed in here shows even where scripts do not run."""
    profiles = "".join(
        f'<figure><figcaption><h3>{TITLES[statistic]}</h3><span class="iw-muted">{meaning}</span></figcaption>'
        f'<div data-profile="{statistic}"></div></figure>'
        for statistic, meaning in PROFILES.items()
    )
    options = "".join(
        f'<option value="{statistic}"{" selected" * (statistic == "grad_norm_ratio")}>{TITLES[statistic]}</option>'
        for statistic in STATISTICS
    )
    heat = (
        '<figure class="iw-card"><figcaption><h3>Over time</h3>'
        f'<select data-part="figure" aria-label="Statistic">{options}</select>'
        '<span class="iw-muted">click a cell to go to its step</span></figcaption>'
        '<div data-part="heat"></div></figure>'
    )
    layers = (
        '<section class="iw-card"><header><h3>Layers</h3>'
        '<input type="search" data-part="filter" placeholder="Filter by name or kind" aria-label="Filter layers">'
        '<span class="iw-muted"><span class="iw-named"></span>named by an active finding</span></header>'
        f'<div class="iw-table" data-part="table" tabindex="0" role="region" aria-label="Layers">{table}</div>'
        "</section>"
    )
    return (
        f'<div data-part="diagnosis">{diagnosis}</div><div data-part="measurements">'
        '<section class="iw-card"><label class="iw-stepper" data-part="stepper" hidden>'
        '<span>Step <b data-part="step"></b></span><input type="range" data-part="slider" aria-label="Step"></label>'
        f'<p class="iw-muted" data-part="provenance"></p><div class="iw-profiles">{profiles}</div></section>'
        f"{heat if heat_maps else ''}{'' if table is None else layers}</div>"
    )


def _finding_html(index: int, finding: Finding) -> str:
    title, colon, rest = finding.message.partition(": ")
    if not colon or len(title) > LONGEST_TITLE:
        title, rest = finding.rule, finding.message
    elif (word := rest.split(" ")[0]).isalpha() and word not in finding.layers:
        rest = rest[0].upper() + rest[1:]
    severity = finding.severity if finding.severity in SEVERITIES else "warning"
    facts = {
        "At": _source_html(finding),
        "Layers": escape(layer_list(finding.layers)),
        "Evidence": " ".join(f"<code>{escape(item)}</code>" for item in finding.evidence_items()),
        "Leads to": "".join(
            f'<div>{escape(first_sentence(symptom.message))} <span class="iw-muted">({escape(symptom.whereabouts())})'
            "</span></div>"
            for symptom in finding.consequences
        ),
    }
    return (
        f'<article class="iw-card iw-finding iw-{severity if finding.is_active else "cleared"}" data-finding="{index}">'
        f'<header><span class="iw-badge">{severity if finding.is_active else "cleared"}</span><h3>{escape(title)}</h3>'
        f'<span class="iw-muted">rule: {escape(printable(finding.rule))}, {escape(finding.circumstances())}</span>'
        '<button type="button" data-select aria-pressed="false">Highlight</button></header>'
        f'<div class="iw-columns"><div><p>{escape(rest)}</p><dl>'
        f"{''.join(f'<dt>{term}</dt><dd>{text}</dd>' for term, text in facts.items() if text)}</dl></div>"
        f"{_advice_html(finding.advice)}</div>{_page_html(finding.page_name)}</article>"
    )


def _source_html(finding: Finding) -> str:
    line = f'<pre class="iw-source">{escape(finding.source_line)}</pre>' if finding.source_line else ""
    return escape(finding.source) + line if finding.source else ""


def _page_html(rule: str | None) -> str:
    if rule is None or rule not in manual.pages():
        return ""
    return f'<details class="iw-page"><summary>About this rule</summary>{manual.page_html(rule)}</details>'


def _advice_html(advice: Sequence[Advice]) -> str:
    if not advice:
        return ""
    best, *others = (f"<p>{escape(item.message)}</p>{code_html(item.code) if item.code else ''}" for item in advice)
    more = f"<details><summary>Other options ({len(others)})</summary>{''.join(others)}</details>" if others else ""
    return f'<div class="iw-advice"><h4>What to change</h4>{best}{more}</div>'


def _cell_html(statistic: str, value: float | None) -> str:
    if value is None:
        return "<td></td>"
    if not math.isfinite(value):
        return f'<td class="iw-broken" data-value="Infinity">{value}</td>'
    return f'<td data-value="{value:.6g}">{statistic_text(statistic, value)}</td>'
