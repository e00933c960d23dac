"""`fix()` and `initialize()`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from initwatch.analysis.graph import Graph
from initwatch.capture.model.index import ModelIndex, Patterns
from initwatch.capture.replay.sandbox import forked_randomness, seed_generators
from initwatch.dataflow import DRAWN_ROLES
from initwatch.findings import Finding
from initwatch.planning.code import code_for
from initwatch.planning.plans import Plan
from initwatch.planning.schemes import SCHEMES, Schemes, Style
from initwatch.preflight import Preflight
from initwatch.records import StepRecord
from initwatch.repair.apply import Editor
from initwatch.repair.rescale import rescaled
from initwatch.repair.result import Repair
from initwatch.report import Report
from initwatch.rules.context import History
from initwatch.rules.options import RulesOption
from initwatch.rules.start.advice import planner_for

HOW: dict[str | None, str] = {
    "he": "with He initialisation",
    "xavier": "with Xavier initialisation",
    "orthogonal": "with orthogonal initialisation",
    "scale-residual": "by scaling down the residual branches",
    "reinitialize": "with new starting values",
    "reset-bias": "by resetting biases",
}
PROGRESS_DELAY = 3.0
MARGINS = {"vanishing": 0.03, "vanishing_adaptive": 0.03, "exploding_forward": 12.0, "exploding_backward": 30.0}
"""A repair that only just clears the alarms would train slowly, so the search goes on for one that meets these."""


def fix(
    model: nn.Module,
    run: Any,
    *,
    optimizer: Any = None,
    dry_run: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    rules: RulesOption = None,
) -> Repair:
    """Repair the initialisation in place, if and only if it is at fault.

    `run` is as for `check`. Trained and frozen weights are only changed where `include` names them.
    """
    preflight = Preflight(model, run, optimizer, include, exclude, rules, _is_replicated(model))
    return repair(preflight, dry_run=dry_run, may_redraw_trained=include is not None)


def initialize(
    model: nn.Module,
    run: Any,
    scheme: str = "auto",
    *,
    distribution: str = "normal",
    mode: str = "fan_in",
    include: Patterns = None,
    exclude: Patterns = None,
    rules: RulesOption = None,
) -> Repair:
    """Redraw every trainable matrix by `scheme`, with the gain of the activation that follows it."""
    choices = {"scheme": SCHEMES, "distribution": ("normal", "uniform"), "mode": ("fan_in", "fan_out")}
    for (argument, allowed), value in zip(choices.items(), (scheme, distribution, mode), strict=True):
        if value not in allowed:
            raise ValueError(f"{argument} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    preflight = Preflight(model, run, None, include, exclude, rules, _is_replicated(model))
    record = preflight.measure()
    assert record.dataflow is not None
    graph = Graph(record.dataflow)
    schemes = Schemes(graph, Style(scheme, distribution, mode))
    matrices = (w for w in graph.weights.values() if w.role in DRAWN_ROLES and w.trainable)
    edits = list(schemes.with_companions(schemes.edit(w) for w in matrices if w.layer in graph.selected))
    editor = Editor(preflight.model_index)
    try:
        with _common_stream(preflight):
            editor.apply(edits)
        after = preflight.judge(preflight.measure())
    except BaseException:
        editor.restore()
        raise
    message = f"Initialised {len(editor.changed)} tensors by the scheme {scheme!r}."
    return Repair(message, preflight.judge(record), after, editor.changed, (), code_for(edits), editor.restore)


def _is_replicated(model: object) -> bool:
    return isinstance(model, nn.Module) and any(isinstance(m, DistributedDataParallel) for m in model.modules())


@contextmanager
def _common_stream(preflight: Preflight) -> Iterator[None]:
    """Ranks are often seeded apart, and must still draw the same weights."""
    model = preflight.model_index.model
    if not (_is_replicated(model) or preflight.model_index.is_sharded()):
        yield
        return
    seed = preflight.agree(lambda: int(torch.randint(1 << 62, (), device="cpu")))
    with forked_randomness(model):
        seed_generators(model, seed)
        yield


def repair(preflight: Preflight, *, dry_run: bool, may_redraw_trained: bool) -> Repair:
    with tqdm(desc="initwatch: trying repairs", unit=" passes", delay=PROGRESS_DELAY, leave=False) as progress:
        return _Search(preflight, progress.update).run(dry_run=dry_run, may_redraw_trained=may_redraw_trained)


class _Search:
    def __init__(self, preflight: Preflight, on_pass: Callable[[], object]) -> None:
        self._preflight, self._on_pass = preflight, on_pass
        self._editor = Editor(preflight.model_index)
        self._record = self._measure()
        self._before = preflight.judge(self._record)
        with forked_randomness(preflight.model_index.model):
            self._seed = preflight.agree(lambda: int(torch.randint(1 << 62, (), device="cpu")))
        self._tried: set[tuple[Any, ...]] = set()

    def run(self, *, dry_run: bool, may_redraw_trained: bool) -> Repair:
        before = self._before
        fault = _init_fault(before)
        if fault is None or self._record.dataflow is None:
            return Repair(f"Changed nothing: {_why_not(before, self._preflight.model_index)}", before, before)
        rules = [r for f in (fault, *fault.consequences) for r in self._preflight.rules.active if r.name == f.rule]
        planner = planner_for(History(self._preflight.rules.limits, is_fresh=True).add(self._record), rules)
        try:
            found, is_safe = self._best(planner.plans(protect=True)), True
            if found is None:
                found, is_safe = self._best(planner.plans(protect=False)), may_redraw_trained
        except BaseException:
            self._editor.restore()
            raise
        if found is None:
            return Repair("Changed nothing: no repair that was tried cleared the alarm.", before, before)
        (plan, after), names = found, self._editor.changed
        code, count = code_for(plan.edits), f"{len(names)} tensor{'s' * (len(names) > 1)}"
        what = f"{count} {HOW.get(plan.action, 'with a new scale')}"
        if is_safe and not dry_run:
            return Repair(f"Repaired {what}.", before, after, names, (), code, self._editor.restore)
        self._editor.restore()
        reason = (
            "this is a dry run"
            if is_safe
            else "it would redraw trained or frozen weights; fix(include=...) allows that"
        )
        return Repair(f"Changed nothing, as {reason}. The code would repair {what}.", before, after, (), names, code)

    def _best(self, plans: Iterator[Plan]) -> tuple[Plan, Report] | None:
        """Leaves the model holding the plan that it returns, or as it was."""
        passable: tuple[Plan, Report] | None = None
        for plan in self._with_rescaled(plans):
            if plan.edits in self._tried:
                continue
            self._tried.add(plan.edits)
            self._hold(plan)
            record = self._measure()
            if _is_sound(report := self._preflight.judge(record), self._before):
                if plan.is_targeted or _init_fault(self._preflight.judge(record, MARGINS)) is None:
                    return plan, report
                passable = passable or (plan, report)
        self._editor.restore()
        if passable is not None:
            self._hold(passable[0])
        return passable

    def _with_rescaled(self, plans: Iterator[Plan]) -> Iterator[Plan]:
        drawn = list(plans)
        yield from drawn
        preflight = self._preflight
        if self._record.dataflow is not None and not preflight.model_index.is_sharded():
            for plan in drawn[:2]:
                self._hold(plan)
                level = partial(rescaled, preflight, Graph(self._record.dataflow), plan)
                yield replace(preflight.agree(level), is_targeted=False)

    def _hold(self, plan: Plan) -> None:
        self._editor.restore()
        # A seed of its own makes the draw repeatable and the same on every rank, and leaves the run's stream alone.
        model = self._preflight.model_index.model
        with forked_randomness(model):
            seed_generators(model, self._seed)
            self._editor.apply(plan.edits)

    def _measure(self) -> StepRecord:
        record = self._preflight.measure()
        self._on_pass()
        return record


def _init_fault(report: Report) -> Finding | None:
    return next((finding for finding in report.findings if finding.is_alarm and finding.cause == "init"), None)


def _is_sound(report: Report, before: Report) -> bool:
    """Faults of another kind may remain, but no new one may appear."""
    others = {f.rule for f in before.findings if f.cause not in ("init", "unknown")}
    return bool(report.layers) and all(f.rule in others and f.cause != "init" for f in report.findings if f.is_alarm)


def _why_not(report: Report, model_index: ModelIndex) -> str:
    alarm = next((finding for finding in report.findings if finding.is_alarm), None)
    if alarm is None:
        is_whole = len(model_index.selected) == len(model_index.modules)
        return "the initialisation is sound." if is_whole else "no fault shows in the selected layers."
    return f"the cause is {alarm.cause}, not the initialisation. {alarm.message}"
