"""`fix()`: look for the smallest change that clears the alarm and trains better."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn
from tqdm import tqdm

from initwatch.analysis.training import possibly_trained
from initwatch.capture.model.index import Patterns
from initwatch.findings import Finding
from initwatch.planning.code import code_for
from initwatch.planning.plans import Plan, Planner
from initwatch.preflight import Preflight
from initwatch.records import StepRecord
from initwatch.repair import explain
from initwatch.repair.apply import Editor, common_seed, is_replicated
from initwatch.repair.proof import Outcome, Proof
from initwatch.repair.rescale import rescaled
from initwatch.repair.result import Repair
from initwatch.report import Report
from initwatch.rules.context import History
from initwatch.rules.engine import completed
from initwatch.rules.options import RulesOption
from initwatch.rules.start.advice import planner_for

PROGRESS_DELAY = 3.0
MARGINS = {"vanishing": 0.03, "vanishing_adaptive": 0.03, "exploding_forward": 12.0, "exploding_backward": 30.0}
"""A repair that only just clears the alarms would train slowly, so candidates that meet these come first."""
PLANS_TO_RESCALE = 2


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
    """Repair the initialisation in place, if it is at fault and a repaired copy trains clearly better.

    `run` is as for `check`. With an example input there is no loss to train on, so the repair is unproven. Trained and
    frozen weights are only changed where `include` names them.
    """
    preflight = Preflight(model, run, optimizer, include, exclude, rules, is_replicated(model))
    return repair(preflight, dry_run=dry_run, may_redraw_trained=include is not None)


def repair(preflight: Preflight, *, dry_run: bool, may_redraw_trained: bool) -> Repair:
    with tqdm(
        desc="initwatch: testing repairs", unit=" steps", delay=PROGRESS_DELAY, mininterval=1, leave=False
    ) as progress:
        return _Search(preflight, progress.update).run(dry_run=dry_run, may_redraw_trained=may_redraw_trained)


@dataclass(frozen=True)
class _Tested:
    plan: Plan
    report: Report
    outcome: Outcome


class _Search:
    """Between its steps the model is as the user gave it."""

    def __init__(self, preflight: Preflight, on_pass: Callable[[], object]) -> None:
        self._preflight, self._on_pass = preflight, on_pass
        self._editor = Editor(preflight)
        record = self._measure()
        self._before = preflight.judge(record)
        self._context = History(preflight.rules.limits, is_fresh=True).add(record)
        self._seed = common_seed(preflight, draws=False)
        self._tried: set[tuple[Any, ...]] = set()
        self._rescaled: set[tuple[Any, ...]] = set()
        self._rejected: list[Outcome] = []
        self._proof = None
        if record.loss is not None and preflight.has_loss and record.dataflow is not None:
            self._proof = Proof(preflight, self._context, self._holding, on_pass)

    def run(self, *, dry_run: bool, may_redraw_trained: bool) -> Repair:
        before, is_allowed = self._before, True
        if self._context.record.dataflow is None:
            return explain.unseen(before)
        if (fault := _init_fault(before)) is None:
            before, found = self._convict_a_suspect()
            if found is None:
                return Repair(explain.no_fault(before, self._preflight.model_index), before, before)
        else:
            names = [finding.rule for finding in (fault, *fault.consequences)]
            rules = [
                r for name in names for r in self._preflight.rules.active if r.name == name and r.when != "suspect"
            ]
            planner = planner_for(self._context, rules)
            found, is_allowed = self._repair(planner, fault, may_redraw_trained)
            if found is None:
                is_whole = explain.is_whole(self._preflight.model_index) and not (self._proof and self._proof.is_spent)
                return explain.failure(
                    before,
                    fault,
                    self._rejected,
                    tried_every_scale=planner.is_about_scale and is_whole and bool(self._tried),
                )
        return self._result(before, found, applies=is_allowed and not dry_run, is_allowed=is_allowed)

    def _repair(self, planner: Planner, fault: Finding, may_redraw_trained: bool) -> tuple[_Tested | None, bool]:
        """The first candidate that passes, and whether it may be applied."""
        weights = self._context.graph.weights.values()
        doubtful = possibly_trained(weights)
        patterned = {weight.name for weight in weights if weight.is_patterned}
        # With a loss, training guards the weights that are too small to tell, and a pattern that is itself the fault.
        bystanders = {weight.name for weight in weights if weight.is_patterned and weight.layer not in fault.layers}
        for spared in (patterned, bystanders) if self._proof else (patterned | doubtful,):
            found = self._first_to_pass(planner.plans(protect=True, spared=spared))
            if found is not None:
                is_guess = found.outcome.verdict == "untested" and _touches(found.plan, patterned | doubtful)
                return found, may_redraw_trained or not is_guess
        return self._first_to_pass(planner.plans(protect=False)), may_redraw_trained

    def _convict_a_suspect(self) -> tuple[Report, _Tested | None]:
        """Try the starts that one batch cannot convict: a stall of the untouched copy is the missing evidence."""
        before = self._before
        if self._proof is None or any(finding.is_alarm for finding in before.findings):
            return before, None
        for rule in sorted(self._preflight.rules.active, key=lambda rule: rule.rank):
            if rule.when == "suspect" and rule.remedy and (finding := rule.check(self._context)):
                plans = planner_for(self._context, [rule]).plans(protect=True)
                for plan, report, loss in self._sound(list(plans)[:1]):
                    if outcome := self._proof.convict(plan, loss):
                        findings = [completed(finding, rule, 0), *before.findings]
                        return replace(before, findings=findings), _Tested(plan, report, outcome)
        return before, None

    def _first_to_pass(self, plans: Iterator[Plan]) -> _Tested | None:
        for plan, report, loss in self._sound(self._with_rescaled(list(plans))):
            if self._proof is None:
                return _Tested(plan, report, Outcome("untested", reason="run gives no loss to train on"))
            outcome = self._proof.test(plan, loss)
            if outcome.verdict in ("better", "no-worse", "untested"):
                return _Tested(plan, report, outcome)
            self._rejected += [outcome] * (outcome.verdict != "out-of-time")
        return None

    def _sound(self, plans: Iterable[Plan]) -> Iterator[tuple[Plan, Report, float]]:
        """The plans that clear the alarm, with their first loss. Those that only just clear it come last."""
        marginal = []
        for plan in plans:
            if plan.edits in self._tried or (self._proof and self._proof.is_spent):
                continue
            self._tried.add(plan.edits)
            with self._holding(plan):
                record = self._measure()
            if _is_sound(report := self._preflight.judge(record), self._before):
                candidate = plan, report, record.loss or 0.0
                if plan.is_targeted or _init_fault(self._preflight.judge(record, MARGINS)) is None:
                    yield candidate
                else:
                    marginal.append(candidate)
        yield from (candidate for candidate in marginal if not (self._proof and self._proof.is_spent))

    def _with_rescaled(self, plans: list[Plan]) -> Iterator[Plan]:
        yield from plans
        preflight = self._preflight
        for plan in plans[:PLANS_TO_RESCALE] if not preflight.model_index.is_sharded() else ():
            if plan.edits not in self._rescaled and not (self._proof and self._proof.is_spent):
                self._rescaled.add(plan.edits)
                with self._holding(plan):
                    level = partial(rescaled, preflight, self._context.graph, plan)
                    levelled = preflight.agree(level)
                yield replace(levelled, is_targeted=False)

    def _result(self, before: Report, found: _Tested, *, applies: bool, is_allowed: bool) -> Repair:
        plan, outcome = found.plan, found.outcome
        names = self._editor.in_model_order(edit.name for edit in plan.edits)
        message = explain.success(plan, outcome, applies=applies, is_allowed=is_allowed)
        result = Repair(message, before, found.report, code=code_for(plan.edits), curves=explain.curves(outcome))
        result = replace(result, is_proven=outcome.verdict == "better")
        if not applies:
            return replace(result, proposed=names)
        self._editor.apply(plan.edits, self._seed)
        return replace(result, changed=names, _restore=self._editor.restore)

    @contextmanager
    def _holding(self, plan: Plan) -> Iterator[None]:
        self._editor.apply(plan.edits, self._seed)
        try:
            yield
        finally:
            self._editor.restore()

    def _measure(self) -> StepRecord:
        record = self._preflight.measure()
        self._on_pass()
        return record


def _touches(plan: Plan, names: Collection[str]) -> bool:
    return any(edit.name in names and not edit.is_lossless for edit in plan.edits)


def _init_fault(report: Report) -> Finding | None:
    return next((finding for finding in report.findings if finding.is_alarm and finding.cause == "init"), None)


def _is_sound(report: Report, before: Report) -> bool:
    """Faults of another kind may remain, but no new one may appear."""
    others = {f.rule for f in before.findings if f.cause not in ("init", "unknown")}
    return bool(report.layers) and all(f.rule in others and f.cause != "init" for f in report.findings if f.is_alarm)
