"""How steps and findings are laid out in an event file. docs/tensorboard.md describes the same for other tools."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import IO, Any

import google_crc32c
import numpy as np

from initwatch.records import FIGURES, StepRecord

VERSION = 1
PLUGIN = "initwatch"

HEADER = "initwatch.data/header"
ORDER = "initwatch.data/order"
RECORD = "initwatch.data/record"
FINDINGS = "initwatch.data/findings"

_figures_of = attrgetter(*FIGURES)
_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")


@dataclass(frozen=True)
class Figures:
    """A step's figures as arrays, with a row per layer and a column per entry of `FIGURES`."""

    values: np.ndarray
    measured: np.ndarray
    """False where the figure is None, which `values` cannot tell from NaN."""

    @classmethod
    def of(cls, record: StepRecord) -> Figures:
        flat = list(chain.from_iterable(map(_figures_of, record.layers.values())))
        measured = np.frombuffer(bytes([value is not None for value in flat]), bool)
        values = np.full(len(flat), np.nan)
        values[measured] = np.fromiter([value for value in flat if value is not None], float)
        return cls(values.reshape(-1, len(FIGURES)), measured.reshape(-1, len(FIGURES)))

    def encode(self) -> tuple[bytes, bytes]:
        return np.packbits(self.measured).tobytes(), self.values[self.measured].astype("<f8").tobytes()

    @classmethod
    def decode(cls, mask: bytes, numbers: bytes, layers: int) -> Figures:
        shape = (layers, len(FIGURES))
        measured = np.unpackbits(np.frombuffer(mask, np.uint8), count=layers * len(FIGURES)).view(bool).reshape(shape)
        values = np.full(shape, np.nan)
        values[measured] = np.frombuffer(numbers, "<f8")
        return cls(values, measured)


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
    """The events from the file's position on, up to the first that is cut short or damaged."""
    while True:
        length = file.read(_LENGTH.size)
        if len(length) < _LENGTH.size or file.read(_CHECKSUM.size) != _checksum(length):
            return
        event = file.read(*_LENGTH.unpack(length))
        if file.read(_CHECKSUM.size) != _checksum(event):
            return
        yield event
