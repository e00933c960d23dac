"""The words and number formats that every display shares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from initwatch.diagnosis import Diagnosis
from initwatch.findings import Finding
from initwatch.wording import counted, layer_list, printable

if TYPE_CHECKING:
    from initwatch.repair.result import Repair

TITLES = {
    "activation_mean": "Activation mean",
    "activation_std": "Activation std",
    "signal_std": "Signal std",
    "grad_norm": "Gradient norm",
    "grad_norm_ratio": "Gradient ratio",
    "weight_grad_norm": "Weight gradient",
    "update_ratio": "Update ratio",
    "dead_fraction": "Dead units",
    "saturated_fraction": "Saturated",
}
MEANINGS = {
    "activation_mean": "of each layer's output",
    "activation_std": "of each layer's output",
    "signal_std": "the part of the output that changes from sample to sample",
    "grad_norm": "of the loss's gradient at the layer's output",
    "grad_norm_ratio": "relative to the last layer's",
    "weight_grad_norm": "the norm of the weight's gradient, before clipping",
    "update_ratio": "the size of the weight's change in this step, over its own",
    "dead_fraction": "the share of units that give zero for every sample",
    "saturated_fraction": "the share of outputs in the flat ends of a tanh or a sigmoid",
}
FRACTIONS = ("dead_fraction", "saturated_fraction")
LONGEST_TITLE = 48


def statistic_text(statistic: str, value: float | None) -> str:
    if value is None:
        return "-"
    if statistic in FRACTIONS:
        return f"{value:.0%}"
    return f"{value:.0f}" if 10 <= abs(value) < 1e4 else f"{value:.2g}"


def named_layers(finding: Finding) -> list[str]:
    return [*finding.layers, *(name for symptom in finding.consequences for name in named_layers(symptom))]


def marked_layers(findings: Sequence[Finding]) -> set[str]:
    return {name for finding in findings if finding.is_active for name in named_layers(finding)}


def finding_title(finding: Finding) -> tuple[str, str]:
    """The words before the message's colon, or else the rule's name, and the rest of the message."""
    title, colon, rest = finding.message.partition(": ")
    if not colon or len(title) > LONGEST_TITLE:
        return finding.rule, finding.message
    if (word := rest.split(" ")[0]).isalpha() and word not in finding.layers:
        rest = rest[0].upper() + rest[1:]
    return title, rest


def active_alarms(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.is_alarm and finding.is_active]


def outcome(report: Diagnosis) -> str:
    """The verdict in a word or two: the rule of the leading alarm, if there is one."""
    if alarms := active_alarms(report.findings):
        return printable(alarms[0].rule)
    return "incomplete" if not report.is_complete else "no alarm" if report.layers else "no data"


def verdict(report: Diagnosis) -> str:
    """One sentence on the whole report."""
    alarms = active_alarms(report.findings)
    scope = counted(len(report.layers), "layer") + ("" if report.step is None else f" at step {report.step}")
    why = "".join(f" {printable(note)}" for note in report.notes)
    gap = "" if report.is_complete else f" Part of the run was not seen.{why}"
    if alarms:
        rules = ", ".join(dict.fromkeys(printable(finding.rule) for finding in alarms))
        return f"{counted(len(alarms), 'alarm')} ({rules}); checked {scope}.{gap}"
    if not report.layers:
        return "No data: no layer was measured, so nothing was checked." + why * (not report.is_complete)
    if not report.is_complete:
        return f"Incomplete: no alarm, but part of the run was not seen; checked {scope}.{why}"
    cleared = sum(finding.is_alarm for finding in report.findings)
    return f"No alarm; checked {scope}." + (f" {counted(cleared, 'earlier alarm')} cleared." if cleared else "")


def caveats(report: Diagnosis) -> list[str]:
    """What a reader must know to trust the statistics."""
    return [*map(printable, notes_beside_verdict(report)), *provenance(report)]


def notes_beside_verdict(report: Diagnosis) -> tuple[str, ...]:
    """The verdict of an incomplete report already holds its notes."""
    return report.notes if report.is_complete else ()


def provenance(report: Diagnosis) -> list[str]:
    """Where the step's statistics come from, when that is not the step itself."""
    lines = []
    if report.replayed:
        lines.append("These statistics are replayed: they come from a second, uncompiled run of the step on a copy.")
    if report.detail_step is not None:
        lines.append(f"Signal std, update ratio, and dead and saturated units are from step {report.detail_step}.")
    return lines


def touched_tensors(repair: Repair) -> list[str]:
    return [
        f"{label} {counted(len(names), 'tensor')}: {layer_list(names)}"
        for label, names in (("Changed", repair.changed), ("Would change", repair.proposed))
        if names
    ]
