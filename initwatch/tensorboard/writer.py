"""Writes a run's steps and findings to an event file of its own."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from initwatch.findings import Finding
from initwatch.records import StepRecord
from initwatch.tensorboard import summaries
from initwatch.tensorboard.format import FINDINGS, HEADER, ORDER, PLUGIN, RECORD, VERSION, Figures, frame, to_json
from initwatch.tensorboard.sink import open_sink

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class EventWriter:
    """Given a `writer`, it writes beside that writer's file, whose queue and checksums are too slow for every step.

    `layer_names` holds every name that a record may have. Any method raises `OSError` when the disk is full.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        writer: SummaryWriter | None = None,
        *,
        layer_names: Sequence[str],
        start_step: int = 0,
    ) -> None:
        if writer is not None:
            log_dir = getattr(writer, "logdir", None) or writer.get_logdir()  # tensorboardX's name, then torch's
        self.log_dir: str = os.fspath(log_dir or f"runs/{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}")
        self._users_writer = writer
        self._index = {name: index for index, name in enumerate(layer_names)}
        self._described: set[str] = set()
        self._order: list[str] = []
        self._scalars = summaries.LayerScalars()
        self._closed = False

        opening = Event(wall_time=time.time(), file_version="brain.Event:2")
        opening.source_metadata.writer = PLUGIN
        # This makes TensorBoard forget what an earlier run in the directory wrote from this step on.
        restart = Event(wall_time=time.time(), step=start_step, session_log=SessionLog(status=SessionLog.START))
        header = _data(HEADER, start_step, to_json({"version": VERSION, "layers": list(layer_names)}))
        try:
            self._sink = open_sink(self.log_dir)
            self._write(opening, restart, header, _event(start_step, summaries.overlay_layout()))
        except (OSError, ValueError, ImportError) as error:  # the last two: fsspec does not know the URL's scheme
            raise OSError(f"log_dir {self.log_dir!r} cannot be written to: {error}") from error

    def write_step(self, record: StepRecord, scalars: Mapping[str, float]) -> None:
        """`scalars` are whole-model figures, by their full tags."""
        events = [] if list(record.layers) == self._order else [self._reorder(record)]
        figures = Figures.of(record)
        facts = {name: getattr(record, name) for name in ("detailed", "replayed", "loss", "grad_norm")}
        charts = _event(record.step)
        charts.summary.MergeFromString(self._scalars.serialise(figures))
        for tag, value in scalars.items():
            charts.summary.value.add(tag=tag, simple_value=value)
        self._write(*events, _data(RECORD, record.step, to_json(facts), *figures.encode()), charts)

    def write_findings(self, findings: Sequence[Finding], step: int, notes: Sequence[str] = ()) -> None:
        """`findings` is the whole list, so the last one written is all that a reader needs."""
        data = to_json({"findings": [finding.to_dict() for finding in findings], "notes": list(notes)})
        self._write(_data(FINDINGS, step, data), _event(step, summaries.findings_text(findings, notes)))
        self._sink.flush()

    def write_histograms(self, step: int, values: Mapping[str, np.ndarray]) -> None:
        histograms = (summaries.histogram(tag, sample) for tag, sample in values.items())
        self._write(_event(step, Summary(value=[histogram for histogram in histograms if histogram is not None])))

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._sink.close()
        if self._users_writer is not None:
            self._users_writer.flush()

    def _reorder(self, record: StepRecord) -> Event:
        self._order = list(record.layers)
        self._scalars.arrange(self._order)
        indices = np.array([self._index[name] for name in self._order], "<u4")
        kinds = {name: stats.kind for name, stats in record.layers.items() if name not in self._described}
        self._described.update(kinds)
        return _data(ORDER, record.step, indices.tobytes(), to_json(kinds))

    def _write(self, *events: Event) -> None:
        self._sink.write(b"".join([frame(event.SerializeToString()) for event in events]))


def _event(step: int, summary: Summary | None = None) -> Event:
    return Event(wall_time=time.time(), step=step, summary=summary)


def _data(tag: str, step: int, *items: bytes) -> Event:
    return _event(step, summaries.strings(tag, PLUGIN, *items))
