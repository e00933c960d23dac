"""Sums of squares that are quick in the ordinary range and right outside it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.stats import readback
from initwatch.capture.tensors import in_memory_order

Number = float | Callable[[], float | None]
"""A statistic, or, while it is still on an accelerator, the function that fetches it."""
Moments = tuple[int, Number, Number, Number | None]
"""Size, sum, and the sums of squared distances from the mean and, if asked for, from the mean over the first axis.

The garbage collector skips a plain tuple of numbers.
"""
T = TypeVar("T")

CPU_CHUNK = 1 << 17
"""Elements a pass: they stay in cache between the sum and the dot product."""
LONGEST_DOT, ROUNDING = 1 << 19, 1e-9
"""Each term can put a float32 dot product off by this share, which adds up where many values are the same."""
SHORT = 1 << 14
"""Up to this size, one call for many tensors is quicker on the host too."""
DEVICE_CHUNK = 1 << 24
"""Elements that rescaling copies at a time on an accelerator."""
SMALLEST_SQUARE, LARGEST_TOTAL = 1e-30, 1e37
"""float32 squares lose digits near 1e-38, and their sum overflows at 3e38."""
LEAST_SPREAD = 0.01
"""Of the mean square. Below it, subtracting the squared mean cancels too many digits."""
LARGEST_ERROR = 1.5e-3
"""In a sum of squares. Its root is off by half as much."""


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
        self._last: tuple[Callable[[], Tensor | None], int, dict[Any, Any]] = (_nothing, 0, {})

    def next_step(self) -> None:
        self.rescales, self._left_range, self._last = self._left_range, False, (_nothing, 0, {})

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

    def moments(self, tensor: Tensor, across_samples: bool = False) -> Moments:
        known = self._known(tensor)
        moments: Moments | None = known.get("moments")
        if moments is None or (across_samples and moments[3] is None):
            moments = known["moments"] = self._moments(tensor, across_samples)
        return moments

    def squares(self, tensor: Tensor) -> Number:
        known = self._known(tensor)
        if "squares" not in known:
            known["squares"] = self._squares(tensor)
        return known["squares"]

    def once(self, measure: Callable[..., T], tensor: Tensor, *args: Any) -> T:
        """`measure(tensor, *args)`, which is not worked out again for the very same tensor."""
        known, key = self._known(tensor), (measure, args)
        if key not in known:
            known[key] = measure(tensor, *args)
        return known[key]

    def squares_of_each(self, tensors: Sequence[Tensor]) -> list[Number]:
        together = [tensor for tensor in tensors if self._takes_norm(tensor)]
        norms = dict(zip(map(id, together), compat.norms(together) if together else (), strict=True))
        return [self._squares(tensor, norms.get(id(tensor))) for tensor in tensors]

    def _known(self, tensor: Tensor) -> dict[Any, Any]:
        """What was measured of `tensor`, if it is the latest one.

        The tracer, a layer and its parent all see the same output, and both sides of a sum get the same gradient.
        """
        if tensor.is_inference():  # it has no version, by which a change in place would show
            return {}
        seen, version, known = self._last
        if seen() is not tensor or version != compat.version(tensor):
            self._last = weakref.ref(tensor), compat.version(tensor), (known := {})
        return known

    def _takes_norm(self, tensor: Tensor) -> bool:
        is_quick = tensor.numel() <= SHORT if readback.is_on_host(tensor) else not self.rescales
        return is_quick and tensor.element_size() <= 4 and tensor.is_floating_point() and tensor.numel() > 0

    def _moments(self, tensor: Tensor, across_samples: bool) -> Moments:
        flat = _flat(tensor)
        if not across_samples:
            return *self._about_mean(flat, None), None
        values, columns = _real(tensor.data), None
        if readback.is_on_host(values) or not self.rescales:
            columns = values.sum(0, dtype=torch.float32 if values.element_size() < 4 else None)
        size, total, deviations = self._about_mean(flat, columns)
        return size, total, deviations, self._across_samples(values, columns, total, deviations)

    def _across_samples(self, values: Tensor, columns: Tensor | None, total: Number, deviations: Number) -> Number:
        """`columns` are the sums over the first axis."""
        samples, size, is_on_host = values.shape[0], values.numel(), readback.is_on_host(values)
        if columns is not None:
            column_squares = self._squares(columns)

            def subtract() -> float | None:
                summed, spread, shared = read(total), read(deviations), read(column_squares)
                if summed is None or spread is None or shared is None:
                    return None
                return self._in_range(spread + summed * summed / size, size, shared / samples, is_on_host)

            if not is_on_host:
                return subtract
            if (quick := subtract()) is not None:
                return quick
        chunks = _chunks(values.reshape(samples, -1), max(_chunk(values) // samples, 1), axis=1)
        parts = [self._rescaled(part, centred=True)[1] for part in chunks]
        return _settled(lambda: read_sum(parts), values)

    def _about_mean(self, flat: Tensor, columns: Tensor | None) -> tuple[int, Number, Number]:
        """Size, sum and squared distances. `columns` have the same sum in fewer terms."""
        size = flat.numel()
        if readback.is_on_host(flat):
            total, squares = 0.0 if columns is None else columns.sum().item(), 0.0
            for part in (flat,) if size <= CPU_CHUNK and flat.dtype is torch.float32 else _wide(flat, CPU_CHUNK):
                squares += part.dot(part).item()
                total += part.sum().item() if columns is None else 0.0
            deviations = self._in_range(squares, size, total * total / size, True)
            if deviations is not None:
                return size, total, deviations
        elif not self.rescales and flat.element_size() <= 4:
            fetch_total = self.number((flat if columns is None else columns).sum(dtype=torch.float32))
            norm = self.number(torch.linalg.vector_norm(flat, dtype=torch.float32))
            return size, fetch_total, self._from_norm(norm, size, fetch_total)
        parts = [(part.numel(), *self._rescaled(part, centred=True)) for part in _chunks(flat, _chunk(flat))]

        def fetch_sum() -> float:
            return sum(count * (read(mean) or 0.0) for count, mean, _ in parts)

        def fetch_deviations() -> float:
            total = fetch_sum()
            gaps = [(count, (read(mean) or 0.0) - total / size) for count, mean, _ in parts]
            deviations = (read_sum(own for _, _, own in parts) or 0.0) + sum(count * gap * gap for count, gap in gaps)
            self._in_range(deviations + total * total / size, size, total * total / size)
            return deviations

        return size, _settled(fetch_sum, flat), _settled(fetch_deviations, flat)

    def _squares(self, tensor: Tensor, norm: Tensor | None = None) -> Number:
        """`norm` is the tensor's own, in float32."""
        size = tensor.numel()
        if not size:
            return 0.0
        if readback.is_on_host(tensor):
            if norm is not None:
                squares = norm.item() ** 2
            else:
                flat, squares = _flat(tensor), 0.0
                is_one_part = size <= LONGEST_DOT and flat.dtype is torch.float32
                for part in (flat,) if is_one_part else _wide(flat, LONGEST_DOT):
                    squares += part.dot(part).item()
            if self._in_range(squares, size) is not None:
                return squares
        elif not self.rescales and tensor.dtype.to_real().itemsize <= 4:
            norm = torch.linalg.vector_norm(_flat(tensor), dtype=torch.float32) if norm is None else norm
            return self._from_norm(self.number(norm), size)
        flat = _flat(tensor)
        parts = [self._rescaled(part, centred=False)[1] for part in _chunks(flat, _chunk(flat))]

        def fetch() -> float:
            self._in_range(squares := read_sum(parts) or 0.0, size)  # so it rescales for as long as it must
            return squares

        return _settled(fetch, flat)

    def _rescaled(self, values: Tensor, *, centred: bool) -> tuple[Number, Number]:
        """A vector's mean, and the sum of squares: if `centred`, of the distances from the first axis's mean."""
        if readback.is_on_host(values) and values.element_size() <= 4:  # float64 has room for any of its squares
            wide = values.double()
            means = wide.mean(0) if centred else None
            flat = (wide if means is None else wide.sub_(means)).flatten()
            return 0.0 if means is None or means.dim() else means.item(), flat.dot(flat).item()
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

    def _in_range(self, squares: float, size: int, subtracted: float = 0.0, is_from_dots: bool = False) -> float | None:
        """The difference, if it can be trusted. The subtraction magnifies the rounding in `squares`."""
        least = max(LEAST_SPREAD, min(size, CPU_CHUNK) * ROUNDING / LARGEST_ERROR) if is_from_dots else LEAST_SPREAD
        if size * SMALLEST_SQUARE < squares < LARGEST_TOTAL and squares - subtracted > least * squares:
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
    values = tensor.data if tensor.requires_grad else tensor
    return values.flatten() if values.is_contiguous() and not values.is_complex() else in_memory_order(_real(values))


def _chunks(values: Tensor, length: int, axis: int = 0) -> Sequence[Tensor]:
    whole, rest = divmod(values.shape[axis], length)
    return values.split_with_sizes([length] * whole + [rest] * (rest > 0), axis) if whole else (values,)


def _wide(flat: Tensor, length: int) -> Iterable[Tensor]:
    """In chunks of at least float32."""
    return _chunks(flat, length) if flat.element_size() >= 4 else map(Tensor.float, _chunks(flat, CPU_CHUNK))


def _chunk(tensor: Tensor) -> int:
    return CPU_CHUNK if readback.is_on_host(tensor) else DEVICE_CHUNK


def _settled(fetch: Callable[[], float | None], source: Tensor) -> Number:
    """The number itself, where nothing has to be waited for."""
    return (fetch() or 0.0) if readback.is_on_host(source) else fetch
