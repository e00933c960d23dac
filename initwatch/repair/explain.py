"""What `fix()` says about what it did."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from initwatch.capture.model.index import ModelIndex
from initwatch.findings import Advice, Finding
from initwatch.planning.plans import Plan
from initwatch.repair.proof import Outcome
from initwatch.repair.result import Repair
from initwatch.report import Report
from initwatch.rules.phrases import number
from initwatch.wording import counted

HOW: dict[str | None, str] = {
    "he": "with He initialisation",
    "xavier": "with Xavier initialisation",
    "orthogonal": "with orthogonal initialisation",
    "scale-residual": "by scaling down the residual branches",
    "reinitialize": "with new starting values",
    "reset-bias": "with new biases",
}
SIMPLIFY = Advice(
    "add-skip-connections",
    "Look for what in the model shrinks, grows or averages the signal. Use fewer layers, or add skip connections.",
)


def curves(outcome: Outcome) -> dict[str, tuple[float, ...]]:
    return {"untouched": outcome.untouched, "repaired": outcome.repaired} if outcome.repaired else {}


def unseen(report: Report) -> Repair:
    return Repair(" ".join(["Changed nothing.", *report.notes]), report, report)


def is_whole(model_index: ModelIndex) -> bool:
    return len(model_index.selected) == len(model_index.modules)


def no_fault(report: Report, model_index: ModelIndex) -> str:
    alarm = next((finding for finding in report.findings if finding.is_alarm), None)
    if alarm is not None:
        return f"Changed nothing: the cause is {alarm.cause}, not the initialisation. {alarm.message}"
    verdict = "the initialisation is sound" if is_whole(model_index) else "no fault shows in the selected layers"
    return f"Changed nothing: {verdict}."


def success(plan: Plan, outcome: Outcome, *, applies: bool, is_allowed: bool) -> str:
    what = f"{counted(len(plan.edits), 'tensor')} {HOW.get(plan.action, 'with a new scale')}"
    evidence = _trial(outcome) if outcome.repaired else f"The repair is unproven, as {outcome.reason}."
    if applies:
        return f"Repaired {what}. {evidence}"
    reason = "it would overwrite values that may be trained or chosen; fix(include=...) allows that"
    return (
        f"Changed nothing, as {'this is a dry run' if is_allowed else reason}. The code would repair {what}. {evidence}"
    )


def failure(report: Report, fault: Finding, rejected: Sequence[Outcome], *, tried_every_scale: bool) -> Repair:
    """Nothing was changed. Where training has spoken against the finding, its cause is revised."""
    trained = [outcome for outcome in rejected if outcome.repaired]
    if not rejected and not tried_every_scale:
        return Repair("Changed nothing: no repair that was tried cleared the alarm.", report, report)
    if not rejected:
        reason = "no repair at any scale of the weights cleared the alarm, so the cause may be the architecture."
        revised = replace(fault, cause="architecture", advice=(SIMPLIFY,))
    elif not trained:  # every candidate starts worse than a model that has learnt
        reason = "the model already fits this batch better than chance, and every other start is worse."
        revised = replace(fault, severity="info", cause="unknown", advice=())
    elif all(outcome.verdict == "neither-learns" for outcome in rejected):
        reason = "even from a sound start the model does not learn this batch, so the cause may be the architecture."
        revised = replace(fault, cause="architecture", advice=(SIMPLIFY,))
    else:
        reason = "no repair trained clearly better, so the initialisation may not be the cause."
        revised = replace(fault, cause="unknown", advice=())
    consequences = tuple(replace(symptom, cause=revised.cause) for symptom in fault.consequences)
    revised = replace(revised, message=f"{fault.message} But {reason}", consequences=consequences)
    report = replace(report, findings=[revised if finding is fault else finding for finding in report.findings])
    if not trained:
        return Repair(f"Changed nothing: {reason}", report, report)
    return Repair(f"Changed nothing: {reason} {_trial(trained[0])}", report, report, curves=curves(trained[0]))


def _trial(outcome: Outcome) -> str:
    batch = "the batch, with a quarter of it held out" if outcome.is_held_out else "the batch"
    return (
        f"After {len(outcome.repaired)} steps on {batch}, a repaired copy had loss {number(outcome.repaired[-1])} "
        f"and an untouched one {number(outcome.untouched[-1])}."
    )
