"""Runs the rules over a run's records, and keeps one finding for each fault."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from initwatch.findings import SEVERITIES, Finding
from initwatch.records import StepRecord
from initwatch.rules.context import History, RuleContext
from initwatch.rules.options import Rules
from initwatch.rules.rate_advice import with_rate
from initwatch.rules.rule import Outcome, Rule
from initwatch.rules.start.advice import advice_for_init

NEEDS_DATAFLOW = ("start", "traced")
RETRACE_STEPS, RETRACE_GROWTH, RETRACE_AFTER_FALL = 100, 10, 0.3


@dataclass(eq=False)
class _Fault:
    """A root cause, with the rules that found it and its consequences."""

    finding: Finding
    rules: list[Rule]
    firing: set[Rule] = field(default_factory=set)
    """Those of `rules` that still fire."""

    def leads_to(self, outcome: Outcome | None) -> bool:
        is_alarm = self.finding.is_active and self.finding.is_alarm
        return is_alarm and any(outcome in rule.leads_to for rule in self.rules)


class Engine:
    """Judges records in order, and remembers what it has found."""

    def __init__(
        self,
        rules: Rules,
        *,
        is_fresh: bool,
        thresholds: Mapping[str, Any] | None = None,
        on_rule_error: Callable[[str], None] | None = None,
    ) -> None:
        self.history = History(replace(rules.limits, **(thresholds or {})), is_fresh)
        self._rules = sorted(rules.active, key=lambda rule: rule.rank)
        self._suspects = [rule for rule in self._rules if rule.when == "suspect"]
        self._on_rule_error = on_rule_error
        self._faults: list[_Fault] = []
        self._traced = (0, 0, 0.0)
        """The first traced step, the latest, and the loss then."""

    @property
    def findings(self) -> list[Finding]:
        """Alarms before notes, and the earliest first: a later fault may follow from it, never the reverse."""
        return sorted((fault.finding for fault in self._faults), key=lambda finding: not finding.is_alarm)

    def wants_dataflow(self, step: int, were_rewritten: Callable[[], object]) -> bool:
        """Whether to trace `step`. Only a trace can clear an alarm about the start, but traces are dear.

        So there is one when the weights were rewritten, when the loss has fallen, and at ever longer intervals.
        """
        if not self._awaiting_dataflow():
            return False
        (first, last, loss), course = self._traced, self.history.course
        has_fallen = course.is_measure and loss - course.level > RETRACE_AFTER_FALL * abs(loss)
        return (
            has_fallen or step - first >= max(RETRACE_GROWTH * (last - first), RETRACE_STEPS) or bool(were_rewritten())
        )

    def remember(self, findings: list[Finding]) -> None:
        """Take over a checkpoint's findings. Those still active clear if their rule is found not to fire."""
        for finding in findings:
            names = {finding.rule, *(consequence.rule for consequence in finding.consequences)}
            rules = [rule for rule in self._rules if rule.name in names]
            self._faults.append(_Fault(finding, rules, set(rules) if finding.is_active else set()))

    def judge(self, record: StepRecord) -> list[Finding]:
        """Returns what is news: findings that are new, have cleared or have become graver."""
        context = self.history.add(record)
        if record.dataflow is not None:
            self._traced = context.first.step, record.step, context.course.level
        before = {fault: fault.finding for fault in self._faults}
        fired = self._fire(self._due(context), context)
        unexplained = {rule.symptom_of for rule, finding in fired.items() if finding.is_alarm} - {None}
        unexplained = {outcome for outcome in unexplained if not any(f.leads_to(outcome) for f in self._faults)}
        suspects = [rule for rule in self._suspects if not unexplained.isdisjoint(rule.leads_to)]
        if suspects and not any(rule.symptom_of is None and finding.is_alarm for rule, finding in fired.items()):
            fired |= list(self._fire(suspects, context).items())[:1]
        alarms = {rule.name for rule, finding in fired.items() if finding.is_alarm}
        misleading = [rule for rule in self._suspects if not alarms.isdisjoint(rule.explains)]
        fired |= self._fire(misleading, context)
        for rule in sorted(fired, key=lambda rule: (alarms.isdisjoint(rule.explains), rule.rank)):
            self._file(rule, fired[rule])
        for fault in self._faults:
            finding = fault.finding
            if fault not in before and finding.cause == "init" and not finding.advice and record.dataflow is not None:
                fault.finding = replace(finding, advice=advice_for_init(context, fault.rules, finding.layers))
            elif finding.is_active and not fault.firing and _may_clear(fault, context):
                fault.finding = replace(finding, cleared_step=record.step)
        return [news for fault in self._faults if (news := _news(before.get(fault), fault.finding))]

    def _due(self, context: RuleContext) -> list[Rule]:
        """The rules that apply to this record."""
        record, is_first = context.record, context.first is context.record
        is_traced = record.dataflow is not None
        applies = {
            "start": is_traced and is_first and context.is_fresh,
            "traced": is_traced and is_first,
            "recorded": True,
            "detailed": record.detailed,
            "later": record.detailed and not is_first and record.origin is None,
            "suspect": False,
            "user": bool(record.layers),
        }
        followed_up = self._awaiting_dataflow() if is_traced and record.origin is None else ()
        return [rule for rule in self._rules if applies[rule.when] or rule in followed_up]

    def _awaiting_dataflow(self) -> set[Rule]:
        """Rules that still fire, and that only another trace can clear."""
        return {rule for fault in self._faults for rule in fault.firing if rule.when in NEEDS_DATAFLOW}

    def _fire(self, rules: list[Rule], context: RuleContext) -> dict[Rule, Finding]:
        """Run the rules, and return the findings that are not known yet or that have become graver."""
        fired = {}
        for rule in rules:
            finding = self._run(rule, context)
            known = next((fault for fault in self._faults if rule in fault.firing), None)
            if finding is None:
                if known is not None:
                    known.firing.discard(rule)
            elif known is None or _gravity(finding) > _gravity(known.finding):
                fired[rule] = completed(with_rate(finding, context), rule, context.record.step)
        return fired

    def _run(self, rule: Rule, context: RuleContext) -> Finding | None:
        try:
            finding = rule.check(context)
            if finding is not None and not isinstance(finding, Finding):
                raise TypeError(f"a rule must return a Finding or None, not {type(finding).__name__}")
        except Exception as error:
            if rule.when != "user" or self._on_rule_error is None:
                raise
            self._rules.remove(rule)
            self._on_rule_error(f"The rule {rule.name} raised {error!r} and was switched off.")
            return None
        return finding

    def _file(self, rule: Rule, finding: Finding) -> None:
        """Put a finding under the fault that accounts for it, or make it a fault of its own."""
        candidates = (
            *(fault for fault in self._faults if rule in fault.firing),
            *(fault for fault in self._faults if _accounts_for(fault, rule, finding)),
            *(fault for fault in self._faults if rule in fault.rules and _has_come_back(fault.finding, finding)),
        )
        if not candidates:
            # A suspect is borne out by its symptoms, so it lasts as long as they do.
            self._faults.append(_Fault(finding, [rule], set() if rule.when == "suspect" or rule.is_event else {rule}))
            return
        fault = candidates[0]
        leader = replace(fault.finding, cleared_step=None)
        if all(known.name != rule.name for known in fault.rules):
            # The rest of its message may give a reason of its own, which the leader's replaces.
            message = (
                finding.message
                if finding.cause == leader.cause
                else finding.message.partition(". ")[0].rstrip(".") + "."
            )
            consequence = replace(finding, cause=leader.cause, message=message, advice=())
            leader = replace(leader, consequences=(*leader.consequences, consequence))
        elif rule is fault.rules[0] and _gravity(finding) > _gravity(leader):
            leader = replace(finding, step=leader.step, consequences=leader.consequences)
        fault.finding = replace(leader, severity=max(leader.severity, finding.severity, key=SEVERITIES.index))
        fault.rules += [rule] * (rule not in fault.rules)
        fault.firing.add(rule)


def completed(finding: Finding, rule: Rule, step: int) -> Finding:
    """With what the engine fills in. A built-in rule may date its finding to an earlier step."""
    path, _, line = (finding.source or "").rpartition(":")
    return replace(
        finding,
        step=step if rule.when == "user" else finding.step or step,
        page=None if rule.when == "user" else f"initwatch/pages/{rule.name}.md",
        source_line=linecache.getline(path, int(line)).strip() or None if line.isdigit() else None,
    )


def _gravity(finding: Finding) -> int:
    return SEVERITIES.index(finding.severity)


def _accounts_for(fault: _Fault, rule: Rule, finding: Finding) -> bool:
    """A symptom follows from a fault that leads to it, and all faults of the start are one."""
    if fault.finding.is_active and any(rule.name in own.explains for own in fault.rules):
        return True
    if finding.cause == fault.finding.cause == "init" and all(own.when != "user" for own in (rule, *fault.rules)):
        return fault.finding.is_active
    return fault.leads_to(rule.symptom_of)


def _may_clear(fault: _Fault, context: RuleContext) -> bool:
    """For a fault whose rules no longer fire. That may only be because the run has gone too wrong for them to tell."""
    return not any(rule.is_event for rule in fault.rules) and not (fault.finding.is_alarm and context.is_failing)


def _has_come_back(old: Finding, new: Finding) -> bool:
    """An alarm that comes and goes is reopened, not announced each time. Each note stands by itself."""
    return new.is_alarm and (old.rule, old.cause, old.severity) == (new.rule, new.cause, new.severity)


def _news(old: Finding | None, new: Finding) -> Finding | None:
    if old is None or (old.is_active and not new.is_active and new.is_alarm):
        return new
    errors = (finding for finding in new.consequences[len(old.consequences) :] if finding.severity == "error")
    return next(errors, new if _gravity(new) > _gravity(old) else None)
