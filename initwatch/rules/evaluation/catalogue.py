"""Every rule in this folder."""

from initwatch.rules.evaluation import dropout, inputs, running_statistics

RULES = (*dropout.RULES, *inputs.RULES, *running_statistics.RULES)
