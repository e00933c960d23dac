"""`watch()`: records flow in from the capture, through the rules, and out to the log and TensorBoard."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn

from initwatch.announce import announce, say
from initwatch.capture import distributed, process_hooks
from initwatch.capture.guard import Deliberate, Guard
from initwatch.capture.loop.optimizers import as_optimizers
from initwatch.capture.loop.planner import StepPlanner
from initwatch.capture.loop.recorder import Ending, Recorder
from initwatch.capture.loop.schedule import Schedule
from initwatch.capture.model import unsupported
from initwatch.capture.model.index import ModelIndex, Patterns, as_one_model
from initwatch.capture.model.unsupported import Unmeasurable
from initwatch.display.text import verdict
from initwatch.findings import SEVERITIES, Finding, Severity
from initwatch.logbook import Logbook
from initwatch.records import StepPoint, StepRecord
from initwatch.report import Report
from initwatch.rules.engine import Engine
from initwatch.rules.options import RulesOption, as_rules
from initwatch.wording import counted, printable

open_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


class TrainingStopped(Deliberate, RuntimeError):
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
    """Watches a training loop from the moment that it is made, until it is closed, its model is freed or Python exits.

    `model` may be a list or a dict of networks. A step ends when the optimizer has stepped, or each of a list of them;
    with none, each backward pass is a step. `every=None` records steps 0, 1, 2, 4 ... 32, every 50th up to 5,000, then
    every 500th.
    """

    muted = False
    """While it is true, nothing goes to the logger."""

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module],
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
        model_index = ModelIndex(as_one_model(model), include, exclude)
        planner = StepPlanner(Schedule(every), histograms=histograms)
        refusal = self._refusal(model, optimizer)
        optimizers = as_optimizers(optimizer) if refusal is None else []
        check_stop_on(stop_on)
        if isinstance(start_step, bool) or not isinstance(start_step, int) or start_step < 0:
            raise ValueError(f"start_step must be a whole number, 0 or more, not {start_step!r}")
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}")
        self.steps_seen = 0
        self._engine = Engine(as_rules(rules), is_fresh=start_step == 0, on_rule_error=self.note)
        self._stop_on, self._start_step = stop_on, start_step
        self._stop_for: Finding | None = None
        self._latest: StepRecord | None = None
        self._latest_detailed: StepRecord | None = None
        self._notes: list[str] = []
        self._closed, self._is_complete = False, True
        self._guard = Guard(self._fail)
        # Only the hooks on the model hold the recorder, so a watcher keeps no model alive.
        self._recorder: Callable[[], Recorder | None] = lambda: None
        self._logbook = self._open_logbook(log_dir, writer, start_step)
        open_watchers.add(self)

        def attach() -> None:
            if refusal is not None:
                raise refusal
            recorder = Recorder(model_index, optimizers, planner, self._ending(optimizers), self, self._guard)
            self._recorder = weakref.ref(recorder)
            self._finalizer = weakref.finalize(recorder, self.close)
            recorder.attach(start_step)

        self._guard.run(attach)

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
        return self._engine.findings

    def report(self) -> Report:
        """The latest recorded step's layers, with the findings that are still active."""
        active = [finding for finding in self.findings if finding.is_active]
        is_complete = self._is_complete and self._logbook.is_intact
        return Report.of(self._latest, self._latest_detailed, active, self._notes, is_complete=is_complete)

    def observe(self, *, loss: Tensor | float | None = None, batch: Any = None) -> None:
        """Before the step ends, show it the batch, or a loss to follow in place of the one that is differentiated."""
        if loss is not None and not isinstance(loss, Tensor | int | float):
            raise TypeError(f"loss must be a tensor or a number, not {type(loss).__name__}")
        self._with_recorder(lambda recorder: recorder.step.observe(loss, batch))

    def track(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a compiled function that calls the model and returns its output or the loss: hooks cannot enter it."""
        return self._with_recorder(lambda recorder: recorder.track(function)) or function

    def covers(self, module: nn.Module) -> bool:
        """Whether `module` is part of the model that is being watched."""
        return bool(self._with_recorder(lambda recorder: recorder.covers(module)))

    def close(self) -> None:
        """Judge the last steps, take every hook off and flush the logs. `findings` and `report()` still work."""
        if self._closed:
            return
        self._closed, self._stop_on = True, None
        self._with_recorder(lambda recorder: recorder.finish(lambda: sum(f.is_alarm for f in self.findings)))
        recorder, self._guard.is_open = self._recorder(), False
        if self._latest is None and not self._notes and not self.findings:
            skipped = f" The gradient scaler skipped all {recorder.skipped}." if recorder and recorder.skipped else ""
            self.note(f"No training step was seen, so nothing was checked.{skipped}")
        elif self.steps_seen:
            self._say(logging.INFO, self.summary())
        if recorder is not None:
            self._finalizer.detach()
            Guard(lambda error: None).run(recorder.detach)
        else:
            Guard(lambda error: None).run(process_hooks.unsubscribe, None)
        open_watchers.discard(self)
        self._write_verdict()
        self._logbook.close()

    def summary(self) -> str:
        """One line on what was seen."""
        course, seen = self._engine.history.course, f"watched {self.steps_seen:,} step{'s' * (self.steps_seen != 1)}"
        if course.count > 1:
            seen += f", in which the loss went from {course.first:.3g} to {course.latest:.3g}"
        return f"{seen}. {verdict(self.report())}"

    def __enter__(self) -> Watcher:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    # What the recorder calls.

    def on_training_call(self, args: Any, kwargs: Any) -> None:
        pass

    def on_point(self, point: StepPoint) -> None:
        self.steps_seen += 1
        self._logbook.add_point(point)

    def on_record(self, record: StepRecord) -> None:
        is_first = self._latest is None and bool(record.layers)
        news = self._engine.judge(record)
        if record.layers:
            self._latest = replace(record, dataflow=None, points=())
            self._latest_detailed = self._latest if record.detailed else self._latest_detailed
        for text in record.unseen:
            self.note(text, is_blind=True)
        findings = self.findings
        for finding in news if self._speaks() else ():
            announce(finding)
        if is_first and self.report().ok:
            self._say(logging.INFO, _all_clear(record, is_fresh=self._engine.history.is_fresh))
        if self._stop_on is not None:
            self._stop_for = first_reaching(findings, self._stop_on)
        if record.layers or record.origin is not None:
            self.on_scalars(self._logbook.write_record(record, findings), record.step)
        self._write_verdict()

    def on_scalars(self, scalars: dict[str, float], step: int) -> None:
        pass

    def on_samples(self, step: int, samples: dict[str, Any]) -> None:
        self._logbook.write_histograms(step, samples)

    def wants_dataflow(self, step: int, were_rewritten: Callable[[], object]) -> bool:
        return self._engine.wants_dataflow(step, were_rewritten)

    def after_step(self) -> None:
        if (finding := self._stop_for) is not None:
            self._stop_on = self._stop_for = None
            raise TrainingStopped(finding)

    def note(self, text: str, *, is_blind: bool = False) -> None:
        """Say once that something cannot be measured or kept. With `is_blind`, the run cannot be called sound."""
        self._is_complete &= not is_blind
        if text not in self._notes:
            self._notes.append(text)
            self._say(logging.WARNING, printable(text))
            if is_blind:
                self._write_verdict()

    def _open_logbook(self, log_dir: str | os.PathLike[str] | None, writer: Any, start_step: int) -> Logbook:
        return Logbook(log_dir, writer, start_step, self.note, writes=distributed.rank() == 0)

    def _refusal(self, model: object, optimizer: object) -> Unmeasurable | None:
        return unsupported.deepspeed(model, *(optimizer if isinstance(optimizer, list | tuple) else [optimizer]))

    def _ending(self, optimizers: Sequence[object]) -> Ending:
        return Ending.OPTIMIZERS if optimizers else Ending.BACKWARD

    def _with_recorder(self, action: Callable[[Recorder], Any]) -> Any:
        recorder = self._recorder()
        return None if recorder is None else self._guard.run(action, recorder)

    def _fail(self, error: Exception) -> None:
        is_expected, self._is_complete = isinstance(error, Unmeasurable), False
        reason = str(error) if is_expected else f"it hit a fault of its own, {error!r}"
        step = recorder.step.number if (recorder := self._recorder()) else self._start_step
        self._notes.append(f"Watching stopped at step {step}, and training goes on: {reason}.")
        if not is_expected or self._speaks():
            say(logging.WARNING, printable(self._notes[-1]), None if is_expected else error)
        self.muted = True
        self.close()

    def _write_verdict(self) -> None:
        self._logbook.write_verdict(self.findings, self._notes, is_complete=self._is_complete)

    def _say(self, level: int, text: str) -> None:
        if self._speaks():
            say(level, text)

    def _speaks(self) -> bool:
        """Rank 0 speaks for all, unless its watcher does not answer."""
        ranks = recorder.publisher.ranks if (recorder := self._recorder()) else None
        return not self.muted and (distributed.rank() == 0 if ranks is None else ranks.speaks)


watch = Watcher


def _all_clear(record: StepRecord, *, is_fresh: bool) -> str:
    checked = "the start is sound" if is_fresh else "resumed, so the weights are not judged as an initialisation"
    layers, replayed = counted(len(record.layers), "layer"), ", from an eager replay" * record.replayed
    return f"step {record.step}: {checked}. Checked activations and gradients of {layers}{replayed}."
