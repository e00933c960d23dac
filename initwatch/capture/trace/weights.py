"""Measure a weight's values: their scale, their symmetry, and how alike its rows are."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from initwatch.capture.model.index import ModuleInfo, join
from initwatch.capture.stats.reducer import StatReducer, read
from initwatch.capture.tensors import is_readable, is_sharded, local_values
from initwatch.capture.trace import provenance, structure
from initwatch.capture.trace.operations import Use
from initwatch.dataflow import DRAWN_ROLES, MATRIX_ROLES, Weight, unnumbered


@dataclass(frozen=True)
class Stored:
    name: str
    info: ModuleInfo
    tensor: Tensor


@dataclass(frozen=True)
class Derived:
    """A tensor computed from the model's own tensors alone."""

    sources: tuple[Stored, ...]
    is_view: bool = True
    is_linear: bool = True
    magnitude: Stored | None = None
    is_negated: bool = False


def measure(reducer: StatReducer, stored: Stored, use: Use, derived: Derived) -> Weight:
    values = local_values(stored.tensor)
    values = torch.view_as_real(values) if values.is_complex() else values
    mean, std = _mean_and_std(reducer, values)
    lowest, highest = map(float, torch.aminmax(values))
    is_buffer = not isinstance(stored.tensor, torch.nn.Parameter)
    identical_units = use.role in MATRIX_ROLES and _has_identical_units(use)
    is_drawn = use.role in DRAWN_ROLES and lowest != highest and not identical_units
    odd_rows = structure.odd_rows(values) if is_drawn and not is_sharded(stored.tensor) else None
    weight = Weight(
        stored.name,
        stored.info.name,
        "buffer" if is_buffer and use.role in ("other", "shift", "scale") else use.role,
        tuple(stored.tensor.shape),
        mean,
        std,
        lowest,
        highest,
        trainable=stored.tensor.requires_grad,
        is_buffer=is_buffer,
        is_narrow=values.element_size() < 4,
        fan_in=use.fan_in,
        fan_out=use.fan_out,
        blocks=use.blocks,
        unit_axis=_stored_axis(stored.tensor, use, derived),
        multiplier=1.0 if derived.is_view else None,
        magnitude=derived.magnitude.name if derived.magnitude else None,
        padding_row=use.padding_row,
        is_negated=derived.is_negated,
        is_patterned=lowest != highest and structure.is_patterned(values),
        identical_units=identical_units,
        odd_rows=odd_rows,
        row_correlation=structure.row_correlation(values[: odd_rows.start] if odd_rows else values)
        if is_drawn
        else None,
        initialiser=None if stored.tensor.requires_grad else provenance.initialiser_of(stored.info),
        path=join(provenance.path_of(stored.info), stored.name[len(stored.info.name) :].lstrip(".")),
    )
    if not derived.is_view and (derived.is_linear or derived.magnitude) and weight.rms > 0:
        weight = replace(weight, multiplier=math.hypot(*_mean_and_std(reducer, use.tensor)) / weight.rms)
    return weight


def _has_identical_units(use: Use) -> bool:
    if use.unit_axis is None or not is_readable(use.tensor):
        return False
    rows = use.tensor.detach().movedim(use.unit_axis, 0)
    return len(rows) > 3 and all(rows[0].equal(rows[i]) for i in sorted({1, len(rows) // 2, len(rows) - 1}))


def idle_siblings(reducer: StatReducer, used: dict[str, Weight], everything: Iterable[Stored]) -> dict[str, Weight]:
    """Weights that did not run, where one that did differs only in its numbering: experts that got no token."""
    by_pattern = {(unnumbered(name), weight.shape): weight for name, weight in used.items() if weight.multiplier == 1}
    found = {}
    for stored in everything:
        twin = by_pattern.get((unnumbered(stored.name), tuple(stored.tensor.shape)))
        if twin is not None and stored.name not in used and is_readable(stored.tensor):
            use = Use(stored.tensor, twin.role, twin.fan_in, twin.fan_out, twin.unit_axis, twin.blocks)
            found[stored.name] = replace(measure(reducer, stored, use, Derived((stored,))), like=twin.name)
    return found


def _mean_and_std(reducer: StatReducer, tensor: Tensor) -> tuple[float, float]:
    size, total, deviations, _ = reducer.moments(tensor)
    return (read(total) or 0.0) / size, math.sqrt((read(deviations) or 0.0) / size)


def _stored_axis(stored: Tensor, use: Use, derived: Derived) -> int | None:
    """The axis of the stored tensor that became the unit axis, whatever transposes lay between."""
    axis, used = use.unit_axis, use.tensor
    if axis is None or not derived.is_view:
        return axis if used.shape == stored.shape else None
    wanted = (used.shape[axis], used.stride(axis))
    return next((a for a in range(stored.dim()) if (stored.shape[a], stored.stride(a)) == wanted), None)
