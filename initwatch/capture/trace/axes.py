"""Follows what each dimension of a tensor counts: an axis of an input, a layer's units, or something unknown."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any

from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.trace.operations import MATMULS, RECURRENT, Operation
from initwatch.dataflow import Axis, Layout, Place, is_weighted

LayoutOf = Callable[[Tensor], Layout]
Dimension = tuple[Axis, ...]

RESHAPES = frozenset({"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"})
REDUCTIONS = frozenset({"sum", "mean", "max", "min", "amax", "amin", "logsumexp", "std", "var", "prod"})
RESIZES = ("conv", "pad", "cat", "interpolate", "max_pool", "avg_pool", "adaptive_")
"""Beginnings of the names of functions that lengthen or shorten an axis."""


def of_input(node: int, shape: Sequence[int]) -> Layout:
    return tuple((Axis(size, (node, position)),) if size > 1 else () for position, size in enumerate(shape))


def unknown(shape: Sequence[int]) -> Layout:
    return tuple([_fresh(size, False) for size in shape])


def of_result(op: Operation, operands: Sequence[Tensor], layout_of: LayoutOf, result: Tensor) -> Layout:
    """`operands` are those that carry the signal."""
    name, first, shape = op.name, operands[0], result.shape
    layout = layout_of(first)
    if name in MATMULS and len(op.args) > 1 and op.args[0].dim() == len(shape) > 1:
        columns = _fresh(shape[-1], True) if op.kind == "dense" else layout_of(op.args[1])[-1]
        return _where_sizes_agree((*layout_of(op.args[0])[:-1], columns), shape)
    if name.startswith("conv") and len(shape) == len(layout) > 2:
        return (layout[0], _fresh(shape[1], True), *map(_resized, layout[2:], shape[2:]))
    if is_weighted(op.kind, name) and name != "einsum" and shape:
        return (*_where_sizes_agree(layout, shape[:-1]), _fresh(shape[-1], True))
    if name in REDUCTIONS and len(shape) < len(layout):
        gone = dimensions(op.argument(1, "dim"), len(layout))
        return _where_sizes_agree([axes for position, axes in enumerate(layout) if position not in gone], shape)
    if name == "stack":
        position = op.argument(1, "dim", 0) % len(shape)
        return _where_sizes_agree((*layout[:position], (), *layout[position:]), shape)
    if name == "einsum" or all(operand.dim() != len(shape) for operand in operands):
        return _by_size(layout, shape, op.kind == "dense")
    if name in ("cat", "concat", "concatenate") and all(operand.shape == first.shape for operand in operands):
        return tuple(map(_repeated, layout, shape))
    if name.startswith(RESIZES):
        return tuple(map(_resized, layout, shape))
    if first.shape == shape and (len(operands) == 1 or all(map(_is_known, layout))):
        return layout
    return _broadcast([layout_of(operand) for operand in operands], shape)


def of_view(name: str, source: Tensor, layout: Layout, view: Tensor, place: Callable[[], Place]) -> Layout:
    """For a function that rearranges, picks or copies values."""
    if name in RESHAPES and source.numel() == view.numel():
        return _reshaped(layout, view.shape, place) if view.numel() else unknown(view.shape)
    if view is source or compat.base(view) is None:
        return _where_sizes_agree(layout, view.shape) if view.dim() == len(layout) else _by_size(layout, view.shape)
    by_stride = {stride: axes for stride, axes in zip(source.stride(), layout, strict=True) if stride and axes}
    return tuple(_resized(by_stride.get(stride, ()), n) for stride, n in zip(view.stride(), view.shape, strict=True))


def of_last_state(op: Operation, layout: Layout, shape: Sequence[int]) -> Layout:
    """For the (layers, batch, units) results of a fused recurrent layer whose output has `layout`."""
    if op.name not in RECURRENT or len(layout) != 3:
        return unknown(shape)
    return _where_sizes_agree(((), layout[0 if op.args[8] else 1], _fresh(shape[-1], True)), shape)


def dimensions(argument: Any, count: int) -> list[int]:
    """The positions that a `dim` argument names; all of them if it names none."""
    named = (
        [argument] if isinstance(argument, Integral | Tensor) else argument if isinstance(argument, Sequence) else ()
    )
    return [int(position) % count for position in named or range(count)] if count else []


@lru_cache(maxsize=256)
def _fresh(size: int, is_features: bool) -> Dimension:
    return (Axis(size, is_features=is_features),) if size > 1 else ()


def _size(axes: Dimension) -> int:
    return axes[0].size if len(axes) == 1 else math.prod(axis.size for axis in axes)


def _is_known(axes: Dimension) -> bool:
    return not axes or any(axis.origin or axis.is_features or axis.moved for axis in axes)


def _resized(axes: Dimension, size: int) -> Dimension:
    if _size(axes) == size:
        return axes
    if axes and axes[-1].size == size:
        return axes[-1:]
    return (axes[0]._replace(size=size),) if len(axes) == 1 and size > 1 else _fresh(size, False)


def _repeated(axes: Dimension, size: int) -> Dimension:
    """Batches that are joined end to end still hold their samples in order."""
    times, rest = divmod(size, _size(axes))
    is_batch = len(axes) == 1 and axes[0].origin is not None and axes[0].origin[1:] == (0,)
    return (Axis(times), *axes) if is_batch and times > 1 and not rest else _resized(axes, size)


def _where_sizes_agree(layout: Sequence[Dimension], shape: Sequence[int]) -> Layout:
    if len(layout) < len(shape):
        return unknown(shape)
    return tuple(
        [axes if _size(axes) == size else _fresh(size, False) for axes, size in zip(layout, shape, strict=False)]
    )


def _by_size(layout: Layout, shape: Sequence[int], makes_features: bool = False) -> Layout:
    """Where nothing is known of a function, a size that occurs once on each side is the same axis."""
    sizes = [_size(axes) for axes in layout]
    return tuple(
        layout[sizes.index(size)]
        if sizes.count(size) == list(shape).count(size) == 1
        else _fresh(size, makes_features and size not in sizes)
        for size in shape
    )


def _broadcast(layouts: Sequence[Layout], shape: Sequence[int]) -> Layout:
    found = []
    for back, size in enumerate(reversed(shape), start=1):
        fitting = (layout[-back] for layout in layouts if len(layout) >= back and _size(layout[-back]) == size)
        found.append(next(filter(_is_known, fitting), _fresh(size, False)))
    return tuple(reversed(found))


def _reshaped(layout: Layout, shape: Sequence[int], place: Callable[[], Place]) -> Layout:
    """Take the old axes and the new dimensions in the shortest runs that hold equally many values."""
    axes, sizes = [axis for dimension in layout for axis in dimension], [size for size in shape if size > 1]
    found: list[Dimension] = []
    while sizes:
        old, new = [axes.pop(0)], [sizes.pop(0)]
        while (have := _size(tuple(old))) != (wanted := math.prod(new)):
            if have < wanted:
                old.append(axes.pop(0))
            else:
                new.append(sizes.pop(0))
        found += _regrouped(old, new, not sizes, place)
    remaining = iter(found)
    return tuple(next(remaining) if size > 1 else () for size in shape)


def _regrouped(old: list[Axis], new: list[int], is_last: bool, place: Callable[[], Place]) -> list[Dimension]:
    if len(new) == 1:
        return [tuple(old)]
    if len(old) == 1:
        origin = old[0].origin
        return [(old[0]._replace(size=size, origin=origin and (*origin, piece)),) for piece, size in enumerate(new)]
    if any(axis.moved for axis in old):  # it may be putting things back
        return list(unknown(new))
    # A transpose was meant if the sizes only change places, or if an axis ends up between the pieces of the units.
    is_permutation = sorted(new) == sorted(axis.size for axis in old)
    is_split = any(axis.is_features for axis in old)
    of_inputs = {axis.size for axis in old if axis.origin}
    # Or if the units, which came before an input's axis, are taken to be last, as with channels.
    if is_last and old[-1].origin and any(axis.is_features and axis.size == new[-1] for axis in old):
        return [*unknown(new[:-1]), (Axis(new[-1], moved=place()),)]
    return [
        (Axis(size, moved=place()),)
        if size in of_inputs and (is_permutation or (is_split and (not is_last or position < len(new) - 1)))
        else _fresh(size, False)
        for position, size in enumerate(new)
    ]
