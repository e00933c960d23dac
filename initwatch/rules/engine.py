"""Runs the rules over a run's records, and keeps one finding for each fault."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from initwatch.findings import SEVERITIES, Finding
from initwatch.records import StepRecord
from initwatch.rules.advice import advice_for_init
from initwatch.rules.catalogue import Rule
from initwatch.rules.options import Rules
from initwatch.rules.situation import Pulse, Situation, pulse_of
from initwatch.rules.thresholds import SETTLING_RECORDS

OPENING_PULSES, RECENT_PULSES = 8, 6


@dataclass
class _Fault:
    finding: Finding
    firing: set[Rule] = field(default_factory=set)
    """Its own rule and those of its consequences, while they still fire."""
    rules: set[Rule] = field(default_factory=set)


class Engine:
    def __init__(
        self,
        rules: Rules,
        *,
        is_fresh: bool,
        thresholds: Mapping[str, Any] | None = None,
        on_rule_error: Callable[[str], None] | None = None,
    ) -> None:
        self.is_fresh = is_fresh
        self._rules, self._limits = list(rules.active), replace(rules.limits, **(thresholds or {}))
        self._on_rule_error = on_rule_error
        self._faults: list[_Fault] = []
        self._first: StepRecord | None = None
        self._opening: list[Pulse] = []
        self._recent: deque[Pulse] = deque(maxlen=RECENT_PULSES)
        self._peak_update = self._peak_ratio = 0.0
        self._lowest_loss: float | None = None

    @property
    def findings(self) -> list[Finding]:
        """Alarms before notes, and the earliest first: a later fault may follow from it, never the reverse."""
        return sorted((fault.finding for fault in self._faults), key=lambda finding: not finding.is_alarm)

    @property
    def wants_dataflow(self) -> bool:
        """An alarm about the start can only be cleared by tracing again."""
        return any(rule.when in ("init", "dataflow") for fault in self._faults for rule in fault.firing)

    def remember(self, findings: list[Finding]) -> None:
        """Take over a checkpoint's findings. Those still active clear if their rule is found not to fire."""
        for finding in findings:
            names = {finding.rule, *(consequence.rule for consequence in finding.consequences)}
            rules = {rule for rule in self._rules if rule.name in names}
            self._faults.append(_Fault(finding, set(rules) if finding.is_active else set(), rules))

    def judge(self, record: StepRecord) -> list[Finding]:
        """Returns what is news: new findings, those that have cleared, and errors that follow from known faults."""
        situation = self._situation(record)
        is_first = situation.first is situation.record
        fired: dict[Rule, Finding] = {}
        for rule in [rule for rule in self._rules if self._applies(rule, situation)]:
            finding = self._run(rule, situation)
            known = next((fault for fault in self._faults if rule in fault.firing), None)
            if finding is None and known is not None:
                known.firing.discard(rule)
            elif finding is not None and known is None and (is_first or rule.when not in ("init", "dataflow")):
                page = None if rule.when == "own" else f"docs/rules/{rule.name}.md"
                fired[rule] = replace(finding, step=record.step, page=page)
        fresh: list[_Fault] = []
        errors = [error for rule, finding in fired.items() if (error := self._file(rule, finding, fresh))]
        for fault in fresh:
            if fault.finding.cause == "init" and not fault.finding.advice and situation.record.dataflow is not None:
                symptoms = {rule.name for rule in fault.rules}
                fault.finding = replace(
                    fault.finding, advice=advice_for_init(situation, symptoms, fault.finding.layers)
                )
        cleared = [fault for fault in self._faults if fault.finding.is_active and not fault.firing]
        for fault in cleared:
            fault.finding = replace(fault.finding, cleared_step=record.step)
        return [fault.finding for fault in fresh] + errors + [fault.finding for fault in cleared]

    def _situation(self, record: StepRecord) -> Situation:
        if self._first is None:
            self._first = record
        elif record.dataflow is not None and self._first.dataflow is not None:
            # What has been trained since the start is still the start's responsibility.
            then = self._first.dataflow.weights
            weights = {n: replace(w, trained=then.get(n, w).trained) for n, w in record.dataflow.weights.items()}
            record = replace(record, dataflow=replace(record.dataflow, weights=weights))
        if record.detailed:
            pulse = pulse_of(record, self._first.dataflow.graph if self._first.dataflow else None)
            self._recent.append(pulse)
            self._opening += [pulse][: OPENING_PULSES - len(self._opening)]
            self._peak_update = max(self._peak_update, pulse.update or 0.0)
            self._peak_ratio = max(self._peak_ratio, pulse.largest_update_ratio or 0.0)
            if pulse.loss is not None and len(self._recent) > SETTLING_RECORDS:
                self._lowest_loss = min(pulse.loss, pulse.loss if self._lowest_loss is None else self._lowest_loss)
        history = self._opening, list(self._recent), self._peak_update, self._peak_ratio, self._lowest_loss
        return Situation(record, self._first, self._limits, self.is_fresh, *history)

    def _applies(self, rule: Rule, situation: Situation) -> bool:
        record = situation.record
        if rule.when in ("init", "dataflow"):
            follows_up = any(rule in fault.firing for fault in self._faults) and record.origin is None
            starts = situation.first is record and (situation.is_fresh or rule.when == "dataflow")
            return record.dataflow is not None and (starts or follows_up)
        if rule.when == "later":
            return record.detailed and situation.first is not record and record.origin is None
        return bool(record.layers) if rule.when == "own" else rule.when == "always" or record.detailed

    def _run(self, rule: Rule, situation: Situation) -> Finding | None:
        try:
            finding = rule.check(situation)
            if finding is not None and not isinstance(finding, Finding):
                raise TypeError(f"a rule must return a Finding or None, not {type(finding).__name__}")
        except Exception as error:
            if rule.when != "own" or self._on_rule_error is None:
                raise
            self._rules.remove(rule)
            self._on_rule_error(f"The rule {rule.name} raised {error!r} and was switched off.")
            return None
        return finding

    def _file(self, rule: Rule, finding: Finding, fresh: list[_Fault]) -> Finding | None:
        """Put a finding under the fault that accounts for it. Returns it if it is an error that must be told apart."""
        active = (fault for fault in self._faults if fault.finding.is_active and fault.finding.is_alarm)
        fault = next((fault for fault in active if _accounts_for(fault.finding, rule, finding)), None)
        if fault is None:
            again = (f for f in self._faults if rule in f.rules and _is_same(f.finding, finding))
            fault = next(again, None)
        if fault is None:
            fresh.append(_Fault(finding, {rule}, {rule}))
            self._faults.append(fresh[-1])
            return None
        is_new = all(known.name != rule.name for known in fault.rules)
        fault.rules.add(rule)
        fault.firing.add(rule)
        leader = replace(fault.finding, cleared_step=None)
        if is_new:
            finding = replace(finding, cause=leader.cause, advice=())
            severity = max(leader.severity, finding.severity, key=SEVERITIES.index)
            leader = replace(leader, severity=severity, consequences=(*leader.consequences, finding))
        fault.finding = leader
        return finding if is_new and finding.rule == "non-finite" and fault not in fresh else None


def _accounts_for(leader: Finding, rule: Rule, finding: Finding) -> bool:
    if rule.when == "own":
        return False
    if rule.is_symptom or (leader.rule, finding.rule) == ("non-finite", "precision"):
        return True
    return finding.cause == leader.cause == "init"


def _is_same(old: Finding, new: Finding) -> bool:
    """A fault that comes and goes is reopened, not announced each time."""
    return (old.rule, old.cause, old.severity) == (new.rule, new.cause, new.severity)
