"""Rules for a start that one batch cannot convict."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from initwatch.findings import Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.start.advice import advice_for_init


def as_suspect(rule: Rule, check: Callable[[RuleContext], Finding | None] | None = None) -> Rule:
    """Make a rule that looks back at the first step, with `check` or the rule's own, once a run has stalled.

    `fix()` asks it too, and lets training decide.
    """

    def look_back(context: RuleContext) -> Finding | None:
        if context.first_graph is None or not context.is_fresh:
            return None
        start = replace(context, record=context.first)
        finding = (check or rule.check)(start)
        if finding is None or finding.advice:
            return finding
        return replace(finding, advice=advice_for_init(start, [rule], finding.layers))

    return replace(rule, check=look_back, when="suspect", rank=Rank.SUSPECT + rule.rank - Rank.START)
