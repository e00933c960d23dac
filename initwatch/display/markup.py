"""The HTML that the tab, the report file and the notebook share. Every outside string passes through `escape`."""

from __future__ import annotations

import html
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap

from initwatch.diagnosis import Diagnosis
from initwatch.display import manual
from initwatch.display.text import (
    MEANINGS,
    TITLES,
    active_alarms,
    finding_title,
    marked_layers,
    notes_beside_verdict,
    statistic_text,
    verdict,
)
from initwatch.findings import SEVERITIES, Advice, Finding
from initwatch.records import STATISTICS
from initwatch.wording import first_sentence, layer_label, layer_list, printable, printable_lines

PROFILES = ("activation_std", "grad_norm_ratio")
FILTERS = {"runs": "Filter by name or verdict", "layers": "Filter by name or kind"}
SIGNS = {"error": "✕", "warning": "!", "ok": "✓", "empty": "?"}


def escape(text: str) -> str:
    return html.escape("\n".join(printable_lines(text)))


def status(report: Diagnosis) -> str:
    """The worst active alarm's severity, else "ok", or "empty" when some or all of the run was not seen."""
    severities = {finding.severity for finding in active_alarms(report.findings)}
    if severities:
        return "error" if "error" in severities else "warning"
    return "ok" if report.ok else "empty"


def sign_html(state: str) -> str:
    return f'<span class="iw-sign" aria-hidden="true">{SIGNS[state]}</span>'


def verdict_html(report: Diagnosis, lead: str = "") -> str:
    state, text = status(report), escape(lead + verdict(report))
    return f'<p class="iw-verdict iw-{state}" role="status">{sign_html(state)}<span>{text}</span></p>'


def findings_html(report: Diagnosis) -> str:
    notes = "".join(f'<p class="iw-note">{escape(note)}</p>' for note in notes_beside_verdict(report))
    return notes + "".join(starmap(_finding_html, enumerate(report.findings)))


def diagnosis_html(report: Diagnosis, lead: str = "") -> str:
    return verdict_html(report, lead) + findings_html(report)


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
    head = headings_html(["#", "Layer", "Kind", *(TITLES[statistic] for statistic in statistics)])
    formats = {statistic: partial(statistic_text, statistic) for statistic in statistics}
    rows = [
        f'<tr data-key="{position[name]}"><td data-value="{position[name]}">{position[name]}</td>'
        f"<td data-text{' class=iw-named' * (name in marked)}>{escape(layer_label(name))}</td>"
        f"<td data-text>{escape(stats.kind)}</td>"
        f"{''.join(number_html(getattr(stats, statistic), text) for statistic, text in formats.items())}</tr>"
        for name, stats in report.layers.items()
    ]
    return f"<table><thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"


def headings_html(titles: Sequence[str]) -> str:
    hints = {TITLES[statistic]: f' title="{escape(meaning)}"' for statistic, meaning in MEANINGS.items()}
    return "".join(
        f'<th scope="col"{hints.get(title, "")}><button type="button" data-sort="{title}">{title}</button></th>'
        for title in titles
    )


def number_html(value: float | None, text: Callable[[float], str]) -> str:
    """A table's cell. Non-finite numbers sort last."""
    if value is None:
        return "<td></td>"
    if not math.isfinite(value):
        return f'<td class="iw-broken" data-value="Infinity">{value}</td>'
    return f'<td data-value="{value:.6g}">{text(value)}</td>'


def table_frame_html(what: str, table: str = "", key: str = "") -> str:
    """What `table.js` wires: a filter, and a table of runs or layers that scrolls."""
    return (
        f'<header><h3>{what.title()}</h3><input type="search" placeholder="{FILTERS[what]}" aria-label="Filter {what}">'
        f'<output class="iw-muted"></output>{key}</header>'
        f'<div class="iw-table" tabindex="0" role="region" aria-label="Table of {what}">{table}</div>'
    )


def panel_html(
    verdict: str = "", findings: str = "", table: str | None = "", *, timeline: bool = True, heat_map: bool = True
) -> str:
    """The parts that `panel.js` fills and wires. What is passed in here shows even where scripts do not run."""
    profiles = "".join(
        f'<figure><figcaption><h3>{TITLES[statistic]}</h3><span class="iw-muted">{MEANINGS[statistic]}</span>'
        "</figcaption>"
        f'<div data-profile="{statistic}"></div></figure>'
        for statistic in PROFILES
    )
    options = "".join(
        f'<option value="{statistic}"{" selected" * (statistic == "grad_norm_ratio")}>{TITLES[statistic]}</option>'
        for statistic in STATISTICS
    )
    curves = (
        '<figure class="iw-card iw-drawn"><figcaption><h3>Loss and learning rate</h3><span class="iw-muted">'
        "◆ alarm, ▾ spike or note, × NaN. Click to go to a step.</span></figcaption>"
        '<div data-part="timeline"></div></figure>'
    )
    heat = (
        '<figure class="iw-card"><figcaption><h3>Over time</h3>'
        f'<select data-part="statistic" aria-label="Statistic">{options}</select>'
        '<span class="iw-muted">Depth runs downwards. Click a cell to go to its step.</span></figcaption>'
        '<div data-part="heat"></div></figure>'
    )
    key = '<span class="iw-muted"><span class="iw-named"></span>named by an active finding</span>'
    frame = table_frame_html("layers", table or "", key)
    layers = f'<section class="iw-card iw-layers" data-part="layers">{frame}</section>'
    return (
        f'<div data-part="verdict">{verdict}</div>{curves * timeline}<div data-part="findings">{findings}</div>'
        '<div class="iw-drawn" data-part="measurements">'
        '<section class="iw-card"><label class="iw-stepper" data-part="stepper" hidden>'
        '<span>Step <b data-part="step"></b></span><input type="range" data-part="slider" aria-label="Step"></label>'
        f'<p class="iw-muted" data-part="provenance"></p><div class="iw-profiles">{profiles}</div></section>'
        f"{heat * heat_map}{layers * (table is not None)}</div>"
    )


def _finding_html(index: int, finding: Finding) -> str:
    title, rest = finding_title(finding)
    severity = finding.severity if finding.severity in SEVERITIES else "warning"
    state = severity if finding.is_active else "cleared"
    is_folded = not finding.is_active or finding.rule == "spike"  # a long run may have many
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
        f'<article class="iw-card iw-finding iw-{state}{" iw-folded" * is_folded}" data-finding="{index}">'
        f'<header><span class="iw-badge">{state}</span><h3>{escape(title)}</h3>'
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
