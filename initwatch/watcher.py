"""`watch()`: records flow in from the capture, through the rules, and out to the log and TensorBoard."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn

from initwatch.announce import announce, say
from initwatch.capture import distributed
from initwatch.capture.loop.optimizers import as_optimizers
from initwatch.capture.loop.recorder import Recorder
from initwatch.capture.loop.schedule import Schedule
from initwatch.capture.model.index import ModelIndex, Patterns
from initwatch.capture.model.unsupported import Unmeasurable
from initwatch.display.text import printable
from initwatch.findings import SEVERITIES, Finding, Severity
from initwatch.logbook import Logbook
from initwatch.records import StepRecord
from initwatch.report import Report
from initwatch.rules.engine import Engine
from initwatch.rules.options import RulesOption, as_rules


class TrainingStopped(RuntimeError):
    """Raised from the training loop when a finding reaches `stop_on`."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding


def check_stop_on(stop_on: str | None) -> None:
    if stop_on is not None and stop_on not in SEVERITIES:
        raise ValueError(f"stop_on must be None or one of {', '.join(map(repr, SEVERITIES))}, not {stop_on!r}")


def first_reaching(findings: list[Finding], severity: Severity) -> Finding | None:
    grave = SEVERITIES[SEVERITIES.index(severity) :]
    return next((finding for finding in findings if finding.is_active and finding.severity in grave), None)


class Watcher:
    """Watches a training loop from the moment that it is made. Use it as a context manager, or call `close()`.

    A step ends when the optimizer has stepped, or each of a list of them; with none, each backward pass is a step.
    `every=None` records steps 0, 1, 2, 4 ... 32, every 50th up to 5,000, then every 500th.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any = None,
        *,
        log_dir: str | os.PathLike[str] | None = None,
        writer: Any = None,
        every: int | None = None,
        start_step: int = 0,
        scaler: torch.amp.GradScaler | None = None,
        histograms: bool = False,
        stop_on: Severity | None = None,
        include: Patterns = None,
        exclude: Patterns = None,
        rules: RulesOption = None,
    ) -> None:
        is_deepspeed = any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__)
        model_index, schedule = ModelIndex(model, include, exclude), Schedule(every)
        optimizers = [] if is_deepspeed else as_optimizers(optimizer)  # its own are not torch's
        check_stop_on(stop_on)
        if isinstance(start_step, bool) or not isinstance(start_step, int) or start_step < 0:
            raise ValueError(f"start_step must be a whole number, 0 or more, not {start_step!r}")
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}")
        self.engine = Engine(as_rules(rules), is_fresh=start_step == 0, on_rule_error=self.note)
        self.on_scalars: Callable[[dict[str, float], int], None] | None = None
        """A callback's way to pass the whole-model figures on to other loggers."""
        self._stop_on = stop_on
        self._stop_for: Finding | None = None
        self._latest: StepRecord | None = None
        self._latest_detailed: StepRecord | None = None
        self._notes: list[str] = []
        self._closed = False
        self._has_stopped = False
        self._logbook = Logbook(log_dir, writer, start_step, self.note, writes=distributed.rank() == 0)
        self.recorder = Recorder(model_index, optimizers, scaler, schedule, start_step, self, histograms=histograms)
        self.recorder.start()
        if is_deepspeed:
            self.fail(Unmeasurable("DeepSpeed"))

    @property
    def log_dir(self) -> str | None:
        """Where the event file is; None on the ranks that do not write."""
        return self._logbook.log_dir

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def findings(self) -> list[Finding]:
        """All so far, cleared ones included, root cause first."""
        return self.engine.findings

    def report(self) -> Report:
        """The latest recorded step's layers, with the findings that are still active."""
        active = [finding for finding in self.findings if finding.is_active]
        is_complete = self._logbook.is_intact and not self._has_stopped
        return Report.of(self._latest, self._latest_detailed, active, self._notes, is_complete=is_complete)

    def observe(self, *, loss: Tensor | float | None = None, batch: Any = None) -> None:
        """Show it what hooks cannot see. Call it before the step ends, which is before `optimizer.step()`."""
        if loss is not None and not isinstance(loss, Tensor | int | float):
            raise TypeError(f"loss must be a tensor or a number, not {type(loss).__name__}")
        if not self._closed:
            self.recorder.step.observe(loss, batch)

    def track(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a compiled function that calls the model and returns its output or the loss: hooks cannot enter it."""
        return function if self._closed else self.recorder.placement.track(function)

    def close(self) -> None:
        """Take every hook off and flush the logs. `findings` and `report()` still work."""
        if self._closed:
            return
        self._closed = True
        self.recorder.detach()
        if self._latest is None and not self._notes and not self.findings:
            skipped = f" The gradient scaler skipped all {self.recorder.skipped}." * bool(self.recorder.skipped)
            self.note(f"No training step was seen, so nothing was checked.{skipped}")
        self._logbook.write_verdict(self.findings, self._notes, is_complete=not self._has_stopped)
        self._logbook.close()

    def __enter__(self) -> Watcher:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    # What the recorder calls.

    def on_record(self, record: StepRecord) -> None:
        is_first = self._latest is None and bool(record.layers)
        news = self.engine.judge(record)
        if record.layers:
            self._latest = replace(record, dataflow=None)
            self._latest_detailed = self._latest if record.detailed else self._latest_detailed
        findings = self.findings
        if self._speaks():
            for finding in news:
                announce(finding)
            if is_first and not any(finding.is_alarm and finding.is_active for finding in findings):
                say(logging.INFO, _all_clear(record, is_fresh=self.engine.history.is_fresh))
        if self._stop_on is not None:
            self._stop_for = first_reaching(findings, self._stop_on)
        scalars = self._logbook.write_record(record, findings)
        self._logbook.write_verdict(findings, self._notes, is_complete=True)
        if self.on_scalars is not None:
            self.on_scalars(scalars, record.step)

    def on_samples(self, step: int, samples: dict[str, Any]) -> None:
        self._logbook.write_histograms(step, samples)

    def wants_dataflow(self) -> bool:
        return self.engine.wants_dataflow

    def after_step(self) -> None:
        finding, self._stop_for = self._stop_for, None
        if finding is not None:
            self._stop_on = None
            raise TrainingStopped(finding)

    def note(self, text: str) -> None:
        """Say once that something cannot be measured or kept."""
        if text not in self._notes:
            self._notes.append(text)
            if self._speaks():
                say(logging.WARNING, printable(text))

    def fail(self, error: Exception) -> None:
        if self._closed:
            return
        self._has_stopped = True
        expected = isinstance(error, Unmeasurable)
        reason = str(error) if expected else f"it hit a fault of its own, {error!r}"
        self._notes.append(f"Watching stopped at step {self.recorder.step.number}, and training goes on: {reason}.")
        if not expected or self._speaks():
            say(logging.WARNING, printable(self._notes[-1]), None if expected else error)
        self.close()

    def _speaks(self) -> bool:
        return not hasattr(self, "recorder") or self.recorder.ranks is None or self.recorder.ranks.speaks


watch = Watcher


def _all_clear(record: StepRecord, *, is_fresh: bool) -> str:
    checked = "the start is sound" if is_fresh else "resumed, so the weights are not judged as an initialisation"
    replayed = ", from an eager replay" * record.replayed
    return f"step {record.step}: {checked}. Checked activations and gradients of {len(record.layers)} layers{replayed}."
