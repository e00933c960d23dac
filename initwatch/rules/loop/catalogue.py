"""Every rule in this folder."""

from initwatch.rules.loop import (
    call_order,
    eval_mode,
    learning_rate,
    optimizer_mismatch,
    piled_gradients,
    precision,
    schedule,
    settings,
)

_MODULES = (call_order, eval_mode, learning_rate, optimizer_mismatch, piled_gradients, precision, schedule, settings)
RULES = tuple(rule for module in _MODULES for rule in module.RULES)
