"""The words and number formats that every display shares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from initwatch.findings import Finding
    from initwatch.repair.result import Repair
    from initwatch.report import Report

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
FRACTIONS = ("dead_fraction", "saturated_fraction")
NAMED_LAYERS = 6
WIDTH = 80


def printable(text: str) -> str:
    """`text` on one line, with control and other invisible characters escaped as Python would."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> list[str]:
    return [printable(line) for line in text.rstrip("\n").split("\n")]


def layer_label(name: str) -> str:
    """The root module's name is empty, which would read as a gap."""
    return printable(name) or "(model)"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def figure_text(figure: str, value: float | None) -> str:
    if value is None:
        return "-"
    if figure in FRACTIONS:
        return f"{value:.0%}"
    return f"{value:.0f}" if 10 <= abs(value) < 1e4 else f"{value:.2g}"


def layer_list(names: Sequence[str]) -> str:
    if len(names) <= NAMED_LAYERS:
        return ", ".join(map(layer_label, names))
    return f"{', '.join(map(layer_label, names[:3]))} ... {layer_label(names[-1])} ({len(names):,} in all)"


def evidence_items(finding: Finding) -> list[str]:
    return [
        f"{printable(name)}={value:.0f}" if value % 1 == 0 and abs(value) < 1e6 else f"{printable(name)}={value:.3g}"
        for name, value in finding.evidence.items()
    ]


def circumstances(finding: Finding) -> str:
    """The cause, the time and the place, as in "cause: init, step 0, cleared at step 50"."""
    parts = [f"cause: {printable(finding.cause)}", f"step {finding.step}"]
    if finding.cleared_step is not None:
        parts.append(f"cleared at step {finding.cleared_step}")
    if finding.rank is not None:
        parts.append(f"rank {finding.rank}")
    return ", ".join(parts)


def first_sentence(message: str) -> str:
    return printable(message.split("\n")[0].split(". ")[0].removesuffix(".")) + "."


def active_alarms(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.is_alarm and finding.is_active]


def verdict(report: Report) -> str:
    """One sentence on the whole report."""
    alarms = active_alarms(report.findings)
    scope = counted(len(report.layers), "layer") + ("" if report.step is None else f" at step {report.step}")
    why = "".join(f" {printable(note)}" for note in report.notes)
    gap = "" if report.is_complete else f" Part of the run was not seen.{why}"
    if alarms:
        rules = ", ".join(dict.fromkeys(printable(finding.rule) for finding in alarms))
        return f"{counted(len(alarms), 'alarm')} ({rules}); checked {scope}.{gap}"
    if not report.layers:
        return f"No data: no layer was measured, so nothing was checked.{gap}"
    if not report.is_complete:
        return f"Incomplete: no alarm, but part of the run was not seen; checked {scope}.{why}"
    cleared = sum(finding.is_alarm for finding in report.findings)
    return f"No alarm; checked {scope}." + (f" {counted(cleared, 'earlier alarm')} cleared." if cleared else "")


def caveats(report: Report) -> list[str]:
    """What a reader must know to trust the figures."""
    return [*map(printable, notes_beside_verdict(report)), *provenance(report)]


def notes_beside_verdict(report: Report) -> tuple[str, ...]:
    """The verdict of an incomplete report already holds its notes."""
    return report.notes if report.is_complete else ()


def provenance(report: Report) -> list[str]:
    """Where the step's statistics come from, when that is not the step itself."""
    lines = []
    if report.replayed:
        lines.append("These figures are replayed: they come from an eager rerun of a compiled step.")
    if report.detail_step is not None:
        lines.append(f"Signal, update, dead and saturated figures are from step {report.detail_step}.")
    return lines


def touched_tensors(repair: Repair) -> list[str]:
    return [
        f"{label} {counted(len(names), 'tensor')}: {layer_list(names)}"
        for label, names in (("Changed", repair.changed), ("Would change", repair.proposed))
        if names
    ]
