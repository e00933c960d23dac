"""Candidate repairs, from the smallest and most conventional change to the largest."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

from initwatch.analysis.graph import Graph
from initwatch.analysis.zeros import gates_in_series, stuck_weights
from initwatch.dataflow import DRAWN_ROLES, Weight
from initwatch.planning.edits import Edit, filled, normal
from initwatch.planning.schemes import TABLE_STD, Schemes, Style, tied_std
from initwatch.rules.start.garbage import is_garbage
from initwatch.rules.start.off_scale import drowned_signal
from initwatch.rules.thresholds import Thresholds

REPAIR_STYLE = Style(small_head=False, damp_branches=True, gentle_loops=True)
"""A level head: a small one would make the layers before it wait, which a rescued run has no need to."""
FADING = frozenset({"vanishing", "collapse", "dead-units"})
FAR_LARGER, FAR_SMALLER = 4.0, 0.05
"""Beside the scheme's scale. Conventional inits, from std 0.02 to He before a tanh, lie between the two."""
CLOSE_ENOUGH = 1.1
REST_RANGE = (0.02, 30.0)
"""What the untouched plain layers may multiply a signal by, for a targeted change to be enough."""
NEUTRAL_VALUES = {"gain": 1, "scale": 1, "running-variance": 1}


@dataclass(frozen=True)
class Plan:
    edits: tuple[Edit, ...]
    is_targeted: bool = False

    @property
    def action(self) -> str | None:
        """The scheme that most of its drawn weights follow."""
        drawn = [edit for edit in self.edits if edit.std]
        votes = Counter(edit.action for edit in drawn or self.edits if edit.action)
        return max(votes, key=lambda action: (votes[action], action != "scale-residual"), default=None)

    def direction(self, symptoms: Collection[str]) -> tuple[str | None, float | None]:
        """Which way the scale must go, and about how far."""
        shifts = [_excess(edit) for edit in self.edits if edit.std and edit.action != "reinitialize"]
        shifts = shifts or [e.weight.rms for e in self.edits if e.weight.role in ("gain", "scale") and e.weight.rms > 0]
        if not (shifts := [shift for shift in shifts if not math.isnan(shift)]):
            return None, None
        typical = median(shifts)
        if 1 / CLOSE_ENOUGH < typical < CLOSE_ENOUGH:
            return "increase-variance" if FADING.intersection(symptoms) else "decrease-variance", None
        if typical < 1:
            return "increase-variance", 1 / typical if typical else None
        return "decrease-variance", typical


def _excess(edit: Edit) -> float:
    """The weight's present size over the size that the edit would give it."""
    weight = edit.weight
    return weight.rms * ((weight.multiplier or 1.0) if weight.magnitude else 1.0) / (edit.std or 1.0)


class Planner:
    def __init__(self, graph: Graph, symptoms: Collection[str], limits: Thresholds) -> None:
        self._graph, self._symptoms, self._limits = graph, set(symptoms), limits
        self._schemes = Schemes(graph, REPAIR_STYLE)
        self._stuck = {weight.name for weight in stuck_weights(graph)}
        if "vanishing" in symptoms and len(gates := gates_in_series(graph)) >= limits.zero_gates:
            self._stuck.update(gate.name for gate in gates)

    def plans(self, *, protect: bool) -> Iterator[Plan]:
        """With `protect`, weights that are frozen, trained or perhaps trained are left as they are."""
        watched = (weight for weight in self._graph.weights.values() if weight.layer in self._graph.selected)
        free = {weight.name for weight in watched if not (protect and self._is_protected(weight))}
        defects = [edit for edit in self._defects() if edit.name in free]
        outliers = [edit for edit in self._outliers() if edit.name in free]
        targeted = self._plan([*defects, *outliers], free, is_targeted=True)
        # Where the head is the only layer far off, the rest may be somebody's work that we failed to recognise.
        head = [edit for edit in outliers if edit.name in self._graph.head_weights and edit.weight.gain > FAR_LARGER**2]
        others = [edit for edit in outliers if edit not in head and edit.weight.gain > FAR_LARGER]
        smallest = self._plan([*defects, *head], free, is_targeted=True)
        everything = [self._plan([*self._redrawn(schemes), *defects], free) for schemes in self._styles()]
        first = [smallest, targeted] if head and not others else [targeted]
        ordered = [*filter(self._is_enough, first), *everything]
        yield from (plan for plan in dict.fromkeys(ordered) if plan.edits)

    def _styles(self) -> Iterator[Schemes]:
        critical = Schemes(self._graph, replace(REPAIR_STYLE, critical=True))
        sigmoids = sum(
            node.operation == "sigmoid"
            for trunk in self._graph.trunks[:1]
            for s in trunk
            if s.is_plain
            for node in s.nodes
        )
        # Each sigmoid under plain Xavier passes on a quarter of the signal, so from a few on it cannot be the answer.
        yield from (critical, self._schemes) if sigmoids > 2 else (self._schemes, critical)

    def _plan(self, edits: Iterable[Edit], free: set[str], *, is_targeted: bool = False) -> Plan:
        chosen: dict[str, Edit] = {}
        for edit in self._schemes.with_companions(edit for edit in edits if edit.name in free):
            if edit.name in free:
                chosen.setdefault(edit.name, edit)
        return Plan(tuple(chosen.values()), is_targeted)

    def _is_protected(self, weight: Weight) -> bool:
        if weight.role not in DRAWN_ROLES and self._is_garbage(weight):
            return False
        frozen = not weight.trainable and not weight.is_buffer and not weight.is_constant
        return weight.trained is not False or (frozen and not self._is_garbage(weight))

    def _is_garbage(self, weight: Weight) -> bool:
        return is_garbage(weight, self._limits.garbage)

    @cached_property
    def _matrices(self) -> list[Weight]:
        return [
            weight for weight in self._graph.weights.values() if weight.role in DRAWN_ROLES and not weight.is_buffer
        ]

    @cached_property
    def _standard(self) -> dict[str, Edit]:
        return {weight.name: self._schemes.edit(weight) for weight in self._matrices}

    @cached_property
    def _plain_trunk(self) -> set[str]:
        """Matrices whose scale passes straight on to the output."""
        stages = (
            stage for trunk in self._graph.trunks for stage in trunk if stage.is_plain and not stage.is_normalised
        )
        return {w.name for stage in stages for w in self._graph.weights_of(stage.weighted[0], ["matrix"])}

    def _is_enough(self, targeted: Plan) -> bool:
        drawn = [edit for edit in targeted.edits if edit.std]
        if len(drawn) > 2 and targeted.action != "scale-residual":
            # Several that stand out are often only the worst of a whole model drawn at one wrong scale.
            names = {edit.name for edit in drawn}
            left = (weight for weight in self._matrices if weight.name not in names and weight.trained is False)
            if 2 * len(drawn) > len(self._matrices) or any(
                w.role == "matrix" and w.gain > FAR_LARGER / 2 for w in left
            ):
                return False
        rest = (
            self._standard[name] for name in self._plain_trunk - {edit.name for edit in drawn} if name in self._standard
        )
        shifts = [_excess(edit) for edit in rest if edit.weight.trained is False and edit.weight.rms > 0]
        total = sum(map(math.log, shifts))
        if self._symptoms == {"first-loss"}:  # a small head would only hide the growth before it
            return total < math.log(FAR_LARGER)
        return not self._symptoms & {*FADING, "exploding"} or math.log(REST_RANGE[0]) < total < math.log(REST_RANGE[1])

    def _defects(self) -> Iterator[Edit]:
        """Values that are wrong at any scale."""
        everything_zeroed = any(self._graph.weights[name].role == "gain" for name in self._stuck)
        # Leftover memory can hold plausible values too, so one bad tensor condemns its layer.
        unset = {weight.layer for weight in self._graph.weights.values() if self._is_garbage(weight) and weight.layer}
        for weight in self._graph.weights.values():
            is_unset = self._is_garbage(weight) or (
                weight.layer in unset and weight.role not in DRAWN_ROLES | {"buffer"}
            )
            is_broken = is_unset or (weight.name in self._stuck and not self._stays_a_gate(weight))
            if weight.name in self._standard:
                is_blank = weight.role == "embedding" and weight.is_constant and (not weight.is_zero or self._stuck)
                is_flat = weight.identical_units and (not weight.is_zero or self._is_hidden_zero(weight))
                if is_broken or is_blank or is_flat:
                    edit = self._standard[weight.name]
                    yield replace(edit, action="reinitialize") if self._is_garbage(weight) else edit
            elif is_broken or (weight.role == "running-variance" and weight.is_zero and (everything_zeroed or unset)):
                yield self._neutral(weight)
            elif weight.role in ("gain", "scale") and weight.multiplier == 1 and self._is_wrong_gain(weight):
                yield filled(weight, 1, "reinitialize")
            elif weight.role == "bias" and self._is_wrong_bias(weight):
                yield filled(weight, 0, "reset-bias")

    def _is_hidden_zero(self, weight: Weight) -> bool:
        node = self._graph.node_of(weight)
        is_gate = node.index in self._graph.branch_ends or self._stays_a_gate(weight)
        return "identical-units" in self._symptoms and not is_gate

    def _stays_a_gate(self, weight: Weight) -> bool:
        """The second of two zero factors, as in LoRA: it wakes by itself once the first is drawn."""
        graph = self._graph
        node = graph.node_of(weight)
        below = graph.consumers[node.index]
        below = graph.consumers[below[0].index] if below and below[0].kind == "scale" else below
        is_added = any(n.kind == "sum" and any(graph.nodes[i].rms for i in n.inputs) for n in below)
        source = graph.nodes[node.inputs[0]] if node.inputs else node
        return (
            is_added
            and source.kind == "dense"
            and source is not node
            and bool(self._stuck.intersection(source.weights))
        )

    def _neutral(self, weight: Weight) -> Edit:
        if weight.role in ("shift", "other") and len(weight.shape) > 1:
            return normal(weight, TABLE_STD, "reinitialize")
        return filled(weight, NEUTRAL_VALUES.get(weight.role, 0) * (weight.multiplier is not None), "reinitialize")

    def _is_wrong_gain(self, weight: Weight) -> bool:
        if weight.role == "scale":  # a large one is right after a small signal, as a cosine classifier's is
            result = self._graph.node_of(weight).rms or 0.0
            return weight.trainable and weight.rms > FAR_LARGER and result > self._limits.exploding_forward
        if weight.is_zero:
            return False
        is_faint = weight.rms < 0.2 and bool(self._symptoms & FADING)
        return weight.rms > FAR_LARGER or is_faint or (weight.std > abs(weight.mean) and not weight.trained)

    def _is_wrong_bias(self, weight: Weight) -> bool:
        if self._schemes.is_deliberate(weight) and not ("first-loss" in self._symptoms and weight.std > FAR_LARGER):
            return False
        return weight.rms > 0.9 or abs(weight.mean) > 0.4

    def _outliers(self) -> Iterator[Edit]:
        """Matrices whose scale stands out, in the direction that the symptoms point to."""
        graph, symptoms = self._graph, self._symptoms
        grows = not symptoms & FADING or bool(symptoms & {"exploding", "off-scale", "saturated-units"})
        small_heads = Schemes(graph, replace(REPAIR_STYLE, small_head=True))
        found = False
        yield from self._loud_positions()
        for name, edit in self._standard.items():
            weight, excess = edit.weight, _excess(edit)
            if weight.multiplier is None or weight.is_zero:
                continue
            compounds = (self._schemes.is_loop(weight) and grows) or (
                edit.action == "scale-residual" and bool(symptoms & {"residual-growth", "exploding", "first-loss"})
            )
            # A normalised branch is drawn small only to help it along, so its own size is judged without that.
            is_damped = edit.action != "scale-residual" and graph.node_of(weight).index in graph.branch_ends
            too_large = (weight.gain if is_damped else excess) > (CLOSE_ENOUGH if compounds else FAR_LARGER)
            if weight.role == "embedding" and not self._schemes.is_tied(weight):
                too_large &= weight.rms > FAR_LARGER or self._shrinks_tokens
            if (too_large and grows) or (excess < FAR_SMALLER and name in self._plain_trunk and not grows):
                found = True
                yield small_heads.edit(weight) if too_large and name in graph.head_weights else edit
        if not found and symptoms == {"first-loss"}:
            yield from (small_heads.edit(weight) for weight in self._matrices if weight.name in graph.head_weights)

    @cached_property
    def _shrinks_tokens(self) -> bool:
        return any(self._schemes.is_tied(e.weight) and _excess(e) > FAR_LARGER for e in self._standard.values())

    def _loud_positions(self) -> Iterator[Edit]:
        """Position tables and class tokens, where they would drown the tokens that they are added to."""
        for weight in self._graph.weights.values():
            if drowned := drowned_signal(self._graph, weight, self._limits):
                yield normal(weight, drowned)
            elif weight.role == "shift" and weight.shape:
                std = tied_std(weight.shape[-1])
                if weight.rms > FAR_LARGER * (std if self._shrinks_tokens else 1.0):
                    yield normal(weight, std)

    def _redrawn(self, schemes: Schemes) -> Iterator[Edit]:
        """Every matrix that is neither a gate nor already what the scheme would draw."""
        for weight in self._matrices:
            edit = schemes.edit(weight)
            excess = _excess(edit)
            is_gate = weight.is_zero and (weight.name not in self._stuck or self._stays_a_gate(weight))
            is_right = 1 / CLOSE_ENOUGH < excess < CLOSE_ENOUGH and abs(weight.mean) < 0.3 * weight.std
            is_fine_table = weight.role == "embedding" and 0.01 < excess < FAR_LARGER
            if not (is_gate or is_fine_table or (is_right and not edit.centred) or weight.multiplier is None):
                yield edit
        yield from self._loud_positions()
