"""Keeps our scalars in TensorBoard's stock tabs when the user's own `SummaryWriter` has a `purge_step`.

TensorBoard's Python loader reads a directory's files by name, and on a purge forgets all that it has read from that
step on. Our files sort first, so it would forget even what the resumed run wrote.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from initwatch.tensorboard.format import FILE_PREFIX, PLUGIN, frame, unframe

COPY_SUFFIX = ".initwatch-scalars"
OPENING_EVENTS = 3
"""A `SummaryWriter` purges within so many."""


def repeat_purged_summaries(directory: Path) -> None:
    """If another writer's file purges, write the stock summaries that it erases once more, in a file after it."""
    files = sorted(directory.glob("*tfevents*"))
    ours = [file for file in files if file.name.startswith(FILE_PREFIX)]
    copies = [file for file in files if file.name.endswith(COPY_SUFFIX)]
    others = [file for file in files if file not in (*ours, *copies)]
    purges = [event.step for file in others for event in islice(_events(file), OPENING_EVENTS) if _is_purge(event)]
    if not purges:
        return
    erased: list[tuple[int, bytes]] = []
    for event in (event for file in ours for event in _events(file)):
        if _is_purge(event):
            erased = [(step, data) for step, data in erased if step < event.step]
        elif event.step >= min(purges) and event.summary.value and not _is_for_the_tab(event):
            erased.append((event.step, frame(event.SerializeToString())))
    for copy in copies:
        copy.unlink()
    Path(f"{others[-1]}{COPY_SUFFIX}").write_bytes(b"".join(data for _, data in erased))


def _is_purge(event: Event) -> bool:
    return bool(event.session_log.status == SessionLog.START)


def _is_for_the_tab(event: Event) -> bool:
    return bool(event.summary.value[0].metadata.plugin_data.plugin_name == PLUGIN)


def _events(path: Path) -> Iterator[Event]:
    """As far as they can be read."""
    with suppress(OSError, DecodeError), path.open("rb") as file:
        yield from map(Event.FromString, unframe(file))
