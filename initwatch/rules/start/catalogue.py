"""Every rule in this folder."""

from initwatch.rules.start import (
    collapse,
    dead_units,
    exploding,
    first_loss,
    garbage,
    identical_units,
    off_scale,
    residual_growth,
    saturated_attention,
    saturated_units,
    stuck_zero,
    time_gain,
    vanishing,
)

RULES = (
    *collapse.RULES,
    *dead_units.RULES,
    *exploding.RULES,
    *first_loss.RULES,
    *garbage.RULES,
    *identical_units.RULES,
    *off_scale.RULES,
    *residual_growth.RULES,
    *saturated_attention.RULES,
    *saturated_units.RULES,
    *stuck_zero.RULES,
    *time_gain.RULES,
    *vanishing.RULES,
)
