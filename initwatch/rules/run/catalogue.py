"""Every rule in this folder."""

from initwatch.rules.run import (
    damage,
    divergence,
    logit_growth,
    no_learning,
    non_finite,
    plateau,
    setback,
    uneven_speeds,
)

_MODULES = (damage, divergence, logit_growth, no_learning, non_finite, plateau, setback, uneven_speeds)
RULES = tuple(rule for module in _MODULES for rule in module.RULES)
