"""Every rule in this folder."""

from initwatch.rules.loop import learning_rate, optimizer_mismatch, piled_gradients, precision

RULES = (
    *learning_rate.RULES,
    *optimizer_mismatch.RULES,
    *piled_gradients.RULES,
    *precision.RULES,
)
