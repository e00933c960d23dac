"""Every rule in this folder."""

from initwatch.rules.graph import cut_graph, no_activation, unregistered_layer

RULES = (*cut_graph.RULES, *no_activation.RULES, *unregistered_layer.RULES)
