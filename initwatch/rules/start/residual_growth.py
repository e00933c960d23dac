"""Residual blocks with no norm, each adding about as much as it receives."""

from __future__ import annotations

from initwatch.analysis.gains import Chain
from initwatch.analysis.graph import ratio
from initwatch.findings import Finding
from initwatch.planning.plans import SMALLER, Remedy
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_of, number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import FEWEST_IN_A_TREND


def check(context: RuleContext) -> Finding | None:
    graph = context.graph
    for trunk in graph.trunks:
        blocks = [s for s in trunk if not s.is_normalised and any(n.index in graph.residual_sums for n in s.nodes)]
        chain = Chain.of(blocks, lambda stage: ratio(stage.end.rms, stage.start.rms)).fresh(graph)
        if len(chain.stages) < FEWEST_IN_A_TREND or chain.without_weakest < context.limits.residual_growth:
            continue
        if (chain.stages[-1].end.rms or 0.0) > context.limits.residual_growth:
            message = (
                f"Residual growth: each of {len(chain.stages)} blocks multiplies the stream by "
                f"{number(chain.typical)}, {number(chain.total)} in all. With no norm, a branch must start "
                "much smaller than its skip."
            )
            layers = layers_of(n for stage in chain.stages for n in stage.weighted if n.index in graph.branch_ends)
            evidence = {"gain_per_block": chain.typical, "growth": chain.total}
            return Finding("residual-growth", "warning", "init", message, layers, evidence=evidence)
    return None


RULES = (
    Rule("residual-growth", check, "start", Rank.START + 25, remedy=lambda _: Remedy(SMALLER, shrinks_branches=True)),
)
