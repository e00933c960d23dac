"""Which layers and statistics the terminal shows, so that any model takes about a screen."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from initwatch.diagnosis import Diagnosis
from initwatch.display.blocks import STREAM, Stack, depths, typical
from initwatch.display.table import Row, table_lines
from initwatch.display.text import marked_layers, statistic_text
from initwatch.findings import Finding
from initwatch.records import BLOCK_MARK, LayerStats, with_blocks
from initwatch.wording import WIDTH, counted, layer_label, printable, shared_prefix

ALL_ROWS_UP_TO = 64
BY_ROLE_FROM = 41
ROWS_AT_EACH_END = 8
ROWS_PER_FINDING = 24
KIND_WIDTH = 14
MARK = "!"
HEADINGS = {
    "activation_mean": "output\nmean",
    "activation_std": "output\nstd",
    "signal_std": "signal\nstd",
    "grad_norm_ratio": "grad\nratio",
    "weight_grad_norm": "weight\ngrad",
    "update_ratio": "update\nratio",
    "dead_fraction": "\ndead",
    "saturated_fraction": "\nsat.",
}
COMPARED = {"activation_std": "output std", "grad_norm_ratio": "grad ratio"}


def _extreme(pick: Callable[[list[float]], float]) -> Callable[[list[float]], float]:
    return lambda values: next((value for value in values if value != value), pick(values))  # a NaN is not hidden


ROLE_COLUMNS: dict[str, tuple[str, Callable[[list[float]], float | None]]] = {
    "std\nfirst": ("activation_std", lambda values: values[0]),
    "std\nlast": ("activation_std", lambda values: values[-1]),
    "std\nmax": ("activation_std", _extreme(max)),
    "grad\nfirst": ("grad_norm_ratio", lambda values: values[0]),
    "grad\nlast": ("grad_norm_ratio", lambda values: values[-1]),
    "grad\nmin": ("grad_norm_ratio", _extreme(min)),
    "update\nmedian": ("update_ratio", typical),
}


def layer_tables(report: Diagnosis) -> list[list[str]]:
    """A row per layer; for a large model of repeated blocks, a row per role, and then the layers that stand out."""
    names, marked = list(report.layers), marked_layers(report.findings)
    prefix, placed = shared_prefix(names), depths(tuple(names))
    tables, shown = [], _rows_to_show(names, report.findings)
    by_role = len(names) >= BY_ROLE_FROM and 0 < sum(len(stack.roles) for stack in placed.stacks) <= ALL_ROWS_UP_TO
    if by_role:
        tables.append(_role_table(report, placed.stacks, marked, prefix))
        shown = {*_ends(placed.outside, ROWS_AT_EACH_END), *_named_by(report.findings, 2)}.intersection(names)
    columns = {
        heading: (report, statistic)
        for statistic, heading in HEADINGS.items()
        if statistic in COMPARED or any(getattr(report.layers[name], statistic) is not None for name in shown)
    }
    if shown:
        tables.append(_layer_table(report.layers, shown, columns, marked, prefix))
    tables[-1] += _key(names, marked, prefix)
    return tables


def before_and_after_table(before: Diagnosis, after: Diagnosis) -> list[str]:
    layers, findings = {**before.layers, **after.layers}, before.findings + after.findings
    marked, prefix = marked_layers(findings), shared_prefix(layers)
    columns = {
        f"{title}\n{moment}": (report, statistic)
        for statistic, title in COMPARED.items()
        for moment, report in (("before", before), ("after", after))
    }
    table = _layer_table(layers, _rows_to_show(list(layers), findings), columns, marked, prefix)
    return table + _key(layers, marked, prefix)


def _rows_to_show(names: Sequence[str], findings: Sequence[Finding]) -> set[str]:
    """Both ends of the network, and the layers of each finding; of a very long finding, both its ends."""
    if len(names) <= ALL_ROWS_UP_TO:
        return set(names)
    return {*_ends(names, ROWS_AT_EACH_END), *_named_by(findings, ROWS_PER_FINDING // 2)}.intersection(names)


def _named_by(findings: Sequence[Finding], at_each_end: int) -> set[str]:
    faults = (fault for finding in findings for fault in (finding, *finding.consequences))
    return {name for fault in faults for name in _ends(fault.layers, at_each_end)}


def _ends(names: Sequence[str], count: int) -> list[str]:
    return [*names[:count], *names[-count:]]


def _layer_table(
    layers: Mapping[str, LayerStats],
    shown: Collection[str],
    columns: Mapping[str, tuple[Diagnosis, str]],
    marked: Collection[str],
    prefix: str,
) -> list[str]:
    """Layers that are not `shown` are counted in a line of their own. Their kinds are left out where room is short."""
    rows: list[Row] = []
    skipped: list[str] = []
    for name, stats in layers.items():
        if name not in shown:
            skipped.append(name)
            continue
        if skipped:
            hidden_marks = sum(other in marked for other in skipped)
            rows.append(f"  ... {counted(len(skipped), 'layer')}" + (f", {hidden_marks:,} marked" * bool(hidden_marks)))
            skipped = []
        numbers = [
            statistic_text(statistic, getattr(report.layers.get(name), statistic, None))
            for report, statistic in columns.values()
        ]
        label = _marked(layer_label(name.removeprefix(prefix)), name in marked)
        rows.append([label, printable(stats.kind)[:KIND_WIDTH], *numbers])
    lines = table_lines(["\n  layer", "", *columns], rows, text_columns=2)
    if len(lines) > len(rows) + 2 or max(map(len, lines)) > WIDTH:
        bare = [row if isinstance(row, str) else [row[0], *row[2:]] for row in rows]
        lines = table_lines(["\n  layer", *columns], bare)
    return lines


def _role_table(report: Diagnosis, stacks: Sequence[Stack], marked: Collection[str], prefix: str) -> list[str]:
    stats = with_blocks(report.layers, report.blocks)
    rows: list[Row] = []
    for stack in stacks:
        first, last = (printable(block.removeprefix(prefix)) for block in (stack.blocks[0], stack.blocks[-1]))
        rows.append(f"{first} to {last.rpartition('.')[2]}:")
        stream = [[block + BLOCK_MARK] for block in stack.blocks if block in report.blocks]
        for role, layers in {**({STREAM: stream} if stream else {}), **stack.roles}.items():
            cells = [_marked(printable(role), any(name in marked for names in layers for name in names))]
            for statistic, summarise in ROLE_COLUMNS.values():
                by_block = (typical(getattr(stats[name], statistic) for name in names) for names in layers)
                values = [value for value in by_block if value is not None]
                cells.append(statistic_text(statistic, summarise(values) if values else None))
            rows.append(cells)
    key = "Output std and gradient ratio in the first and last block, and their extremes."
    return [*table_lines(["\n  in each block", *ROLE_COLUMNS], rows), key]


def _marked(label: str, is_marked: bool) -> str:
    return f"{MARK if is_marked else ' '} {label}"


def _key(names: Collection[str], marked: Collection[str], prefix: str) -> list[str]:
    lines = [f'Every name starts with "{printable(prefix)}", which is left out.'] if prefix else []
    return lines + [f"{MARK} marks the layers that a finding names."] * any(name in marked for name in names)
