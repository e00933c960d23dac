"""The watcher's event file. A disk that fails costs the logs, never the training."""

from __future__ import annotations

import errno
import os
import socket
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from initwatch.findings import Finding
from initwatch.records import StepPoint, StepRecord
from initwatch.tensorboard.format import pack_point
from initwatch.tensorboard.writer import EventWriter

WRITE_POINTS_EVERY_SECONDS = 2.0
# In a run of days the interval grows, or the framing of a million small events would outweigh their content.
WRITE_POINTS_EVERY_SHARE_OF_RUN = 1e-4
DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class DefaultDirectory(str):
    """A log directory that the user did not choose. If it cannot be written to, that is a note and not an error."""


def default_log_dir(parent: str | os.PathLike[str] = "runs", prefix: str = "") -> DefaultDirectory:
    """A directory under `parent` that no other run has, named as `SummaryWriter` names its own. It is not created."""
    name = f"{prefix}{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
    return DefaultDirectory(f"{os.fspath(parent).rstrip('/')}/{name}")


def whole_model_scalars(record: StepRecord, findings: Sequence[Finding]) -> dict[str, float]:
    ratios = [stats.grad_norm_ratio for stats in record.layers.values() if stats.grad_norm_ratio is not None]
    scalars = {
        "alarms": sum(finding.is_alarm and finding.is_active for finding in findings),
        "grad_norm": record.grad_norm,
        "first_grad_norm_ratio": ratios[0] if ratios else None,
        "loss": record.loss,
    }
    return {f"initwatch/{name}": float(value) for name, value in scalars.items() if value is not None}


class Logbook:
    """Writes a run to its log. Only the constructor raises, and only for a wrong argument.

    When the log cannot be written, `note` is called once, perhaps by the constructor, and `is_intact` turns false.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None,
        writer: Any,
        start_step: int,
        note: Callable[[str], None],
        *,
        writes: bool,
    ) -> None:
        if log_dir is not None and writer is not None:
            raise ValueError("pass log_dir or writer, not both")
        if writer is not None:  # tensorboardX's name, then torch's
            log_dir = DefaultDirectory(getattr(writer, "logdir", None) or writer.get_logdir())
        log_dir = log_dir or default_log_dir()
        self.log_dir = str(os.fspath(log_dir)) if writes else None
        self.is_intact = True
        self._note = note
        self._events: EventWriter | None = None
        self._step = start_step
        self._verdict: tuple[list[Finding], list[str], bool] | None = None
        self._points = bytearray()
        self._opened_at = self._points_due = time.monotonic()
        if self.log_dir is None:
            return
        try:
            self._events = EventWriter(self.log_dir, writer, start_step=start_step)
        except (OSError, ValueError, ImportError) as error:  # the last two: fsspec does not know the URL's scheme
            if not isinstance(log_dir, DefaultDirectory) and getattr(error, "errno", None) not in DISK_IS_FULL:
                raise OSError(f"log_dir {self.log_dir!r} cannot be written to: {error}") from error
            self._lose(f"No logs can be written to {self.log_dir}", error)

    def add_point(self, point: StepPoint) -> None:
        """Keep a step's loss and learning rate. They are written with whatever is next, or within a few seconds."""
        if self._events is not None:
            self._step = point.step
            self._points += pack_point(point)
            if time.monotonic() >= self._points_due:
                self._write()

    def write_record(self, record: StepRecord, findings: Sequence[Finding]) -> dict[str, float]:
        """Write a recorded step, whichever layers it has, and return its whole-model scalars."""
        scalars = whole_model_scalars(record, findings)
        self._step = max(self._step, record.step)
        self._write(lambda events: events.write_step(record, scalars))
        return scalars

    def write_verdict(self, findings: Sequence[Finding], notes: Sequence[str], *, is_complete: bool) -> None:
        """Write all of the run's findings and notes, unless they are as last written."""
        verdict = (list(findings), list(notes), is_complete)
        if verdict != self._verdict:
            self._verdict = verdict
            self._write(lambda events: events.write_findings(findings, self._step, notes, is_complete=is_complete))

    def write_histograms(self, step: int, samples: Mapping[str, Any]) -> None:
        self._write(lambda events: events.write_histograms(step, samples))

    def close(self) -> None:
        self._write(EventWriter.close)
        self._events = None

    def _write(self, then: Callable[[EventWriter], None] | None = None) -> None:
        """Write the points that are waiting, and whatever `then` writes."""
        if (events := self._events) is None:
            return
        points, self._points, now = self._points, bytearray(), time.monotonic()
        interval = max(WRITE_POINTS_EVERY_SECONDS, (now - self._opened_at) * WRITE_POINTS_EVERY_SHARE_OF_RUN)
        self._points_due = now + interval
        try:
            if points:
                events.write_points(self._step, points)
            if then is not None:
                then(events)
        except OSError as error:
            events.abandon()
            self._lose(f"The logs in {self.log_dir} end here", error)

    def _lose(self, what: str, error: Exception) -> None:
        self._events, self.is_intact = None, False
        self._note(f"{what}, and training and diagnosis go on: {error}")
