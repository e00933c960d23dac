"""Reads one watcher's log as it grows. It keeps where each step lies, not the statistics, so long runs stay small."""

from __future__ import annotations

import json
import posixpath
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from fsspec import AbstractFileSystem
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from tensorboard.compat.proto.event_pb2 import Event

from initwatch.findings import Finding
from initwatch.tensorboard.format import (
    FILE_PREFIX,
    FINDINGS,
    FORMAT_1_STATISTICS,
    HEADER,
    INCOMPLETE,
    ORDER,
    PLUGIN,
    POINT,
    POINTS,
    RECORD,
    VERSION,
    StatisticArrays,
    decompress_points,
    split_part_name,
    unframe,
)


class NewerFormatError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Entry:
    """A recorded step, less its statistics."""

    step: int
    part: int
    offset: int
    order: np.ndarray
    """Its layers, as indices into the file's `names`."""
    detailed: bool
    replayed: bool
    loss: float | None
    grad_norm: float | None


class EventFile:
    """A file on disk, or the parts in which it was uploaded."""

    def __init__(self, filesystem: AbstractFileSystem, path: str) -> None:
        self._filesystem = filesystem
        self.path = path
        self.sizes: Mapping[str, int] = {}
        """Of its parts, by path."""
        self.is_ours: bool | None = None
        """None until the first event is complete."""
        self.problem: str | None = None
        self.opened_at = 0.0
        self.start_step = 0
        self.names: list[str] = []
        self.kinds: dict[str, str] = {}
        """Of every layer that has run, in execution order."""
        self.entries: list[Entry] = []
        self.findings: list[Finding] | None = None
        self.notes: tuple[str, ...] = ()
        self.is_complete = True
        """What the watcher said of itself."""
        self.last_step = -1
        self._points = bytearray()
        self._stored: tuple[str, ...] = FORMAT_1_STATISTICS
        self._names_come_with_order = True
        self._order = np.zeros(0, int)
        self._paths: dict[int, str] = {}
        self._part = self._offset = 0

    @property
    def points(self) -> np.ndarray:
        """Every step's row of type `POINT`, in the order of writing."""
        return np.frombuffer(bytes(self._points), POINT)

    def has_grown_into(self, sizes: Mapping[str, int]) -> bool:
        return all(sizes.get(path, -1) >= size for path, size in self.sizes.items())

    def catch_up(self, sizes: Mapping[str, int]) -> None:
        """Read what was appended. An unfinished last event is tried again when the file has grown."""
        if sizes == self.sizes or self.is_ours is False:
            return
        self.sizes, self.problem = sizes, None
        self._paths = {split_part_name(path)[1]: path for path in sizes}
        try:
            self._read()
        except NewerFormatError as error:
            self.problem = str(error)
        except (OSError, DecodeError, zlib.error, ValueError, LookupError, TypeError) as error:
            self.problem = (
                f"The log {posixpath.basename(self.path)} is damaged, and cannot be read {self._reach()}: {error}."
            )
        if self.problem is None and any(path.endswith(INCOMPLETE) for path in sizes):
            self.problem = f"The log could not be written {self._reach()}: the disk was full, or an upload failed."
        if self.problem and self.is_ours is None:  # only its name can tell whose it is, and when it was opened
            named = re.match(rf"{re.escape(FILE_PREFIX)}(\d+)", posixpath.basename(self.path))
            self.is_ours, self.opened_at = bool(named), int(named[1]) / 1e9 if named else 0.0

    def statistics(self, entries: Sequence[Entry]) -> Iterator[StatisticArrays]:
        for part, group in groupby(entries, lambda entry: entry.part):
            with self._filesystem.open(self._paths[part], "rb") as file:
                for entry in group:
                    file.seek(entry.offset)
                    data = next(unframe(file), None)
                    if data is None:
                        raise OSError(f"{self.path} changed while it was being read")
                    _, mask, numbers = Event.FromString(data).summary.value[0].tensor.string_val
                    yield StatisticArrays.decode(mask, numbers, len(entry.order), self._stored)

    def _reach(self) -> str:
        return "from its start" if self.last_step < 0 else f"past step {self.last_step}"

    def _read(self) -> None:
        while self._part in self._paths:
            with self._filesystem.open(self._paths[self._part], "rb") as file:
                file.seek(self._offset)
                for data in unframe(file):
                    self._take(Event.FromString(data))
                    if not self.is_ours:
                        return
                    self._offset = file.tell()
            if self._part == max(self._paths):
                return
            if self._offset < self.sizes[self._paths[self._part]]:
                break
            self._part, self._offset = self._part + 1, 0
        if not self._paths[max(self._paths)].endswith(INCOMPLETE):
            raise OSError("a part of it is missing")

    def _take(self, event: Event) -> None:
        if self.is_ours is None:
            self.is_ours, self.opened_at = event.source_metadata.writer == PLUGIN, event.wall_time
        if not (self.is_ours and (values := event.summary.value)):
            return
        tag, items = values[0].tag, values[0].tensor.string_val
        if tag == HEADER:
            self._take_header(json.loads(items[0]), event.step)
        elif tag == ORDER:
            self._order = np.frombuffer(items[0], "<u4")
            if new_kinds := json.loads(items[1]):
                self.names += new_kinds if self._names_come_with_order else ()
                kinds = self.kinds | new_kinds
                order = merged_order(list(self.kinds), [self.names[index] for index in self._order])
                self.kinds = {name: kinds[name] for name in order}
        elif tag == RECORD:
            while self.entries and self.entries[-1].step >= event.step:
                self.entries.pop()
            self.entries.append(Entry(event.step, self._part, self._offset, self._order, **json.loads(items[0])))
            self.last_step = max(self.last_step, event.step)
        elif tag == POINTS:
            self._points += decompress_points(items[0])
            self.last_step = max(self.last_step, event.step)
        elif tag == FINDINGS:
            content = json.loads(items[0])
            self.findings, self.notes = list(map(Finding.from_dict, content["findings"])), tuple(content["notes"])
            self.is_complete = content.get("is_complete", True)

    def _take_header(self, header: dict[str, Any], step: int) -> None:
        if header["version"] > VERSION:
            raise NewerFormatError(
                f"A newer initwatch wrote this run, in format {header['version']}; this one reads up to format "
                f"{VERSION}. Upgrade initwatch to read it."
            )
        self.start_step = step
        if header["version"] == 1:
            self.names, self._names_come_with_order = header["layers"], False
        else:
            self._stored = tuple(header["statistics"])


def merged_order(known: Sequence[str], latest: Sequence[str]) -> list[str]:
    """`known`, with each newcomer of `latest` placed after the layer that ran before it."""
    followers: dict[str | None, list[str]] = {name: [] for name in (None, *known)}
    anchor = None
    for name in latest:
        if name in followers:
            anchor = name
        else:
            followers[anchor].append(name)
    return [*followers[None], *(name for anchor in known for name in (anchor, *followers[anchor]))]
