"""Sums of squares that are quick in the ordinary range and right outside it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

import torch
from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.stats import readback
from initwatch.capture.tensors import in_memory_order

Number = float | Callable[[], float | None]
"""A statistic, or, while it is still on an accelerator, the function that fetches it."""
Moments = tuple[int, Number, Number]
"""Size, sum, and the sum of squared distances from the mean. The garbage collector skips a plain tuple of numbers."""

CPU_CHUNK = 1 << 17
"""Elements a pass: they stay in cache between the sum and the dot product, and rounding cannot build up."""
DEVICE_CHUNK = 1 << 24
"""Elements that rescaling copies at a time on an accelerator."""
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


def scaled(number: Number, factor: float) -> Number:
    if factor == 1 or not callable(number):
        return number if callable(number) else number * factor
    return lambda: None if (value := number()) is None else value * factor


class StatReducer:
    """Reduces tensors to sums: quickly in float32's ordinary range, and by rescaling them outside it.

    On an accelerator nothing is fetched until a number is read, and then all are in one transfer. By then the tensor is
    gone, so a number out of range reads as None, and `rescales` makes the next step rescale from the outset. No
    tensor is widened to float64 there, which some devices lack.
    """

    def __init__(self) -> None:
        self.rescales = True
        self._left_range = False
        self._waiting: list[Tensor] = []
        self._fetched: list[float] = []
        self._last_moments: tuple[Callable[[], Tensor | None], int, Moments] = (_nothing, 0, (0, 0.0, 0.0))
        self._last_squares: tuple[Callable[[], Tensor | None], int, Number] = (_nothing, 0, 0.0)

    def next_step(self) -> None:
        self.rescales, self._left_range = self._left_range, False
        self._last_moments, self._last_squares = (_nothing, *self._last_moments[1:]), (_nothing, 0, 0.0)

    def number(self, scalar: Tensor) -> Number:
        if readback.is_on_host(scalar):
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
        if tensor.is_inference():  # it has no version, by which a change in place would show
            return self._moments(tensor)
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
        if self.rescales or not tensors or any(readback.is_on_host(t) or t.element_size() > 4 for t in tensors):
            return [self._squares(tensor) for tensor in tensors]
        norms = map(self.number, compat.norms(tensors))
        return [self._from_norm(norm, t.numel()) for norm, t in zip(norms, tensors, strict=True)]

    def spread_across_samples(self, tensor: Tensor, moments: Moments) -> Number:
        """The sum of squared distances from the mean over the first axis."""
        values = _real(tensor.detach())
        if readback.is_on_host(values) or not self.rescales:
            column_squares = self._squares(values.sum(0, dtype=torch.promote_types(values.dtype, torch.float32)))
            samples, size = len(values), moments[0]

            def subtract() -> float | None:
                total, deviations, columns = read(moments[1]), read(moments[2]), read(column_squares)
                if total is None or deviations is None or columns is None:
                    return None
                return self._in_range(deviations + total * total / size, size, columns / samples)

            if not readback.is_on_host(values):
                return subtract
            if (quick := subtract()) is not None:
                return quick
        columns = values.reshape(len(values), -1).split(max(_chunk(values) // len(values), 1), dim=1)
        parts = [self._rescaled(part, centred=True)[1] for part in columns]
        return _settled(lambda: read_sum(parts), values)

    def _moments(self, tensor: Tensor) -> Moments:
        flat = _flat(tensor)
        size = flat.numel()
        if readback.is_on_host(flat):
            total = squares = 0.0
            for part in (flat,) if size <= CPU_CHUNK and flat.dtype is torch.float32 else _float_chunks(flat):
                squares += part.dot(part).item()
                total += part.sum().item()
            deviations = self._in_range(squares, size, total * total / size)
            if deviations is not None:
                return size, total, deviations
        elif not self.rescales and flat.element_size() <= 4:
            fetch_total = self.number(flat.sum(dtype=torch.float32))
            norm = self.number(torch.linalg.vector_norm(flat, dtype=torch.float32))
            return size, fetch_total, self._from_norm(norm, size, fetch_total)
        parts = [(len(part), *self._rescaled(part, centred=True)) for part in flat.split(_chunk(flat))]

        def fetch_sum() -> float:
            return sum(count * (read(mean) or 0.0) for count, mean, _ in parts)

        def fetch_deviations() -> float:
            total = fetch_sum()
            gaps = [(count, (read(mean) or 0.0) - total / size) for count, mean, _ in parts]
            deviations = (read_sum(own for _, _, own in parts) or 0.0) + sum(count * gap * gap for count, gap in gaps)
            self._in_range(deviations + total * total / size, size, total * total / size)
            return deviations

        return size, _settled(fetch_sum, flat), _settled(fetch_deviations, flat)

    def _squares(self, tensor: Tensor) -> Number:
        flat = _flat(tensor)
        size = flat.numel()
        if not size:
            return 0.0
        if readback.is_on_host(flat):
            squares = 0.0
            for part in (flat,) if size <= CPU_CHUNK and flat.dtype is torch.float32 else _float_chunks(flat):
                squares += part.dot(part).item()
            if self._in_range(squares, size) is not None:
                return squares
        elif not self.rescales and flat.element_size() <= 4:
            return self._from_norm(self.number(torch.linalg.vector_norm(flat, dtype=torch.float32)), size)
        parts = [self._rescaled(part, centred=False)[1] for part in flat.split(_chunk(flat))]

        def fetch() -> float:
            self._in_range(squares := read_sum(parts) or 0.0, size)  # so it rescales for as long as it must
            return squares

        return _settled(fetch, flat)

    def _rescaled(self, values: Tensor, *, centred: bool) -> tuple[Number, Number]:
        """The mean, and the sum of squares: if `centred`, of the distances from the mean along the first axis."""
        if readback.is_on_host(values) and values.element_size() <= 4:  # float64 has room for any of its squares
            wide = values.double()
            means = wide.mean(0) if centred else None
            flat = (wide if means is None else wide.sub_(means)).ravel()
            return 0.0 if means is None else means.mean().item(), flat.dot(flat).item()
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        # Subtracting a close number is exact, so a mean that dwarfs the spread costs no digits.
        first = values[:1] if centred else values.new_zeros(())
        shifted = values - first
        peak = shifted.abs().amax().clamp_min(torch.finfo(values.dtype).tiny)
        shifted /= peak
        centre = shifted.mean(0) if centred else first
        offset, factor, mean, squares = map(
            self.number, (first.mean(), peak, centre.mean(), shifted.sub_(centre).square_().sum())
        )

        def fetch_squares() -> float:
            size = read(factor) or 0.0
            return size if math.isinf(size) and not centred else (read(squares) or 0.0) * size * size

        return lambda: (read(offset) or 0.0) + (read(mean) or 0.0) * (read(factor) or 0.0), fetch_squares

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

    def _transfer(self) -> None:
        waiting, fetched = self._waiting, self._fetched
        self._waiting, self._fetched = [], []
        groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for position, scalar in enumerate(waiting):
            groups.setdefault((scalar.device, scalar.dtype), []).append(position)
        widest = reduce(torch.promote_types, (dtype for _, dtype in groups), torch.float32)
        with compat.unobserved():
            stacks = [torch.stack([waiting[p] for p in group]) for group in groups.values()]
            values = torch.cat([stack.to(stacks[0].device, widest) for stack in stacks]).tolist()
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
    return CPU_CHUNK if readback.is_on_host(tensor) else DEVICE_CHUNK


def _settled(fetch: Callable[[], float | None], source: Tensor) -> Number:
    """The number itself, where nothing has to be waited for."""
    return (fetch() or 0.0) if readback.is_on_host(source) else fetch
