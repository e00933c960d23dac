"""Highway layers whose gates let too little of their input through unchanged."""

from __future__ import annotations

import math

from initwatch.analysis.gates import Carry, carries
from initwatch.findings import Advice, Finding
from initwatch.planning.plans import Remedy
from initwatch.planning.schemes import carrying
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_of, number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.start import exploding, vanishing
from initwatch.rules.start.suspects import as_suspect
from initwatch.rules.thresholds import FEWEST_IN_A_TREND

SMALLEST_BIAS = 2.0
BY_HAND = Advice("reset-bias", "Give each gate a bias that makes its layer start by carrying nearly all of its input.")


def _open_gates(context: RuleContext) -> list[Carry]:
    """The gates of a stack of highway layers, if together they carry almost nothing from its bottom to its top."""
    graph, gates = context.graph, []
    for carry in carries(graph):
        layers = graph.layers_feeding(carry.sigmoid)
        if graph.is_fresh(layers) and all(len(graph.uses[name]) == 1 for node in layers for name in node.weights):
            gates.append(carry)
    carried = math.prod(carry.kept for carry in gates)
    return gates if len(gates) >= FEWEST_IN_A_TREND and carried < context.limits.carried else []


def in_hindsight(context: RuleContext) -> Finding | None:
    graph, gates = context.graph, _open_gates(context)
    if not gates:
        return None
    carried = math.prod(carry.kept for carry in gates)
    message = (
        f"Open gates: each of {len(gates)} highway layers carries {carried ** (1 / len(gates)):.0%} of its input "
        f"through unchanged, and all together {number(carried)}. They act as a plain stack of that depth."
    )
    layers = layers_of(node for carry in gates for node in graph.layers_feeding(carry.sigmoid))
    advice = () if remedy(context).edits else (BY_HAND,)
    return Finding("open-gates", "warning", "init", message, layers, evidence={"carried": carried}, advice=advice)


def at_start(context: RuleContext) -> Finding | None:
    finding = in_hindsight(context)
    return finding if finding and (vanishing.at_start(context) or exploding.at_start(context)) else None


def remedy(context: RuleContext) -> Remedy:
    """With a bias of log(n), n layers together carry about a third of their input."""
    gates = _open_gates(context)
    size = max(math.log(len(gates) or 1), SMALLEST_BIAS)
    edits = [edit for carry in gates for edit in carrying(context.graph, carry, size)]
    return Remedy(edits=edits, advice="Bias the gates, so that each layer starts by carrying its input:")


_RULE = Rule("open-gates", at_start, "start", Rank.START - 3, leads_to=("stall",), remedy=remedy)
RULES = (_RULE, as_suspect(_RULE, in_hindsight))
