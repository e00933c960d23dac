"""Every rule in this folder."""

from initwatch.rules.data import (
    batch_order,
    input_scale,
    mixed_samples,
    target_scale,
    unrelated_targets,
    visible_answer,
)

RULES = (
    *batch_order.RULES,
    *input_scale.RULES,
    *mixed_samples.RULES,
    *target_scale.RULES,
    *unrelated_targets.RULES,
    *visible_answer.RULES,
)
