"""Sums of squares that are quick in the ordinary range and right outside it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.tensors import in_memory_order

Number = float | Callable[[], float | None]
"""A figure, or, while it is still on an accelerator, the function that fetches it."""
Moments = tuple[int, Number, Number]
"""Size, sum, and the sum of squared distances from the mean. The garbage collector skips a plain tuple of numbers."""

CPU_CHUNK = 1 << 17
"""Elements a pass: they stay in cache between the sum and the dot product, and rounding cannot build up."""
DEVICE_CHUNK = 1 << 24
"""Elements that the float64 path copies at a time on an accelerator."""
SMALLEST_SQUARE, LARGEST_TOTAL = 1e-30, 1e37
"""float32 squares lose digits near 1e-38, and their sum overflows at 3e38."""
LEAST_SPREAD = 0.01
"""Of the mean square. Below it, subtracting the squared mean cancels too many digits."""


def read(number: Number | None) -> float | None:
    return number() if callable(number) else number


def read_sum(numbers: Iterable[Number]) -> float | None:
    total = 0.0
    for number in numbers:
        value = number() if callable(number) else number
        if value is None:
            return None
        total += value
    return total


class StatReducer:
    """Measures detached tensors in float32, and again in float64 where that leaves its safe range.

    On an accelerator nothing is fetched until a figure is read, and then all are in one transfer. By then the tensor is
    gone, so a figure out of range reads as None, and `use_float64` makes the next step use float64 from the outset.
    """

    def __init__(self) -> None:
        self.use_float64 = True
        self._left_range = False
        self._waiting: list[Tensor] = []
        self._fetched: list[float] = []
        self._last_moments: tuple[Callable[[], Tensor | None], int, Moments] = (_nothing, 0, (0, 0.0, 0.0))
        self._last_squares: tuple[Callable[[], Tensor | None], int, Number] = (_nothing, 0, 0.0)

    def next_step(self) -> None:
        self.use_float64, self._left_range = self._left_range, False
        self._last_moments, self._last_squares = (_nothing, *self._last_moments[1:]), (_nothing, 0, 0.0)

    def number(self, scalar: Tensor) -> Number:
        if scalar.is_cpu:
            return float(scalar)
        position, fetched = len(self._waiting), self._fetched
        self._waiting.append(scalar)

        def fetch() -> float:
            if not fetched:
                self._transfer()
            return fetched[position]

        return fetch

    def moments(self, tensor: Tensor) -> Moments:
        """A parent, or a dropout that is off, hands on the very same tensor, which is not read again."""
        seen, version, moments = self._last_moments
        if seen() is not tensor or version != compat.version(tensor):
            moments = self._moments(tensor)
            self._last_moments = weakref.ref(tensor), compat.version(tensor), moments
        return moments

    def squares(self, tensor: Tensor) -> Number:
        """Both sides of a sum get the very same gradient, which is not read again."""
        seen, version, squares = self._last_squares
        if seen() is not tensor or version != compat.version(tensor):
            squares = self._squares(tensor)
            self._last_squares = weakref.ref(tensor), compat.version(tensor), squares
        return squares

    def squares_of_each(self, tensors: Sequence[Tensor]) -> list[Number]:
        if self.use_float64 or not tensors or any(t.is_cpu or t.element_size() > 4 for t in tensors):
            return [self._squares(tensor) for tensor in tensors]
        norms = map(self.number, compat.norms(tensors))
        return [self._from_norm(norm, t.numel()) for norm, t in zip(norms, tensors, strict=True)]

    def spread_across_samples(self, tensor: Tensor, moments: Moments) -> Number:
        """The sum of squared distances from the mean over the first axis."""
        values = _real(tensor.detach())
        if values.is_cpu or not self.use_float64:
            column_squares = self._squares(values.sum(0, dtype=torch.promote_types(values.dtype, torch.float32)))
            samples, size = len(values), moments[0]

            def subtract() -> float | None:
                total, deviations, columns = read(moments[1]), read(moments[2]), read(column_squares)
                if total is None or deviations is None or columns is None:
                    return None
                return self._in_range(deviations + total * total / size, size, columns / samples)

            if not values.is_cpu:
                return subtract
            if (quick := subtract()) is not None:
                return quick
        columns = values.reshape(len(values), -1).split(max(_chunk(values) // len(values), 1), dim=1)
        return self.number(_total((part - part.mean(0)).square_().sum() for part in map(Tensor.double, columns)))

    def _moments(self, tensor: Tensor) -> Moments:
        flat = _flat(tensor)
        size = flat.numel()
        if flat.is_cpu:
            total = squares = 0.0
            for part in (flat,) if size <= CPU_CHUNK and flat.dtype is torch.float32 else _float_chunks(flat):
                squares += part.dot(part).item()
                total += part.sum().item()
            deviations = self._in_range(squares, size, total * total / size)
            if deviations is not None:
                return size, total, deviations
        elif not self.use_float64 and flat.element_size() <= 4:
            fetch_total = self.number(flat.sum(dtype=torch.float32))
            norm = self.number(torch.linalg.vector_norm(flat, dtype=torch.float32))
            return size, fetch_total, self._from_norm(norm, size, fetch_total)
        parts = flat.split(_chunk(flat))
        exact_total = _total(part.sum(dtype=torch.float64) for part in parts)
        mean = exact_total / size
        exact = self.number(_total((part.double() - mean).square_().sum() for part in parts))
        fetch_total = self.number(exact_total)
        return size, fetch_total, self._noting_range(exact, size, fetch_total)

    def _squares(self, tensor: Tensor) -> Number:
        flat = _flat(tensor)
        size = flat.numel()
        if not size:
            return 0.0
        if flat.is_cpu:
            squares = 0.0
            for part in (flat,) if size <= CPU_CHUNK and flat.dtype is torch.float32 else _float_chunks(flat):
                squares += part.dot(part).item()
            if self._in_range(squares, size) is not None:
                return squares
        elif not self.use_float64 and flat.element_size() <= 4:
            return self._from_norm(self.number(torch.linalg.vector_norm(flat, dtype=torch.float32)), size)
        exact = self.number(_total(part.double().square().sum() for part in flat.split(_chunk(flat))))
        return self._noting_range(exact, size)

    def _in_range(self, squares: float, size: int, subtracted: float = 0.0) -> float | None:
        if size * SMALLEST_SQUARE < squares < LARGEST_TOTAL and squares - subtracted > LEAST_SPREAD * squares:
            return squares - subtracted
        self._left_range = True
        return None

    def _from_norm(self, norm: Number, size: int, total: Number = 0.0) -> Number:
        def finish() -> float | None:
            length, summed = read(norm) or 0.0, read(total) or 0.0
            if math.isnan(length):
                return length
            return self._in_range(length * length, size, summed * summed / size)

        return finish

    def _noting_range(self, exact: Number, size: int, total: Number = 0.0) -> Number:
        """Stay use_float64 for as long as float32 would not have done."""
        if not callable(exact):
            return exact

        def finish() -> float | None:
            value, summed = read(exact) or 0.0, read(total) or 0.0
            self._in_range(value + summed * summed / size, size, summed * summed / size)
            return value

        return finish

    def _transfer(self) -> None:
        waiting, fetched = self._waiting, self._fetched
        self._waiting, self._fetched = [], []
        groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for position, scalar in enumerate(waiting):
            groups.setdefault((scalar.device, scalar.dtype), []).append(position)
        with compat.unobserved():
            stacks = [torch.stack([waiting[p] for p in group]) for group in groups.values()]
            values = torch.cat([stack.to(stacks[0].device, torch.float64) for stack in stacks]).tolist()
        positions = (position for group in groups.values() for position in group)
        fetched.extend(value for _, value in sorted(zip(positions, values, strict=True), key=lambda pair: pair[0]))


def _nothing() -> None:
    return None


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _flat(tensor: Tensor) -> Tensor:
    values = tensor.detach() if tensor.requires_grad else tensor
    return values.ravel() if values.is_contiguous() and not values.is_complex() else in_memory_order(_real(values))


def _float_chunks(flat: Tensor) -> Iterable[Tensor]:
    whole, rest = divmod(flat.numel(), CPU_CHUNK)
    parts = flat.split_with_sizes([CPU_CHUNK] * whole + [rest] * (rest > 0))
    return parts if flat.element_size() >= 4 else map(Tensor.float, parts)


def _chunk(tensor: Tensor) -> int:
    return CPU_CHUNK if tensor.is_cpu else DEVICE_CHUNK


def _total(parts: Iterable[Tensor]) -> Tensor:
    first, *rest = parts
    return sum(rest, first)
