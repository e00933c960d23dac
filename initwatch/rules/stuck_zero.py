"""A zero weight that can never move."""

from __future__ import annotations

from initwatch.findings import Finding
from initwatch.rules.phrases import layers_of, listed
from initwatch.rules.situation import Situation
from initwatch.zeros import stuck_weights


def check(situation: Situation) -> Finding | None:
    stuck = stuck_weights(situation.graph) if situation.graph.trunks else []
    if not stuck:
        return None
    message = (
        f"Stuck at zero: {listed([weight.name for weight in stuck])} can never get a gradient. A zero weight moves "
        "only if its input is not zero and a gradient reaches its output, and a ReLU passes none back at zero."
    )
    return Finding("stuck-zero", "warning", "init", message, layers_of(stuck), evidence={"weights": len(stuck)})
