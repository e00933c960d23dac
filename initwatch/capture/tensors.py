"""Find the tensors in whatever a module takes or returns, and listen for their gradients."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from initwatch.capture import compat

RUN_LENGTH = 16
PLAIN = (Tensor, torch.nn.Parameter)


def tensors_in(value: Any) -> list[Tensor]:
    """Every tensor in nested tuples, lists, mappings and dataclasses, in order."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, PackedSequence):
        return [value.data]
    if isinstance(value, tuple | list):
        items: Any = value
    elif isinstance(value, Mapping):
        items = value.values()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = (getattr(value, field.name, None) for field in dataclasses.fields(value))
    else:
        return []
    return [tensor for item in items for tensor in tensors_in(item)]


def is_readable(tensor: Tensor) -> bool:
    """An ordinary dense tensor of real or complex numbers, with at least one."""
    return (
        (tensor.is_floating_point() or tensor.is_complex())
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta or compat.is_transformed(tensor))
        and (type(tensor) in PLAIN or not compat.is_wrapper_subclass(tensor))
        and tensor.numel() > 0
    )


def main_tensor(output: Any) -> Tensor | None:
    """The tensor that stands for a module's output: the first that is not a scalar, such as a loss."""
    if isinstance(output, Tensor):
        return output if is_readable(output) else None
    readable = [tensor for tensor in tensors_in(output) if is_readable(tensor)]
    return min(readable, key=lambda tensor: tensor.dim() == 0, default=None)


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor) not in PLAIN and hasattr(tensor, "device_mesh")


def replicas(sharded: Any) -> int:
    sizes = zip(sharded.device_mesh.shape, sharded.placements, strict=True)
    return math.prod(size for size, placement in sizes if placement.is_replicate())


def local_values(tensor: Tensor) -> Tensor:
    """The numbers that this process holds of a dense, sparse or sharded tensor."""
    if is_sharded(tensor):
        return tensor.detach().to_local()  # type: ignore[attr-defined]
    values = tensor.detach() if tensor.requires_grad else tensor
    return values.coalesce().values() if values.is_sparse else values


def total(values: Tensor) -> Tensor:
    """A sum that is finite if and only if the values are, barring ones near float32's limit."""
    return values.sum(dtype=torch.float32 if values.element_size() < 4 else None)


def in_memory_order(values: Tensor) -> Tensor:
    """Flattened without the copy that a transposed or channels-last tensor would otherwise need."""
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    return values.reshape(-1)


def sample(tensor: Tensor, size: int) -> Tensor:
    """A view of about `size` evenly spread values, in runs that fill a cache line; all, if there are no more."""
    values = local_values(tensor)
    return values if values.numel() <= size else spread_runs(values, size, RUN_LENGTH)


def spread_runs(values: Tensor, size: int, length: int) -> Tensor:
    """About `size` of the values, as evenly spread rows of `length` neighbours."""
    dense, count = values if values.is_contiguous() else in_memory_order(values), values.numel()
    gap = 1 if dense is values else dense.stride(0)
    stride = (count // size | 1) * length  # odd, so that it visits all of a matrix's columns
    return dense.as_strided(((count - length) // stride + 1, length), (stride * gap, gap))


def has_non_finite(tensor: Tensor) -> bool:
    values = local_values(tensor) if tensor.is_floating_point() else tensor
    # The sum is many times quicker than a test of each value, and makes no mask of the tensor's size.
    return is_readable(values) and not bool(total(values).isfinite()) and not bool(values.isfinite().all())


def largest_finite(tensor: Tensor) -> float:
    return float(tensor.detach().abs().nan_to_num(0.0, 0.0).max())


def overflows(largest: float, dtype: torch.dtype) -> bool:
    """Whether operands this large explain a non-finite result by themselves: a few multiplied reach the limit."""
    return largest > torch.finfo(dtype).max ** 0.25
