"""The watcher's event file. A disk that fails costs the logs, never the training."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from initwatch.findings import Finding
from initwatch.records import StepRecord
from initwatch.tensorboard.writer import EventWriter


def whole_model_scalars(record: StepRecord, findings: Sequence[Finding]) -> dict[str, float]:
    ratios = [stats.grad_norm_ratio for stats in record.layers.values() if stats.grad_norm_ratio is not None]
    figures = {
        "alarms": sum(finding.is_alarm and finding.is_active for finding in findings),
        "grad_norm": record.grad_norm,
        "first_grad_norm_ratio": ratios[0] if ratios else None,
        "loss": record.loss,
    }
    return {f"initwatch/{name}": float(value) for name, value in figures.items() if value is not None}


class Logbook:
    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None,
        writer: Any,
        layer_names: Sequence[str],
        start_step: int,
        note: Callable[[str], None],
        *,
        writes: bool,
    ) -> None:
        if log_dir is not None and writer is not None:
            raise ValueError("pass log_dir or writer, not both")
        self._note = note
        self._notes_written = 0
        self._events = EventWriter(log_dir, writer, layer_names=layer_names, start_step=start_step) if writes else None
        self.log_dir = None if self._events is None else self._events.log_dir

    def write(
        self, record: StepRecord, findings: Sequence[Finding], notes: Sequence[str], *, findings_changed: bool
    ) -> dict[str, float]:
        """Returns the whole-model scalars."""
        scalars = whole_model_scalars(record, findings)
        with self._surviving():
            if self._events is not None:
                self._events.write_step(record, scalars)
                if findings_changed or len(notes) != self._notes_written:
                    self._notes_written = len(notes)
                    self._events.write_findings(findings, record.step, notes)
        return scalars

    def write_histograms(self, step: int, samples: Mapping[str, Any]) -> None:
        with self._surviving():
            if self._events is not None:
                self._events.write_histograms(step, samples)

    def close(self) -> None:
        with self._surviving():
            if self._events is not None:
                self._events.close()
        self._events = None

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            events, self._events = self._events, None
            self._note(f"The logs in {self.log_dir} end here, and training and diagnosis go on: {error}")
            with suppress(OSError):
                if events is not None:
                    events.close()
