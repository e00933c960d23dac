"""Every rule in this folder."""

from initwatch.rules.loss import (
    broadcast,
    ignored_labels,
    loss_input,
    loss_sign,
    output_range,
    swamped_term,
    target_range,
    wrong_axis,
)

RULES = (
    *broadcast.RULES,
    *ignored_labels.RULES,
    *loss_input.RULES,
    *loss_sign.RULES,
    *output_range.RULES,
    *swamped_term.RULES,
    *target_range.RULES,
    *wrong_axis.RULES,
)
