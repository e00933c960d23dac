"""Every rule in this folder."""

from initwatch.rules.run import non_finite, plateau, uneven_speeds

RULES = (
    *non_finite.RULES,
    *plateau.RULES,
    *uneven_speeds.RULES,
)
