"""Edits as plain PyTorch, grouped into loops as a person would write them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from initwatch.planning.edits import Edit

WIDTH = 76
INDENT = "    "
TENSOR = "\0"
"""Stands for the tensor in a statement, until it is known how that will be looked up."""
FEWEST_FOR_A_LOOP = 3
SAFE_IN_F_STRING = re.compile(r"[\w.\-]*", re.ASCII)


def code_for(edits: Sequence[Edit]) -> str:
    groups: dict[tuple[str, tuple[str, ...]], list[Edit]] = {}
    for edit in edits:
        getter = "model.get_buffer" if edit.weight.is_buffer else "model.get_parameter"
        groups.setdefault((getter, tuple(_statements(edit))), []).append(edit)
    lone = [group[0] for group in groups.values() if len(group) == 1 and _is_plain_draw(group[0])]
    lone = lone if len(lone) >= FEWEST_FOR_A_LOOP else []
    blocks = [list(_table_of_stds(lone))]
    loops: dict[tuple[int, ...], list[str]] = {}
    for (getter, statements), group in groups.items():
        if len(group) > 1 or group[0] not in lone:
            runs, rest = _numbered_runs([edit.path for edit in group])
            for numbers, templates in runs.items():
                if numbers not in loops:
                    blocks.append(loops.setdefault(numbers, [f"for i in {_range_literal(numbers)}:"]))
                loops[numbers] += _indented(_for_each(getter, statements, templates))
            blocks.append(list(_for_each(getter, statements, list(map(literal, rest)))))
    lines = [line for block in blocks for line in block]
    imports = ["import copy"] * any(edit.initialiser is not None for edit in edits)
    if any(map(_writes_directly, edits)):
        imports, lines = [*imports, "import torch"], ["with torch.no_grad():", *_indented(lines)]
    return "\n".join([*imports, *["from torch import nn"] * any(edit.function != "" for edit in edits), "", *lines])


def _writes_directly(edit: Edit) -> bool:
    """Whether its code changes a tensor by other means than torch.nn.init, which switches gradients off by itself."""
    has_padding = edit.weight.padding_row is not None
    return bool(edit.centred or edit.needs_float_copy or edit.around_earlier_rows or edit.initialiser or has_padding)


def _is_plain_draw(edit: Edit) -> bool:
    return (
        edit.function == "normal_" and len(list(_statements(edit))) == 1 and not edit.rows and not edit.weight.is_buffer
    )


def _statements(edit: Edit) -> Iterator[str]:
    if edit.initialiser:
        path, method, owner = edit.initialiser
        yield f"module = copy.deepcopy(model.get_submodule({literal(path)}))"
        yield f"module.{method}()" if owner is None else f"model.get_submodule({literal(owner)}).{method}(module)"
        getter = "get_buffer" if edit.weight.is_buffer else "get_parameter"
        yield f"{TENSOR}.copy_(module.{getter}({literal(edit.path[len(path) :].lstrip('.'))}))"
        return
    options = "".join(f", {key}={literal(value)}" for key, value in edit.options)
    rows = f"[{edit.rows[0]}:{edit.rows[1]}]" if edit.rows else ""
    target = "block" if edit.blocks > 1 else TENSOR + rows
    draw = f"nn.init.{edit.function}({target}{options})"
    if edit.needs_float_copy:
        draw = f"{target}.copy_(nn.init.{edit.function}(torch.empty({target}.shape){options}))"
    if edit.blocks > 1:
        yield f"for block in {TENSOR}.detach().chunk({edit.blocks}{f', {edit.block_axis}' * bool(edit.block_axis)}):"
    yield INDENT * (edit.blocks > 1) + draw
    if edit.rows and edit.around_earlier_rows:
        yield f"{target} += {TENSOR}[:{edit.rows[0]}].mean(0)"
    if edit.centred:
        yield f"{TENSOR}.sub_({TENSOR}.mean({list(edit.input_axes)}, keepdim=True))"
    if edit.weight.padding_row is not None and edit.std:
        yield f"{TENSOR}[{edit.weight.padding_row}] = 0"


def _for_each(getter: str, statements: Sequence[str], names: list[str]) -> Iterator[str]:
    """`names` are Python expressions."""
    if len(names) < FEWEST_FOR_A_LOOP:
        for name in names:
            yield from _applied(f"{getter}({name})", statements)
        return
    yield from bracketed("for name in [", names, "]:")
    yield from _indented(_applied(f"{getter}(name)", statements))


def _applied(lookup: str, statements: Sequence[str]) -> Iterator[str]:
    inline = statements[0].replace(TENSOR, lookup)
    if "".join(statements).count(TENSOR) == statements[0].count(TENSOR) == 1 and len(inline) <= WIDTH - len(INDENT):
        yield from (inline, *statements[1:])
    else:
        yield f"weight = {lookup}"
        yield from (statement.replace(TENSOR, "weight") for statement in statements)


def _numbered_runs(names: list[str]) -> tuple[dict[tuple[int, ...], list[str]], list[str]]:
    """Names that differ in one number, as f-strings under the numbers that they share; and the other names."""
    families: dict[tuple[str, str], list[int]] = {}
    for name in filter(SAFE_IN_F_STRING.fullmatch, names):
        for match in re.finditer(r"(?<!\d)(0|[1-9]\d*)(?!\d)", name):
            families.setdefault((name[: match.start()], name[match.end() :]), []).append(int(match[0]))
    left = dict.fromkeys(names)
    runs: dict[tuple[int, ...], list[str]] = {}
    for (prefix, suffix), numbers in sorted(families.items(), key=lambda family: -len(family[1])):
        numbers = sorted(number for number in numbers if f"{prefix}{number}{suffix}" in left)
        if len(numbers) >= FEWEST_FOR_A_LOOP:
            runs.setdefault(tuple(numbers), []).append(f'f"{prefix}{{i}}{suffix}"')
            for number in numbers:
                del left[f"{prefix}{number}{suffix}"]
    return runs, list(left)


def _range_literal(numbers: tuple[int, ...]) -> str:
    start, stop, step = numbers[0], numbers[-1] + 1, numbers[1] - numbers[0]
    if numbers != tuple(range(start, stop, step)):
        return str(list(numbers))
    return f"range({start}, {stop}, {step})" if step > 1 else f"range({start}, {stop})" if start else f"range({stop})"


def _table_of_stds(edits: list[Edit]) -> Iterator[str]:
    if edits:
        yield from bracketed("stds = {", [f"{literal(edit.path)}: {edit.std}" for edit in edits], "}")
        yield "for name, std in stds.items():"
        yield f"{INDENT}nn.init.normal_(model.get_parameter(name), std=std)"


def bracketed(opening: str, items: list[str], closing: str) -> Iterator[str]:
    if len(line := opening + ", ".join(items) + closing) <= WIDTH - len(INDENT):
        yield line
        return
    rows = [""]
    for item in items:
        if rows[-1] and len(rows[-1]) + len(item) > WIDTH - 3 * len(INDENT):
            rows.append("")
        rows[-1] += f"{item}, "
    yield from (opening, *_indented(row.rstrip() for row in rows), closing)


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (INDENT + line for line in lines)


def literal(value: float | str) -> str:
    """In double quotes where nothing needs escaping. `repr` keeps any other name a harmless string."""
    return f'"{value}"' if isinstance(value, str) and SAFE_IN_F_STRING.fullmatch(value) else repr(value)
