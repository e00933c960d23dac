"""Runs in which the weights cannot change: no gradient, none for one network, or no more steps."""

from __future__ import annotations

from initwatch.findings import Advice, Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_listed
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import FEWEST_IN_A_TREND

FIND_FLAT = Advice(
    "check-loss",
    "Check that the loss depends on the output: look for a weight or mask of zero, labels that are all ignored, and "
    "a clamp or a saturated activation between the last layer and the loss.",
)
RECONNECT = Advice(
    "reconnect-graph",
    "Look for a .detach() or a torch.no_grad() on the way from that network to its loss, and check that zero_grad() "
    "comes before the backward pass and not after it.",
)
FIND_SKIP = Advice("check-loop", "Find the condition under which the loop skips a batch, and why it always holds now.")


def zero_gradients(context: RuleContext) -> Finding | None:
    """A margin loss that has reached zero has none either, and its work is done."""
    recent, course = context.recent[-FEWEST_IN_A_TREND:], context.course
    if len(recent) < FEWEST_IN_A_TREND or any(digest.grad_norm != 0 for digest in recent):
        return None
    # Some batches rightly give none, so a few in a row prove little if the loss has moved.
    losses = course.last(context.limits.patience)
    had_gradient = any(digest.grad_norm for digest in context.opening)
    if had_gradient and (context.is_solved or 0 in losses or context.age < context.limits.patience):
        return None
    if not had_gradient and 0 in losses and (any(losses) or context.age < context.limits.patience):
        return None
    message = f"Zero gradients: every weight's gradient has been exactly zero since step {recent[0].step}."
    return Finding("zero-gradients", "warning", "unknown" if had_gradient else "code", message, advice=(FIND_FLAT,))


def frozen_weights(context: RuleContext) -> Finding | None:
    """One network has none while another learns. An unused head is no such case, as its optimizer holds more."""
    recent, facts = context.recent[-FEWEST_IN_A_TREND:], context.record.optimizer
    if facts is None or facts.count < 2 or len(recent) < FEWEST_IN_A_TREND or context.age < context.limits.patience:
        return None
    layers = facts.without_gradients
    if not layers or not all(digest.has_idle_optimizer for digest in (*context.opening, *recent)):
        return None
    message = (
        f"Weights that never move: an optimizer holds {layers_listed(layers)}, but no gradient has reached any of them "
        "when it steps."
    )
    return Finding("frozen-weights", "warning", "code", message, layers, advice=(RECONNECT,))


def skipped_batches(context: RuleContext) -> Finding | None:
    stoppage = context.record.stoppage
    if stoppage is None or context.record.origin is not None:
        return None
    lacking = "optimizer.step()" if stoppage.backward_passes else "backward pass"
    message = (
        f"Skipped batches: since step {context.record.step} the model has been called {stoppage.calls:,} times in "
        f"training mode, with no {lacking}."
    )
    return Finding(
        "skipped-batches", "warning", "unknown", message, evidence={"calls": stoppage.calls}, advice=(FIND_SKIP,)
    )


RULES = (
    Rule("frozen-weights", frozen_weights, "later", Rank.LOOP + 80, leads_to=("stall",)),
    Rule("skipped-batches", skipped_batches, "recorded", Rank.LOOP + 90, leads_to=()),
    Rule("zero-gradients", zero_gradients, "later", Rank.SYMPTOM + 55, symptom_of="stall", leads_to=("stall",)),
)
