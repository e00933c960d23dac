"""How steps and findings are laid out in an event file. docs/tensorboard.md describes the same for other tools."""

from __future__ import annotations

import json
import math
import re
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import IO, Any

import google_crc32c
import numpy as np

from initwatch.records import STATISTICS, LayerStats, StepPoint

VERSION = 2
PLUGIN = "initwatch"

HEADER = "initwatch.data/header"
ORDER = "initwatch.data/order"
RECORD = "initwatch.data/record"
FINDINGS = "initwatch.data/findings"
POINTS = "initwatch.data/points"

# TensorBoard's Python loader follows only the file that sorts last. The "0" keeps that the user's own.
FILE_PREFIX = "events.out.tfevents.0.initwatch."
INCOMPLETE = ".incomplete"
"""Ends the name of a file after which the watcher could write no more."""

POINT = np.dtype([("step", "<i8"), ("loss", "<f8"), ("learning_rate", "<f8"), ("has_loss", "?"), ("has_rate", "?")])
FORMAT_1_STATISTICS = (
    *("activation_mean", "activation_std", "signal_std", "grad_norm", "grad_norm_ratio"),
    *("weight_grad_norm", "update_ratio", "dead_fraction", "saturated_fraction"),
)

_statistics_of = attrgetter(*STATISTICS)
_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_POINT = struct.Struct("<qdd??")
_PART = re.compile(rf"(.*?)(?:\.part(\d+))?(?:{re.escape(INCOMPLETE)})?", re.DOTALL)


class DamagedEventError(OSError):
    """An event is all there, and does not match its checksum."""


@dataclass(frozen=True)
class StatisticArrays:
    """A step's statistics as arrays, with a row per layer and a column per entry of `STATISTICS`."""

    values: np.ndarray
    measured: np.ndarray
    """False where the statistic is None, which `values` cannot tell from NaN."""

    @classmethod
    def of(cls, layers: Mapping[str, LayerStats]) -> StatisticArrays:
        flat = list(chain.from_iterable(map(_statistics_of, layers.values())))
        measured = np.frombuffer(bytes([value is not None for value in flat]), bool)
        values = np.full(len(flat), np.nan)
        values[measured] = np.fromiter([value for value in flat if value is not None], float)
        return cls(values.reshape(-1, len(STATISTICS)), measured.reshape(-1, len(STATISTICS)))

    def encode(self) -> tuple[bytes, bytes]:
        return np.packbits(self.measured).tobytes(), self.values[self.measured].astype("<f8").tobytes()

    @classmethod
    def decode(cls, mask: bytes, numbers: bytes, layers: int, stored: Sequence[str]) -> StatisticArrays:
        """`stored` names the columns that the file has."""
        shape = (layers, len(stored))
        measured = np.unpackbits(np.frombuffer(mask, np.uint8), count=layers * len(stored)).view(bool).reshape(shape)
        values = np.full(shape, np.nan)
        values[measured] = np.frombuffer(numbers, "<f8")
        if stored == STATISTICS:
            return cls(values, measured)
        columns = [stored.index(name) if name in stored else 0 for name in STATISTICS]
        return cls(values[:, columns], measured[:, columns] & [name in stored for name in STATISTICS])


def pack_point(point: StepPoint) -> bytes:
    """A row of type `POINT`."""
    step, loss, rates = point
    rate = max(rates) if rates else math.nan
    return _POINT.pack(step, math.nan if loss is None else loss, rate, loss is not None, bool(rates))


def compress_points(rows: bytes | bytearray) -> bytes:
    """The rows' first bytes, then their second bytes and so on, deflated. Side by side, like bytes compress well."""
    return zlib.compress(np.frombuffer(rows, np.uint8).reshape(-1, POINT.itemsize).T.tobytes(), 1)


def decompress_points(data: bytes) -> bytes:
    return np.frombuffer(zlib.decompress(data), np.uint8).reshape(POINT.itemsize, -1).T.tobytes()


def part_name(path: str, number: int) -> str:
    return f"{path}.part{number:06}" if number else path


def split_part_name(path: str) -> tuple[str, int]:
    """The inverse of `part_name`."""
    match = _PART.fullmatch(path)
    assert match
    return match[1], int(match[2] or 0)


def to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), default=float).encode()  # `float` takes NumPy's scalars


def _checksum(data: bytes) -> bytes:
    # TensorBoard's own CRC is pure Python, and would cost more than measuring the step does.
    crc = google_crc32c.value(data)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(event: bytes) -> bytes:
    """`event` as a TFRecord."""
    length = _LENGTH.pack(len(event))
    return b"".join((length, _checksum(length), event, _checksum(event)))


def unframe(file: IO[bytes]) -> Iterator[bytes]:
    """The events from the file's position on. A last one that is cut short, as in a live or killed run, is left out."""
    while len(head := file.read(_LENGTH.size + _CHECKSUM.size)) == _LENGTH.size + _CHECKSUM.size:
        [size] = _LENGTH.unpack(_checked(head[: _LENGTH.size], head[_LENGTH.size :]))
        event, checksum = file.read(size), file.read(_CHECKSUM.size)
        if len(event) < size or len(checksum) < _CHECKSUM.size:
            return
        yield _checked(event, checksum)


def _checked(data: bytes, checksum: bytes) -> bytes:
    if checksum != _checksum(data):
        raise DamagedEventError("an event does not match its checksum")
    return data
