"""The built-in rules."""

from initwatch.rules.data.catalogue import RULES as DATA_RULES
from initwatch.rules.evaluation.catalogue import RULES as EVALUATION_RULES
from initwatch.rules.graph.catalogue import RULES as GRAPH_RULES
from initwatch.rules.loop.catalogue import RULES as LOOP_RULES
from initwatch.rules.loss.catalogue import RULES as LOSS_RULES
from initwatch.rules.run.catalogue import RULES as RUN_RULES
from initwatch.rules.start.catalogue import RULES as START_RULES

RULES = (*DATA_RULES, *EVALUATION_RULES, *GRAPH_RULES, *LOOP_RULES, *LOSS_RULES, *RUN_RULES, *START_RULES)
NAMES = tuple(sorted({rule.name for rule in RULES}))
