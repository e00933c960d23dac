"""Every rule in this folder."""

from initwatch.rules.graph import cut_graph

RULES = (*cut_graph.RULES,)
