"""A model that is trained in eval mode."""

from __future__ import annotations

from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_listed
from initwatch.rules.rule import SIGNAL_RULES, Rank, Rule, borne_out

TRAIN = Advice(
    "call-train",
    "Switch to training mode before training, and again after each evaluation. To freeze batch norm on purpose, call "
    "eval() on those layers alone.",
    "model.train()",
)


def without_statistics(context: RuleContext) -> Finding | None:
    """A shallow network trains all the same, and trained statistics are often frozen on purpose."""
    layers = context.record.loop.modes.without_statistics
    if not layers:
        return None
    message = (
        f"Eval mode is on in training: model.train() has not been called. The batch norm in {layers_listed(layers)} "
        "uses running statistics that have never seen a batch, and so normalises nothing."
    )
    return _finding(context, message, layers, 0)


def after_evaluation(context: RuleContext) -> Finding | None:
    modes = context.record.loop.modes
    if modes.since_evaluation is None or not modes.switched_off or not context.course.is_steady:
        return None
    message = (
        f"Eval mode is on in training: model.train() was not called again after the evaluation before step "
        f"{modes.since_evaluation:,}. Since then, dropout is off and batch norm is frozen in "
        f"{layers_listed(modes.switched_off)}."
    )
    return _finding(context, message, modes.switched_off, modes.since_evaluation)


def _finding(context: RuleContext, message: str, layers: tuple[str, ...], step: int) -> Finding:
    source = context.record.loop.lines.get("forward")
    return Finding("eval-mode", "warning", "code", message, layers, step, advice=(TRAIN,), source=source)


RULES = (
    Rule("eval-mode", after_evaluation, "recorded", Rank.LOOP + 5),
    *borne_out("eval-mode", without_statistics, Rank.SUSPECT + 1, ("stall", "blow-up"), explains=SIGNAL_RULES),
)
