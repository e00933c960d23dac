"""Reports and repairs as plain text for 80 columns."""

from __future__ import annotations

from typing import TYPE_CHECKING

from initwatch.diagnosis import Diagnosis
from initwatch.display.text import caveats, touched_tensors, verdict
from initwatch.wording import code_lines, joined, wrapped

if TYPE_CHECKING:
    from initwatch.repair.result import Repair


def report_text(report: Diagnosis, *, table: bool = True) -> str:
    paragraphs = [wrapped(f"initwatch: {verdict(report)}")]
    paragraphs += [[str(finding)] for finding in report.findings]
    if table and report.layers:
        from initwatch.display.layer_tables import layer_tables  # late, as it loads rich

        paragraphs += layer_tables(report)
    paragraphs.append([line for caveat in caveats(report) for line in wrapped(f"Note: {caveat}")])
    return joined(paragraphs)


def repair_text(repair: Repair) -> str:
    compared = repair.after is not repair.before
    summary = wrapped(f"initwatch: {repair.message}")
    for line in touched_tensors(repair):
        summary += wrapped(line, "  ")
    trial = []
    if repair.curves:
        from initwatch.display.trial import curves_table

        trial = curves_table(repair.curves)
    if not compared:
        return joined([summary, trial, [report_text(repair.before)]])
    summary += wrapped(f"Before: {verdict(repair.before)}", "  ") + wrapped(f"After:  {verdict(repair.after)}", "  ")
    paragraphs = [summary, trial]
    if repair.before.layers:
        from initwatch.display.layer_tables import before_and_after_table

        paragraphs.append(before_and_after_table(repair.before, repair.after))
    if repair.code:
        paragraphs.append(["The same change in plain PyTorch:", *code_lines(repair.code)[:-1]])
    if repair.after.findings:
        paragraphs += [["Findings that remain:"], *([str(finding)] for finding in repair.after.findings)]
    paragraphs.append([line for caveat in caveats(repair.after) for line in wrapped(f"Note: {caveat}")])
    return joined(paragraphs)
