"""Findings, reports and repairs as plain text for 80 columns."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

from initwatch.display.text import (
    WIDTH,
    caveats,
    circumstances,
    evidence_items,
    figure_text,
    first_sentence,
    layer_list,
    printable,
    printable_lines,
    touched_tensors,
    verdict,
)
from initwatch.records import LayerStats

if TYPE_CHECKING:
    from initwatch.findings import Finding
    from initwatch.repair.result import Repair
    from initwatch.report import Report


CONSEQUENCES_SHOWN = 4
HEADINGS = {
    "activation_mean": ("output", "mean"),
    "activation_std": ("output", "std"),
    "signal_std": ("signal", "std"),
    "grad_norm_ratio": ("grad", "ratio"),
    "weight_grad_norm": ("weight", "grad"),
    "update_ratio": ("update", "ratio"),
    "dead_fraction": ("", "dead"),
    "saturated_fraction": ("", "sat."),
}
COMPARED = {"activation_std": "output std", "grad_norm_ratio": "grad ratio"}


def finding_text(finding: Finding) -> str:
    lines = _wrap(f"[{finding.severity}] {finding.message}")
    lines += _wrap(f"Rule: {printable(finding.rule)}, {circumstances(finding)}", "  ")
    if finding.layers:
        lines += _wrap(f"Layers: {layer_list(finding.layers)}", "  ")
    if finding.evidence:
        lines += _wrap(f"Evidence: {', '.join(evidence_items(finding))}", "  ")
    for symptom in finding.consequences[:CONSEQUENCES_SHOWN]:
        lines += _wrap(f"Leads to: {first_sentence(symptom.message)}", "  ")
    if rest := finding.consequences[CONSEQUENCES_SHOWN:]:
        lines += _wrap(f"Also leads to: {', '.join(dict.fromkeys(symptom.rule for symptom in rest))}", "  ")
    for position, advice in enumerate(finding.advice):
        lines += _wrap(f"{'Or' if position else 'Fix'}: {advice.message}", "  ")
        if advice.code:
            lines += _code(advice.code)
    if finding.page:
        lines.append(f"  More: {printable(finding.page)}")
    return "\n".join(lines).rstrip("\n")


def report_text(report: Report, *, table: bool = True) -> str:
    blocks = [_wrap(f"initwatch: {verdict(report)}")]
    blocks += [[finding_text(finding)] for finding in report.findings]
    if table and report.layers:
        blocks.append(_layer_table(report))
    blocks.append([line for caveat in caveats(report) for line in _wrap(f"Note: {caveat}")])
    return _joined(blocks)


def repair_text(repair: Repair) -> str:
    compared = repair.after is not repair.before
    summary = _wrap(f"initwatch: {repair.message}")
    for line in touched_tensors(repair):
        summary += _wrap(line, "  ")
    if not compared:
        return _joined([summary, [report_text(repair.before)]])
    summary += _wrap(f"Before: {verdict(repair.before)}", "  ") + _wrap(f"After:  {verdict(repair.after)}", "  ")
    blocks = [summary]
    if repair.before.layers:
        blocks.append(_comparison_table(repair.before, repair.after))
    if repair.code:
        blocks.append(["The same change in plain PyTorch:", *_code(repair.code)[:-1]])
    if repair.after.findings:
        blocks += [["Findings that remain:"], *([finding_text(finding)] for finding in repair.after.findings)]
    blocks.append([line for caveat in caveats(repair.after) for line in _wrap(f"Note: {caveat}")])
    return _joined(blocks)


def _layer_table(report: Report) -> list[str]:
    from initwatch.display import table  # it needs rich, which announcing a finding should not load

    shown = table.rows_to_show(list(report.layers), report.findings)
    columns = [
        table.Column(heading, _cells(report, figure, shown))
        for figure, heading in HEADINGS.items()
        if figure in COMPARED or any(getattr(report.layers[name], figure) is not None for name in shown)
    ]
    return table.table_lines(_kinds(report), columns, table.marked_layers(report.findings))


def _comparison_table(before: Report, after: Report) -> list[str]:
    from initwatch.display import table

    kinds = _kinds(before) | _kinds(after)
    findings = before.findings + after.findings
    shown = table.rows_to_show(list(kinds), findings)
    columns = [
        table.Column((title, moment), _cells(report, figure, shown))
        for figure, title in COMPARED.items()
        for moment, report in (("before", before), ("after", after))
    ]
    return table.table_lines(kinds, columns, table.marked_layers(findings))


def _kinds(report: Report) -> dict[str, str]:
    return {name: stats.kind for name, stats in report.layers.items()}


def _cells(report: Report, figure: str, names: set[str]) -> dict[str, str]:
    return {name: figure_text(figure, getattr(report.layers.get(name, LayerStats()), figure)) for name in names}


def _wrap(text: str, indent: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(WIDTH, indent, indent + "  ", break_on_hyphens=False)
    return [line for paragraph in printable_lines(text) for line in wrapper.wrap(paragraph)]


def _code(code: str) -> list[str]:
    """At the margin and unwrapped, so that it can be pasted as it is."""
    return ["", *printable_lines(code.expandtabs(4)), ""]


def _joined(blocks: list[list[str]]) -> str:
    return "\n\n".join("\n".join(block) for block in blocks if block)
