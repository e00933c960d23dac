"""A regressor whose output has the size of its large targets has large weights on purpose."""

from __future__ import annotations

from initwatch.rules.context import RuleContext
from initwatch.rules.thresholds import SOUND_SCALE

SMALLEST_SHARE = 0.1
"""Of the largest target. A model whose output is smaller has not been fitted to them."""


def matches_large_targets(context: RuleContext) -> bool:
    targets, end = context.loss_graph.target_size, context.graph.end
    output = (end.rms or 0.0) if end else 0.0
    return targets > context.limits.exploding_forward and SMALLEST_SHARE * targets < output < SOUND_SCALE * targets
