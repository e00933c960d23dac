"""A table of layers that fits 80 columns, however many layers and however long their names."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size

from initwatch.display.text import WIDTH, counted, layer_label, printable
from initwatch.findings import Finding

ALL_ROWS_UP_TO = 64
ROWS_AT_EACH_END = 8
ROWS_PER_FINDING = 24
KIND_WIDTH = 14
MARK = "!"


@dataclass(frozen=True)
class Column:
    heading: tuple[str, str]
    cells: Mapping[str, str]
    """By layer name."""


def named_layers(finding: Finding) -> list[str]:
    return [*finding.layers, *(name for symptom in finding.consequences for name in named_layers(symptom))]


def marked_layers(findings: Sequence[Finding]) -> set[str]:
    return {name for finding in findings if finding.is_active for name in named_layers(finding)}


def rows_to_show(names: Sequence[str], findings: Sequence[Finding]) -> set[str]:
    """Both ends of the network, and the layers of each finding; of a very long finding, both its ends."""
    if len(names) <= ALL_ROWS_UP_TO:
        return set(names)
    shown = {*names[:ROWS_AT_EACH_END], *names[-ROWS_AT_EACH_END:]}
    half = ROWS_PER_FINDING // 2
    for finding in findings:
        for fault in (finding, *finding.consequences):
            shown.update(fault.layers[:half], fault.layers[-half:])
    return shown.intersection(names)


def table_lines(kinds: Mapping[str, str], columns: Sequence[Column], marked: Collection[str]) -> list[str]:
    """`kinds` has every layer, in order. Those that the columns leave out are counted in a line of their own."""
    shown = columns[0].cells
    widths = [max(map(len, (*column.heading, *column.cells.values()))) for column in columns]
    label_width = max(len("layer"), *(cell_len(layer_label(name)) for name in shown))
    kind_width = min(KIND_WIDTH, max(cell_len(printable(kinds[name])) for name in shown))
    gap = 2 if 2 + label_width + sum(widths) + 2 * len(widths) <= WIDTH else 1
    room = WIDTH - 2 - sum(widths) - gap * len(widths)
    if label_width + 2 + kind_width > room:
        kind_width = 0
    label_width = min(label_width, room)

    def row(mark: str, label: str, kind: str, cells: Sequence[str]) -> list[str]:
        above = []
        if cell_len(label) > label_width:  # a name is never cut: it gets a line of its own
            above, mark, label = [f"{mark} {part}" for part in _chopped(label, WIDTH - 2)], " ", ""
        left = set_cell_size(label, label_width) + (f"  {set_cell_size(kind, kind_width)}" if kind_width else "")
        right = "".join(cell.rjust(width + gap) for cell, width in zip(cells, widths, strict=True))
        return [*above, f"{mark} {left}{right}".rstrip()]

    lines = row(" ", "", "", [column.heading[0] for column in columns])
    lines += row(" ", "layer", "", [column.heading[1] for column in columns])
    skipped: list[str] = []
    for name, kind in kinds.items():
        if name not in shown:
            skipped.append(name)
            continue
        if skipped:
            hidden_marks = sum(other in marked for other in skipped)
            lines.append(
                f"  ... {counted(len(skipped), 'layer')}" + (f", {hidden_marks:,} marked" * bool(hidden_marks))
            )
            skipped = []
        cells = [column.cells[name] for column in columns]
        lines += row(MARK if name in marked else " ", layer_label(name), printable(kind), cells)
    if any(name in marked for name in kinds):
        lines.append(f"{MARK} marks the layers that a finding names.")
    return [line for line in lines if line]


def _chopped(text: str, width: int) -> list[str]:
    """rich's own `chop_cells` reverses the text in early releases of version 13."""
    length = width if text.isascii() or cell_len(text) <= width else width // 2
    return [text[start : start + length] for start in range(0, len(text), length)]
