"""A sequence layer that forgets within a few steps. Whether the task needs more, only training shows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean, median

from initwatch.analysis.gates import Carry, bias_of, carries, downstream
from initwatch.analysis.graph import LOOP_USES, Graph, ratio
from initwatch.dataflow import Node, Weight
from initwatch.findings import Advice, Finding
from initwatch.planning.edits import Edit, filled, rounded
from initwatch.planning.plans import Remedy
from initwatch.planning.schemes import Schemes, carrying
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layer, layers_of, number
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.start.suspects import as_suspect

KEEP_GATE = 1
"""Among the stacked gates of torch's LSTM and GRU, the second decides how much of the state is kept."""
FORGETFUL = 0.35
"""Kept in each step. torch's default LSTM and GRU keep about 0.6, and its plain RNN 0.45."""
SPARSE_READOUT = 0.5
"""A loss that reads less than this share of the time steps depends on the state to bring it the rest."""
STEP_SIZES = (1e-3, 1e-1)
"""The range over which state-space models such as Mamba spread their step sizes."""
FASTEST_RATE = 16.0
"""The top of the range of their decay rates, which they store as logarithms."""
LARGEST_EXPONENT = 30.0
BY_HAND = Advice("reset-bias", "Give the gate that keeps the state a bias of about log(sequence length).")


@dataclass(frozen=True)
class _Leak:
    node: Node
    symptom: str
    evidence: dict[str, float]
    edits: list[Edit]


def _faded(context: RuleContext, node: Node, left: float, steps: int, edits: list[Edit]) -> Iterator[_Leak]:
    each = left ** (1 / max(steps - 1, 1))
    reads_every_step = node.gradient_signs is not None and node.gradient_signs.nonzero > SPARSE_READOUT
    if left < context.limits.memory and (each < FORGETFUL or not reads_every_step):
        symptom = f"keeps {number(each)} of its state from one time step to the next, and {number(left)} over {steps}"
        yield _Leak(node, symptom, {"kept_per_step": each, "time_steps": steps}, edits)


def _longer_memory(graph: Graph, node: Node, steps: int) -> list[Edit]:
    """Open the gates of an LSTM or GRU for about `steps` steps, or make a plain recurrence keep a vector's length."""
    matrices = graph.weights_of(node, ["recurrent"]) or graph.weights_of(node)
    gates = matrices[0].blocks
    if gates == 1:
        return list(map(Schemes(graph).edit, matrices))
    edits = []
    for position, bias in enumerate(graph.weights_of(node, ["bias"])):
        width = bias.shape[0] // gates
        edit = filled(bias, math.log(steps) * (position % 2), "reset-bias")  # each gate has two biases
        edits.append(replace(edit, rows=(KEEP_GATE * width, (KEEP_GATE + 1) * width)))
    return edits


def _fused(context: RuleContext) -> Iterator[_Leak]:
    for node in context.graph.nodes:
        if node.time_fade is not None:
            edits = _longer_memory(context.graph, node, node.time_steps)
            yield from _faded(context, node, node.time_fade, node.time_steps, edits)


def _hand_written(context: RuleContext) -> Iterator[_Leak]:
    graph = context.graph
    gated: dict[tuple[str, ...], list[Carry]] = {}
    for carry in carries(graph):
        layers = graph.layers_feeding(carry.sigmoid)
        gated.setdefault(tuple(name for node in layers for name in node.weights), []).append(carry)
    for steps in gated.values():
        if len(steps) >= LOOP_USES and (layers := graph.layers_feeding(steps[-1].sigmoid)):
            edits = carrying(graph, steps[-1], math.log(len(steps)))
            left = fmean(carry.kept for carry in steps[1:]) ** (len(steps) - 1)
            yield from _faded(context, layers[0], left, len(steps), edits)
    for name, uses in graph.loops.items():
        kept = [gain for early, late in pairwise(uses) if (gain := ratio(early.grad_norm, late.grad_norm))]
        has_state_input = graph.weights[name].role == "recurrent" or len(graph.nodes[uses[-1].inputs[0]].inputs) == 1
        if kept and has_state_input and not gated:
            left = min(median(kept), 1.0) ** (len(uses) - 1)
            yield from _faded(context, uses[0], left, len(uses), _longer_memory(graph, uses[0], len(uses)))


def _decayed(context: RuleContext) -> Iterator[_Leak]:
    """A state that a learnt vector multiplies in every step, as in a linear recurrent unit."""
    graph = context.graph
    for name, uses in graph.uses.items():
        decay = graph.weights[name]
        uses = [
            node for node in uses if node.kind == "scale" and any(graph.nodes[i].kind == "sum" for i in node.inputs)
        ]
        if len(uses) >= LOOP_USES and graph.descends(uses[-1], uses[-2]):
            kept = min(ratio(uses[-1].rms, graph.nodes[uses[-1].inputs[0]].rms) or 1.0, 1.0)
            # A sigmoid of log(n), and the usual exponentials of its negative, all keep about 1 - 1/n.
            logarithm = math.log(len(uses)) * (-1 if decay.is_negated else 1)
            edits = [filled(decay, logarithm if decay.multiplier is None else 1 - 1 / len(uses), "reinitialize")]
            yield from _faded(context, uses[0], kept ** (len(uses) - 1), len(uses), edits)


def _state_space(context: RuleContext) -> Iterator[_Leak]:
    """A step size is a softplus that ends up in an exponent. Its slowest channel decides the memory."""
    graph = context.graph
    for node in graph.nodes:
        found = bias_of(graph, node) if node.operation == "softplus" else None
        bias = found.weight if found and found.rows is None else None
        onward = list(downstream(graph, node)) if bias else []
        if bias is None or not any(below.operation == "exp" for below in onward):
            continue
        step = math.log1p(math.exp(min(bias.lowest, LARGEST_EXPONENT)))
        log_rates = (w for below in onward for w in graph.weights_of(below, ["scale"]) if w.multiplier is None)
        too_fast = [weight for weight in log_rates if weight.lowest > math.log(FASTEST_RATE)][:1]
        rate = math.exp(min(too_fast[0].lowest, LARGEST_EXPONENT)) if too_fast else 1.0
        if step * rate > context.limits.step_size:
            symptom = f"has step sizes of {number(step)} or more" + f" and decay rates from {number(rate)}" * bool(
                too_fast
            )
            edits = [_spread(weight, 0.0, math.log(FASTEST_RATE)) for weight in too_fast]
            if step > STEP_SIZES[1]:
                edits.append(_spread(bias, *(math.log(math.expm1(size)) for size in STEP_SIZES)))
            yield _Leak(
                graph.node_of(bias),
                f"{symptom}, so its state decays within a few tokens",
                {"smallest_step_size": step},
                edits,
            )


def _spread(weight: Weight, low: float, high: float) -> Edit:
    return Edit(weight, "uniform_", (("a", rounded(low)), ("b", rounded(high))), action="reinitialize")


def _leaks(context: RuleContext) -> list[_Leak]:
    graph = context.graph
    leaks = (*_fused(context), *_hand_written(context), *_decayed(context), *_state_space(context))
    return [
        leak
        for leak in leaks
        if leak.node.layer in graph.selected and not any(graph.weights[name].trained for name in leak.node.weights)
    ]


def in_hindsight(context: RuleContext) -> Finding | None:
    if not (leaks := _leaks(context)):
        return None
    first = leaks[0]
    message = f"Short memory: at the start, {layer(first.node.layer)} {first.symptom}. Earlier inputs are lost."
    layers, advice = layers_of(leak.node for leak in leaks), () if first.edits else (BY_HAND,)
    return Finding("short-memory", "warning", "init", message, layers, evidence=first.evidence, advice=advice)


def at_start(context: RuleContext) -> Finding | None:
    """One batch does decide where the samples differ only early on, so that all of them get the same output."""
    graph = context.graph
    if graph.end is None or not graph.end.rms or any(weight.is_zero for weight in graph.weights_of(graph.end)):
        return None
    share = ratio(graph.end.signal, graph.end.rms)
    if (
        share is None
        or share > context.limits.remembered
        or not any(node.signal or node.rms is None for node in graph.inputs)
    ):
        return None
    finding = in_hindsight(context)
    return finding and replace(finding, message=f"{finding.message} Every sample gets the same output.")


def remedy(context: RuleContext) -> Remedy:
    edits = [edit for leak in _leaks(context) for edit in leak.edits]
    return Remedy(edits=edits, advice="Start with a memory about as long as the sequence:")


_RULE = Rule("short-memory", at_start, "start", Rank.START + 52, leads_to=("stall",), remedy=remedy)
RULES = (_RULE, as_suspect(_RULE, in_hindsight))
