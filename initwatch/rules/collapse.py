"""The layers' output keeps its size, but no longer depends on the input."""

from __future__ import annotations

from initwatch.findings import Finding
from initwatch.graph import Stage, ratio
from initwatch.rules.gains import Chain
from initwatch.rules.phrases import layer, layers_of, number
from initwatch.rules.situation import Situation
from initwatch.rules.vanishing import fades


def check(situation: Situation) -> Finding | None:
    for trunk in situation.graph.trunks:
        chain = Chain.of(trunk[:-1], _share_kept).watched(situation.graph)
        if fades(chain, situation):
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
