"""Every rule in this folder."""

from initwatch.rules.data import input_scale

RULES = (*input_scale.RULES,)
