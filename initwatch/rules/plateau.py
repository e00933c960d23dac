"""A loss that does not fall."""

from __future__ import annotations

from dataclasses import replace
from statistics import mean

from initwatch.findings import Advice, Finding
from initwatch.rules import exploding, vanishing
from initwatch.rules.advice import advice_for_init
from initwatch.rules.optimizer_mismatch import REBUILD, not_updated
from initwatch.rules.phrases import layers_listed, number
from initwatch.rules.situation import Situation, finite
from initwatch.rules.thresholds import SETTLING_RECORDS

OVERFIT = Advice(
    "check-data",
    "Try to overfit one batch. If that works, check that the targets belong to the inputs; if not, try other "
    "learning rates.",
)


def is_stuck(situation: Situation) -> bool:
    """No recorded loss was ever clearly below where an untrained model lands."""
    limits, now = situation.limits, situation.recent[-1]
    if now.step - situation.first.step < limits.plateau_steps or situation.is_warming_up or not situation.is_fresh:
        return False
    early = finite(pulse.loss for pulse in situation.opening[:SETTLING_RECORDS])
    if now.loss is None or not early or situation.lowest_loss is None:
        return False
    untrained = min(mean(early), now.chance or mean(early))
    return untrained > 0 and situation.lowest_loss > limits.plateau * untrained


def check(situation: Situation) -> Finding | None:
    first, now, limits = situation.opening[0], situation.recent[-1], situation.limits
    # Rival optimizers hold each other's loss level by design, and a pretrained model starts near its best.
    rivals = situation.record.optimizer is not None and situation.record.optimizer.count > 1
    if rivals or situation.is_pretrained or not is_stuck(situation):
        return None
    # From above chance, a slow fall is still a fall.
    if now.chance and now.chance / limits.plateau < (now.loss or 0.0) < limits.plateau * (first.loss or 0.0):
        return None
    message = (
        f"The loss does not fall: it was {number(first.loss or 0)} at step {first.step} and is {number(now.loss or 0)} "
        f"at step {now.step}."
    )
    evidence = {"first_loss": first.loss or 0.0, "loss": now.loss or 0.0}
    if left_out := not_updated(situation.record):
        message += f" The optimizer does not hold the weights of {layers_listed(left_out)}."
        return Finding("plateau", "warning", "code", message, left_out, evidence=evidence, advice=(REBUILD,))
    start = _in_hindsight(situation)
    suspect = start.record.dataflow and (vanishing.at_start(start) or exploding.at_start(start))
    if not suspect:
        return Finding("plateau", "warning", "unknown", message, evidence=evidence, advice=(OVERFIT,))
    message += f" The start was close to an alarm. {suspect.message}"
    advice = (*(suspect.advice or advice_for_init(start, [suspect.rule])), OVERFIT)
    return replace(suspect, rule="plateau", message=message, evidence={**evidence, **suspect.evidence}, advice=advice)


def _in_hindsight(situation: Situation) -> Situation:
    limits, factor = situation.limits, situation.limits.hindsight
    stricter = replace(
        limits,
        vanishing=limits.vanishing * factor,
        vanishing_adaptive=limits.vanishing_adaptive * factor,
        exploding_backward=limits.exploding_backward / factor,
        exploding_normalised=limits.exploding_backward,
    )
    return replace(situation, record=situation.first, limits=stricter)
