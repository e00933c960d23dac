"""Tables for the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from initwatch.wording import WIDTH

Row = Sequence[str] | str
"""A row's cells, or a line of text that stands between rows."""


def table_lines(headings: Sequence[str], rows: Sequence[Row], *, text_columns: int = 1) -> list[str]:
    """A table of 80 columns, whose first cell in a row is a name. A heading may have two lines.

    The first `text_columns` are aligned left. A name is never cut or broken: one that is too long gets its own line.
    """
    cells = [row for row in rows if not isinstance(row, str)]
    widths = [
        max(map(cell_len, [*heading.split("\n"), *column])) for heading, *column in zip(headings, *cells, strict=True)
    ]
    gap = 2 if sum(widths) + 2 * (len(widths) - 1) <= WIDTH else 1
    room = WIDTH - sum(widths[1:]) - gap * (len(widths) - 1)
    columns = (
        Column(Text(heading), justify="left" if index < text_columns else "right", no_wrap=True)
        for index, heading in enumerate(headings)
    )
    table = Table(*columns, box=None, padding=(0, gap, 0, 0), pad_edge=False)
    for name, *others in cells:
        table.add_row(Text(name if cell_len(name) <= room else ""), *map(Text, others))
    console = Console(width=sum(widths) + 2 * len(widths), height=1, force_jupyter=False, legacy_windows=False)
    rendered = ["".join(part.text for part in line).rstrip() for line in console.render_lines(table)]
    lines, body = rendered[: len(rendered) - len(cells)], iter(rendered[len(rendered) - len(cells) :])
    for row in rows:
        lines += [row] if isinstance(row, str) else [row[0]] * (cell_len(row[0]) > room) + [next(body)]
    return [line for line in lines if line]
