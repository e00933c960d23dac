"""Reads one event file as it grows. It keeps where each step lies, not the figures, so long runs stay small."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from fsspec import AbstractFileSystem
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from tensorboard.compat.proto.event_pb2 import Event

from initwatch.findings import Finding
from initwatch.tensorboard.format import FINDINGS, HEADER, ORDER, PLUGIN, RECORD, VERSION, Figures, unframe


class NewerFormatError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Entry:
    """A recorded step, less its figures."""

    step: int
    offset: int
    order: np.ndarray
    """Its layers, as indices into the file's `names`."""
    detailed: bool
    replayed: bool
    loss: float | None
    grad_norm: float | None


class EventFile:
    def __init__(self, filesystem: AbstractFileSystem, path: str) -> None:
        self._filesystem = filesystem
        self.path = path
        self.size = 0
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
        self._order = np.zeros(0, int)
        self._offset = 0

    def catch_up(self, size: int) -> None:
        """Read what was appended. An unfinished last event is tried again when the file has grown."""
        if size == self.size or self.is_ours is False:
            return
        self.size, self.problem = size, None
        try:
            with self._filesystem.open(self.path, "rb") as file:
                file.seek(self._offset)
                for data in unframe(file):
                    self._take(Event.FromString(data))
                    if not self.is_ours:
                        return
                    self._offset = file.tell()
        except NewerFormatError as error:
            self.problem = str(error)
        except (OSError, DecodeError, ValueError, LookupError, TypeError) as error:
            self.problem = f"{self.path} could not be read past byte {self._offset}: {error!r}"

    def figures(self, entries: Sequence[Entry]) -> Iterator[Figures]:
        with self._filesystem.open(self.path, "rb") as file:
            for entry in entries:
                file.seek(entry.offset)
                data = next(unframe(file), None)
                if data is None:
                    raise OSError(f"{self.path} changed while it was being read")
                _, mask, numbers = Event.FromString(data).summary.value[0].tensor.string_val
                yield Figures.decode(mask, numbers, len(entry.order))

    def _take(self, event: Event) -> None:
        if self.is_ours is None:
            self.is_ours, self.opened_at = event.source_metadata.writer == PLUGIN, event.wall_time
        if not (self.is_ours and event.summary.value):
            return
        tag, items = event.summary.value[0].tag, event.summary.value[0].tensor.string_val
        if tag == HEADER:
            self._take_header(json.loads(items[0]), event.step)
        elif tag == ORDER:
            self._order = np.frombuffer(items[0], "<u4")
            if new_kinds := json.loads(items[1]):
                kinds = self.kinds | new_kinds
                order = merged_order(list(self.kinds), [self.names[index] for index in self._order])
                self.kinds = {name: kinds[name] for name in order}
        elif tag == RECORD:
            while self.entries and self.entries[-1].step >= event.step:
                self.entries.pop()
            self.entries.append(Entry(event.step, self._offset, self._order, **json.loads(items[0])))
        elif tag == FINDINGS:
            content = json.loads(items[0])
            self.findings, self.notes = list(map(Finding.from_dict, content["findings"])), tuple(content["notes"])

    def _take_header(self, header: dict[str, Any], step: int) -> None:
        if header["version"] > VERSION:
            raise NewerFormatError(
                f"A newer initwatch wrote this run, in format {header['version']}; this one reads up to format "
                f"{VERSION}. Upgrade initwatch to read it."
            )
        self.names, self.start_step = header["layers"], step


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
