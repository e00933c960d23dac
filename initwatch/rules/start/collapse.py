"""The layers' output keeps its size, but no longer depends on the input."""

from __future__ import annotations

from initwatch.analysis.gains import Chain
from initwatch.analysis.graph import Stage, ratio
from initwatch.findings import Finding
from initwatch.planning.plans import LARGER, LEVEL_ENOUGH, Remedy
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layer, layers_of, number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.start.vanishing import fades


def check(context: RuleContext) -> Finding | None:
    for trunk in context.graph.trunks:
        chain = Chain.of(trunk[:-1], _share_kept).watched(context.graph)
        if fades(chain, context):
            last = chain.stages[-1]
            share = ratio(last.end.signal, last.end.rms) or 0.0
            message = (
                f"Collapse: only {number(share)} of what {layer(last.weighted[-1].layer)} gives depends on the input. "
                "Every sample looks the same to the layers after it."
            )
            losing = chain.driving().stages
            layers = layers_of(node for stage in losing for node in stage.weighted)
            return Finding("collapse", "warning", "init", message, layers, evidence={"signal_share": share})
    return None


def _share_kept(stage: Stage) -> float | None:
    return ratio(ratio(stage.end.signal, stage.end.rms), ratio(stage.start.signal, stage.start.rms))


def remedy(context: RuleContext) -> Remedy:
    return Remedy(LARGER, rest_gain=LEVEL_ENOUGH)


RULES = (Rule("collapse", check, "start", Rank.START + 55, leads_to=("stall",), remedy=remedy),)
