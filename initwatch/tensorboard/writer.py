"""Writes a run's steps and findings to an event file of its own."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from initwatch.findings import Finding
from initwatch.records import STATISTICS, LayerStats, StepRecord, with_blocks
from initwatch.tensorboard import summaries
from initwatch.tensorboard.format import (
    FINDINGS,
    HEADER,
    ORDER,
    PLUGIN,
    POINTS,
    RECORD,
    VERSION,
    StatisticArrays,
    compress_points,
    frame,
    to_json,
)
from initwatch.tensorboard.purge import repeat_purged_summaries
from initwatch.tensorboard.sink import LocalSink, open_sink

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class EventWriter:
    """Given a `writer`, it writes beside that writer's file, whose queue and checksums are too slow for every step.

    Any method but `abandon` raises `OSError` when the log cannot be written.
    """

    def __init__(self, log_dir: str, writer: SummaryWriter | None = None, *, start_step: int = 0) -> None:
        self._users_writer = writer
        self._index: dict[str, int] = {}
        self._order: list[str] = []
        self._scalars = summaries.LayerScalars()

        opening = Event(wall_time=time.time(), file_version="brain.Event:2")
        opening.source_metadata.writer = PLUGIN
        # This makes TensorBoard forget what an earlier run in the directory wrote from this step on.
        restart = Event(wall_time=time.time(), step=start_step, session_log=SessionLog(status=SessionLog.START))
        header = _data(HEADER, start_step, to_json({"version": VERSION, "statistics": STATISTICS}))
        self._sink = open_sink(log_dir)
        try:
            self._write(opening, restart, header, _event(start_step, summaries.custom_scalars_layout()))
        except OSError:
            self.abandon()
            raise

    def write_points(self, step: int, points: bytes | bytearray) -> None:
        """`points` are rows made by `pack_point`."""
        self._write(_data(POINTS, step, compress_points(points)))

    def write_step(self, record: StepRecord, scalars: Mapping[str, float]) -> None:
        """`scalars` are whole-model statistics, by their full tags."""
        rows = with_blocks(record.layers, record.blocks)
        events = [] if list(rows) == self._order else [self._reorder(record, rows)]
        statistics = StatisticArrays.of(rows)
        facts = {name: getattr(record, name) for name in ("detailed", "replayed", "loss", "grad_norm")}
        charts = _event(record.step)
        charts.summary.MergeFromString(self._scalars.serialise(statistics))
        for tag, value in {**scalars, **summaries.median_layer(statistics, len(record.layers))}.items():
            charts.summary.value.add(tag=tag, simple_value=value)
        self._write(*events, _data(RECORD, record.step, to_json(facts), *statistics.encode()), charts)

    def write_findings(
        self, findings: Sequence[Finding], step: int, notes: Sequence[str] = (), *, is_complete: bool = True
    ) -> None:
        """`findings` is the whole list, so the last one written is all that a reader needs."""
        verdict = {"findings": [f.to_dict() for f in findings], "notes": list(notes), "is_complete": is_complete}
        self._write(_data(FINDINGS, step, to_json(verdict)), _event(step, summaries.findings_text(findings, notes)))

    def write_histograms(self, step: int, values: Mapping[str, np.ndarray]) -> None:
        histograms = (summaries.histogram(tag, sample) for tag, sample in values.items())
        self._write(_event(step, Summary(value=[histogram for histogram in histograms if histogram is not None])))

    def close(self) -> None:
        self._sink.close()
        if self._users_writer is not None:
            self._users_writer.flush()
        if isinstance(self._sink, LocalSink):
            with suppress(OSError):  # the log itself is whole
                repeat_purged_summaries(Path(self._sink.path).parent)

    def abandon(self) -> None:
        """Give up after an error, leaving a mark that tells readers so."""
        self._sink.abandon()

    def _reorder(self, record: StepRecord, rows: Mapping[str, LayerStats]) -> Event:
        self._order = list(rows)
        self._scalars.arrange(list(record.layers))
        kinds = {name: stats.kind for name, stats in rows.items() if name not in self._index}
        indices = np.array([self._index.setdefault(name, len(self._index)) for name in self._order], "<u4")
        return _data(ORDER, record.step, indices.tobytes(), to_json(kinds))

    def _write(self, *events: Event) -> None:
        self._sink.write(b"".join([frame(event.SerializeToString()) for event in events]))


def _event(step: int, summary: Summary | None = None) -> Event:
    return Event(wall_time=time.time(), step=step, summary=summary)


def _data(tag: str, step: int, *items: bytes) -> Event:
    return _event(step, summaries.strings(tag, PLUGIN, *items))
