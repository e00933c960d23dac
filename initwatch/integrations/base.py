"""What the callbacks share: their options, and a watcher that lasts for one fit."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from initwatch.announce import say
from initwatch.capture import distributed
from initwatch.capture.loop.schedule import Schedule
from initwatch.capture.model.unsupported import Unmeasurable
from initwatch.findings import Finding, Severity
from initwatch.integrations.spawn import Address
from initwatch.integrations.trackers import Trackers
from initwatch.integrations.trainer_watcher import TrainerWatcher
from initwatch.preflight import Preflight
from initwatch.repair.result import Repair
from initwatch.repair.search import repair
from initwatch.report import Report
from initwatch.rules.options import RulesOption, as_rules
from initwatch.watcher import check_stop_on, first_reaching
from initwatch.wording import printable

STATE_VERSION = 2
"""Findings of version 1 have no source."""


class WatchesTrainer:
    """The options are those of `watch`. `stop_on` ends the fit cleanly, and `fix` repairs a bad start."""

    def __init__(
        self,
        *,
        log_dir: str | os.PathLike[str] | None = None,
        writer: Any = None,
        every: int | None = None,
        histograms: bool = False,
        stop_on: Severity | None = None,
        fix: bool = False,
        include: str | list[str] | None = None,
        exclude: str | list[str] | None = None,
        rules: RulesOption = None,
    ) -> None:
        Schedule(every)
        check_stop_on(stop_on)
        self.repair: Repair | None = None
        """What `fix=True` did in the latest fit."""
        self._destination = (
            {"log_dir": log_dir, "writer": writer} if log_dir is not None or writer is not None else None
        )
        self._selection: dict[str, Any] = {"include": include, "exclude": exclude, "rules": as_rules(rules)}
        self._every, self._histograms, self._stop_on, self._fix = every, histograms, stop_on, fix
        self._watcher: TrainerWatcher | None = None
        self._findings: list[Finding] = []
        self._report = Report()
        self._trackers = Trackers()
        self._address = Address(self)

    @property
    def findings(self) -> list[Finding]:
        """All of this run's so far, root cause first."""
        return self._findings if self._watcher is None else self._watcher.findings

    def report(self) -> Report:
        return self._report if self._watcher is None else self._watcher.report()

    def _attach(
        self,
        model: nn.Module,
        optimizers: Any,
        step: int,
        destination: dict[str, Any],
        refusal: Unmeasurable | None,
        before_call: Callable[[Any, Any], None] | None = None,
        pass_on_scalars: Callable[[dict[str, float], int], None] | None = None,
    ) -> TrainerWatcher:
        self._detach()
        self.repair = None
        self._watcher = TrainerWatcher(
            model,
            optimizers,
            refusal=refusal,
            earlier_findings=self._findings if step else [],
            before_call=before_call,
            pass_on_scalars=pass_on_scalars,
            every=self._every,
            histograms=self._histograms,
            start_step=step,
            **(self._destination or destination),
            **self._selection,
        )
        return self._watcher

    def _detach(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            watcher.close()
            self._findings, self._report = watcher.findings, watcher.report()
            self._trackers.update(watcher)
        self._trackers = Trackers()  # their clients cannot be pickled with the callback

    def _end_step(self, step: int) -> bool:
        """Says whether this rank has a reason to stop."""
        if self._watcher is not None:
            self._watcher.end_batch(step)
            self._trackers.update(self._watcher)
        return self._stop_on is not None and first_reaching(self.findings, self._stop_on) is not None

    def _wants_repair(self, step: int) -> bool:
        return self._fix and step == 0 and self._watcher is not None and not self._watcher.closed

    def _repair(self, model: nn.Module, run: Any, optimizers: Any) -> None:
        try:
            preflight = Preflight(model, run, optimizers, **self._selection, together=distributed.is_distributed())
            self.repair = repair(preflight, dry_run=False, may_redraw_trained=False)
        except Exception as error:
            say(logging.WARNING, f"fix=True could not run, and training goes on unchanged: {error!r}", error)
            return
        if self.repair.code and distributed.rank() == 0:
            fault = next(finding for finding in self.repair.before.findings if finding.cause == "init")
            say(
                logging.WARNING, f"{printable(fault.message)}\n{printable(self.repair.message)}\n\n{self.repair.code}\n"
            )

    def _state(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "findings": [finding.to_dict() for finding in self.findings]}

    def _load_state(self, state: Mapping[str, Any]) -> None:
        if state["version"] > STATE_VERSION:
            say(logging.WARNING, "The checkpoint's findings come from a newer initwatch, and are left out.")
        else:
            self._findings = [Finding.from_dict(finding) for finding in state["findings"]]
