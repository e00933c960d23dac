"""The built-in rules, in the order in which they claim to be the root cause."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from initwatch.findings import Finding
from initwatch.rules import (
    collapse,
    cut_graph,
    dead_units,
    exploding,
    first_loss,
    garbage,
    identical_units,
    input_scale,
    learning_rate,
    non_finite,
    off_scale,
    optimizer_mismatch,
    piled_gradients,
    plateau,
    precision,
    residual_growth,
    saturated_attention,
    saturated_units,
    stuck_zero,
    time_gain,
    uneven_speeds,
    vanishing,
)
from initwatch.rules.situation import Situation

When = Literal["init", "dataflow", "detailed", "later", "always", "own"]
"""init: a traced step of a fresh run. dataflow: any traced step. later: a detailed step after the first.
own: a rule of the user's, which sees every recorded step."""


@dataclass(frozen=True)
class Rule:
    name: str
    check: Callable[[Situation], Finding | None]
    when: When
    is_symptom: bool = False
    """Any active alarm accounts for it."""


RULES = (
    Rule("optimizer-mismatch", optimizer_mismatch.check, "detailed"),
    Rule("non-finite", non_finite.at_source, "always"),
    Rule("precision", precision.check, "detailed"),
    Rule("cut-graph", cut_graph.check, "dataflow"),
    Rule("input-scale", input_scale.check, "dataflow"),
    Rule("exploding", exploding.at_start, "init"),
    Rule("vanishing", vanishing.at_start, "init"),
    Rule("garbage", garbage.check, "init"),
    Rule("stuck-zero", stuck_zero.check, "init"),
    Rule("identical-units", identical_units.check, "init"),
    Rule("residual-growth", residual_growth.check, "init"),
    Rule("gain-through-time", time_gain.check, "init"),
    Rule("off-scale", off_scale.check, "init"),
    Rule("dead-units", dead_units.at_start, "init"),
    Rule("saturated-units", saturated_units.check, "init"),
    Rule("saturated-attention", saturated_attention.check, "init"),
    Rule("collapse", collapse.check, "init"),
    Rule("first-loss", first_loss.check, "init"),
    Rule("piled-gradients", piled_gradients.check, "detailed"),
    Rule("exploding", exploding.in_mid_run, "later", is_symptom=True),
    Rule("non-finite", non_finite.by_overflow, "always", is_symptom=True),
    Rule("vanishing", vanishing.in_mid_run, "later", is_symptom=True),
    Rule("learning-rate-high", learning_rate.too_high, "later", is_symptom=True),
    Rule("dead-units", dead_units.in_mid_run, "later", is_symptom=True),
    Rule("learning-rate-low", learning_rate.too_low, "later", is_symptom=True),
    Rule("uneven-speeds", uneven_speeds.check, "later", is_symptom=True),
    Rule("plateau", plateau.check, "later", is_symptom=True),
)
NAMES = tuple(dict.fromkeys(rule.name for rule in RULES))
