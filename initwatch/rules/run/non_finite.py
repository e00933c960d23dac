"""NaN or infinity, and where it came from."""

from __future__ import annotations

from dataclasses import replace

from initwatch.findings import Advice, Cause, Finding
from initwatch.records import Origin
from initwatch.rules.context import RuleContext
from initwatch.rules.loop.precision import WIDEN
from initwatch.rules.phrases import damage_advice, damage_reason, layer, number
from initwatch.rules.rule import Rank, Rule

CLEAN_DATA = Advice(
    "clean-data",
    "Find the samples that hold NaN or infinity, and drop or fill them before they reach the model.",
    "assert all(t.isfinite().all() for t in batch), step",
)
GUARD = Advice(
    "guard-operation",
    "Keep that operation inside its domain: add an epsilon before a log, a root or a division, use log_softmax for "
    "log(softmax), and never mask a whole row.",
)
SHOW_BATCH = Advice(
    "check-targets",
    "Check the targets for NaN. Pass each batch to observe(), and initwatch will check them.",
    "watcher.observe(batch=batch)",
)
KEEP_LABELS = Advice("check-targets", "Check the masking and truncation of the labels: each batch needs at least one.")
RESTORE = Advice(
    "restore-checkpoint",
    "Go back to a checkpoint from before this step. A batch with NaN or huge values spoils these even if the loop "
    "then skips it, so test each batch before the model sees it.",
)
DETECT = Advice("find-operation", "Have torch name the operation.", "torch.autograd.set_detect_anomaly(True)")


def at_source(context: RuleContext) -> Finding | None:
    """Values that are non-finite for a reason of their own."""
    origin = context.record.origin
    return (
        None
        if origin is None or _is_overflow(context, origin)
        else _finding(context, origin, *_source(context, origin))
    )


def by_overflow(context: RuleContext) -> Finding | None:
    """Values that grew until they no longer fit."""
    origin = context.record.origin
    if origin is None or not _is_overflow(context, origin):
        return None
    if origin.place in ("forward", "backward", "loss"):
        what = f"{_operation(origin)} overflowed, on values up to {number(origin.largest_operand or 0)}."
    else:
        what = "the weights or their gradients have overflowed."
    if _is_start(context):
        # These lead only if no alarm about the start accounts for the large values.
        verdict = (what, "unknown", ()) if origin.overflow or origin.place == "unknown" else _source(context, origin)
        return _finding(context, origin, *verdict)
    cause = context.blame_for_damage()
    return _finding(context, origin, f"{what} {damage_reason(cause)}", cause, damage_advice(cause))


def _is_start(context: RuleContext) -> bool:
    """Also in later steps, while the values still come from where they came from in the first."""
    first, now = context.first.origin, context.record.origin
    lasts = first is not None and now is not None and (first.place, first.operation) == (now.place, now.operation)
    return context.is_fresh and (context.record.step == context.first.step or lasts)


def _is_overflow(context: RuleContext, origin: Origin) -> bool:
    if origin.place in ("input", "batch", "targets"):
        return False
    if origin.place == "state":
        return _is_start(context)  # the first gradients' squares did not fit
    if origin.place == "update" and context.record.optimizer is not None and context.record.optimizer.eps_underflows:
        return True
    if origin.place == "parameter":
        return not _is_start(context)
    limits = context.limits
    is_large = (origin.largest_operand or 0) > limits.large_operand
    grew = is_large and (_is_start(context) or context.peak_update > limits.bold_update)
    return origin.overflow or grew or (origin.place == "unknown" and not context.record.skipped_steps)


def _source(context: RuleContext, origin: Origin) -> tuple[str, Cause, tuple[Advice, ...]]:
    if origin.place == "input":
        return "the model's input already holds NaN or infinity.", "data", (CLEAN_DATA,)
    if origin.place == "batch":
        return (
            "the model's input is finite, but the rest of the batch, such as the targets, is not.",
            "data",
            (CLEAN_DATA,),
        )
    if origin.place == "targets" and origin.largest_operand is None:
        return "every label in the batch is ignored, so the loss is a mean over nothing.", "data", (KEEP_LABELS,)
    if origin.place == "targets":
        what = f"the loss overflowed on a target of {number(origin.largest_operand or 0)}."
        return f"{what} It may be a code for a missing value.", "data", (CLEAN_DATA,)
    if origin.place == "state":
        what = f"{origin.operation} for {layer(origin.layer)} holds NaN or infinity, and will not recover."
        return what, "unknown", (RESTORE,)
    if origin.place == "parameter":
        return f"{origin.operation} holds NaN or infinity before any update.", "init", ()
    if origin.place == "update":
        what = f"the optimizer's step made the weights of {layer(origin.layer)} non-finite from finite gradients."
        narrow = context.record.optimizer is not None and context.record.optimizer.eps_underflows
        return (f"{what} Its epsilon is zero in float16.", "code", (WIDEN,)) if narrow else (what, "unknown", ())
    if origin.place == "backward" and origin.operation is None:
        return "the loss is finite, but an operation's gradient is not.", "code", (GUARD, DETECT)
    if origin.place in ("forward", "backward") or origin.operation is not None:
        return f"{_operation(origin)} made them from finite values.", "code", (GUARD,)
    what = "the model's output is finite, but the loss or its gradient is not."
    if origin.place == "outside":
        return (
            "the inputs are finite, but the loss is not. Its source could not be found.",
            "unknown",
            (SHOW_BATCH, GUARD),
        )
    if origin.place == "unknown":
        return "their source could not be found.", "unknown", (SHOW_BATCH, GUARD)
    if origin.batch_is_finite and origin.place == "loss":
        return f"{what} The batch is finite, so the loss function made them.", "code", (GUARD,)
    return f"{what} Either the targets hold NaN or the loss function makes it.", "unknown", (SHOW_BATCH, GUARD)


def _operation(origin: Origin) -> str:
    if origin.operation is None:
        return "the loss"
    name = f"the gradient of {origin.operation}" if origin.place == "backward" else origin.operation
    return f"{name} in {layer(origin.layer)}"


def _finding(context: RuleContext, origin: Origin, what: str, cause: Cause, advice: tuple[Advice, ...]) -> Finding:
    skipped = context.record.skipped_steps
    where = "" if origin.rank is None else f" on rank {origin.rank}"
    message = f"Non-finite values{where}: {what}"
    if skipped > 1:
        message += f" The gradient scaler has skipped {skipped} steps in a row and is not recovering."
    if (stoppage := context.record.stoppage) is not None:
        message += f" The loop has gone through {stoppage.calls} batches since its last step, and learnt from none."
    numbers = {"largest_operand": origin.largest_operand, "skipped_steps": skipped or None}
    evidence = {name: float(value) for name, value in numbers.items() if value is not None}
    layers = () if origin.layer is None else (origin.layer,)
    finding = Finding("non-finite", "error", cause, message, layers, origin.step or 0, rank=origin.rank)
    return replace(finding, evidence=evidence, advice=advice, source=origin.source or _line_in_loss(context, origin))


def _line_in_loss(context: RuleContext, origin: Origin) -> str | None:
    """The autograd graph has no lines, but the traced step has, if the loss uses that operation on one line only."""
    name = (origin.operation or "") if origin.place == "loss" else ""
    aliases = {name, "cross_entropy"} if name.startswith(("nll_loss", "log_softmax")) else {name, f"r{name}"}
    lines = {node.source for node in context.loss_graph.tail if node.operation in aliases}
    return lines.pop() if len(lines) == 1 else None


RULES = (
    Rule("non-finite", at_source, "recorded", Rank.MISTAKE + 80),
    Rule("non-finite", by_overflow, "recorded", Rank.SYMPTOM + 20, symptom_of="blow-up"),
)
