"""`zero_grad()`, `backward()` and `step()` that are missing, or in the wrong order."""

from __future__ import annotations

from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.loss.loss_sign import is_error
from initwatch.rules.phrases import layers_listed
from initwatch.rules.rule import Rank, Rule, borne_out

ORDER = Advice(
    "fix-loop",
    "Make these three calls for each batch, in this order, and each with its parentheses.",
    "optimizer.zero_grad()\nloss.backward()\noptimizer.step()",
)
IN_PLACE = Advice(
    "fix-loop",
    "Step an optimizer, or change each parameter in place before zero_grad(). `p = p - ...` changes nothing.",
    "with torch.no_grad():\n    for p in model.parameters():\n        p -= learning_rate * p.grad\nmodel.zero_grad()",
)
TRACK = Advice("reconnect-graph", "Take the training call out of that block, and leave the loss's requires_grad alone.")
ACCUMULATE = Advice(
    "fix-loop",
    "Call optimizer.step() after every batch. To accumulate gradients, call zero_grad() only after the step.",
)
USE_SCALER = Advice("fix-loop", "Let the scaler take the step.", "scaler.step(optimizer)\nscaler.update()")
DESCEND = Advice("fix-loop", "Subtract the gradient from the weights, and leave `maximize` off.")
CERTAIN_DISCARDS = 3
"""Batches in a step. A loop may spend one or two on a look ahead."""


def idles(context: RuleContext) -> Finding | None:
    loop = context.record.loop
    if loop.idling is None or context.record.origin is not None:
        return None
    calls, passes, steps = loop.idling.calls, loop.idling.backward_passes, loop.idling.optimizer_steps
    advice, place = ORDER, "backward" if passes else "step" if steps else "forward"
    if loop.idling.predictions and not calls and passes:
        advice, place = TRACK, "prediction"
        what = "the model only runs under no_grad() or inference_mode(), so it has no graph and gets no gradient."
    elif steps and not passes:
        what = f"backward() is never called. The optimizer has stepped {steps} times, with no gradient to follow."
    elif not passes:
        what = f"the model has run {calls:,} times in training mode, with no backward() and no optimizer.step()."
    elif context.recent:
        advice = IN_PLACE
        what = (
            f"the weights never change. After {passes:,} backward passes they are as they began: there is no "
            "optimizer.step(), and no update by hand reaches them in place."
        )
    else:
        what = f"optimizer.step() is not called. {passes:,} backward passes have made gradients that were never used."
    evidence = {"calls": calls, "backward_passes": passes}
    return Finding(
        "no-update",
        "error",
        "code",
        f"No update: {what}",
        evidence=evidence,
        advice=(advice,),
        source=loop.lines.get(place),
    )


def leaves_layers_out(context: RuleContext) -> Finding | None:
    """Training only a part is common. With an optimizer, `plateau` tells of it."""
    loop = context.record.loop
    if not loop.unmoved or loop.hand_update is None or not loop.hand_update.size:
        return None
    message = f"No update: the weights of {layers_listed(loop.unmoved)} get a gradient, but are never updated."
    source = loop.lines.get("backward")
    return Finding("no-update", "warning", "code", message, loop.unmoved, advice=(IN_PLACE,), source=source)


def clears_before_step(context: RuleContext) -> Finding | None:
    """A loop may drop one bad batch that way."""
    loop = context.record.loop
    if not all(digest.loop.handover.factor == 0 for digest in context.recent[-2:]):
        return None
    message = "Lost gradients: they are cleared, as zero_grad() does, between backward() and optimizer.step()"
    if loop.handover.follows_forward:
        message += ". The order is wrong: step() comes before the batch's own backward()"
    message += ", so the step learns nothing."
    if loop.lines.get("clipping"):
        message += " Clipping to a limit of 0 does the same."
    return Finding("lost-gradients", "error", "code", message, advice=(ORDER,), source=loop.lines.get("step"))


def discards_batches(context: RuleContext, fewest: int = 1) -> Finding | None:
    counts = [digest.loop.handover.discarded_batches for digest in context.recent[-2:]]
    if len(counts) < 2 or min(counts) < fewest:
        return None
    message = (
        f"Lost gradients: only the last of {counts[-1] + 1:,} batches reaches optimizer.step(). The gradients of the "
        "others are cleared by zero_grad() before any step has used them, so nothing accumulates."
    )
    evidence, source = {"discarded_batches": counts[-1]}, context.record.loop.lines.get("step")
    return Finding("lost-gradients", "warning", "code", message, evidence=evidence, advice=(ACCUMULATE,), source=source)


def discards_most_batches(context: RuleContext) -> Finding | None:
    return discards_batches(context, CERTAIN_DISCARDS)


def bypasses_scaler(context: RuleContext) -> Finding | None:
    loop = context.record.loop
    if not loop.handover.bypasses_scaler:
        return None
    message = (
        f"Scaled gradients: a GradScaler multiplies the loss by {loop.handover.loss_scale:,.0f}, but the step is a "
        "plain optimizer.step(). So the gradients are never unscaled, and an overflow is never skipped."
    )
    evidence, source = {"loss_scale": loop.handover.loss_scale}, loop.lines.get("step")
    return Finding("scaled-gradients", "error", "code", message, evidence=evidence, advice=(USE_SCALER,), source=source)


def climbs(context: RuleContext) -> Finding | None:
    """A reward or a likelihood is rightly climbed, so the loss must be known to be an error. Unlearning climbs one."""
    record, update = context.record, context.record.loop.hand_update
    by_hand = update is not None and (update.rate or 0.0) < 0
    if not (by_hand or (record.optimizer and record.optimizer.maximizes and record.optimizer.count == 1)):
        return None
    if context.is_pretrained or not context.course.is_steady or not is_error(context.loss_graph):
        return None
    how = "the update has the wrong sign, and adds the gradient" if by_hand else "the optimizer has maximize=True"
    message = f"Gradient ascent: {how}, so each step raises the loss."
    source = record.loop.lines.get("backward" if by_hand else "step")
    return Finding("gradient-ascent", "error", "code", message, advice=(DESCEND,), source=source)


RULES = (
    Rule("no-update", idles, "recorded", Rank.MISTAKE + 1, explains=("cut-graph", "stuck-zero", "vanishing")),
    *borne_out("no-update", leaves_layers_out, Rank.SUSPECT + 4),
    Rule("lost-gradients", clears_before_step, "detailed", Rank.MISTAKE + 2),
    Rule("lost-gradients", discards_most_batches, "detailed", Rank.LOOP + 1, leads_to=("stall",)),
    Rule("lost-gradients", discards_batches, "suspect", Rank.SUSPECT + 48, leads_to=("stall",)),
    Rule("scaled-gradients", bypasses_scaler, "detailed", Rank.MISTAKE + 3, explains=("non-finite",)),
    Rule("gradient-ascent", climbs, "detailed", Rank.MISTAKE + 4),
)
