"""A recurrent matrix that amplifies at every time step."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from initwatch.analysis.graph import Graph, ratio
from initwatch.dataflow import Node
from initwatch.findings import Finding
from initwatch.planning.plans import SMALLER, Remedy
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layer, layers_of, number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import FEWEST_IN_A_TREND


def check(context: RuleContext) -> Finding | None:
    graph, limits = context.graph, context.limits
    for node, gain, steps in _gains(graph):
        limit = limits.time_gain * (1 if graph.is_fresh([node]) else limits.trained_allowance)
        if gain > limit and node.layer in graph.selected:
            each = gain ** (1 / max(steps - 1, 1))
            message = (
                f"Gain through time: in {layer(node.layer)} a gradient grows {each:.3g} times with each step back, "
                f"{number(gain)} times over {steps} steps."
            )
            evidence = {"gain_per_step": each, "gain": gain, "time_steps": steps}
            return Finding("gain-through-time", "warning", "init", message, layers_of([node]), evidence=evidence)
    return None


def _gains(graph: Graph) -> Iterator[tuple[Node, float, int]]:
    for node in graph.nodes:
        if node.time_gain is not None:
            yield node, node.time_gain, node.time_steps
    for uses in graph.loops.values():
        steps = [gain for early, late in pairwise(uses) if (gain := ratio(early.grad_norm, late.grad_norm))]
        if len(steps) >= FEWEST_IN_A_TREND:
            # The median step, since a loss at every step, or padding at the end, makes single steps jump.
            growth = min(math.log(median(steps)) * len(steps), sum(map(math.log, steps)), 700.0)
            yield uses[0], math.exp(growth) / math.sqrt(len(steps)), len(steps) + 1


RULES = (Rule("gain-through-time", check, "start", Rank.START + 30, remedy=lambda _: Remedy(SMALLER)),)
