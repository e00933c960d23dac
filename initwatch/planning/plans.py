"""Candidate repairs, from the smallest and most conventional change to the largest."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median
from typing import Literal

from initwatch.analysis.gains import Chain
from initwatch.analysis.graph import Graph
from initwatch.dataflow import DRAWN_ROLES, Weight
from initwatch.planning.edits import Edit, filled, normal
from initwatch.planning.schemes import REPAIR_STYLE, Schemes, tied_std

Direction = Literal["increase-variance", "decrease-variance"]
LARGER: Direction = "increase-variance"
SMALLER: Direction = "decrease-variance"

FAR_LARGER, FAR_SMALLER = 4.0, 0.05
"""Beside the scheme's scale. Conventional inits, from std 0.02 to He before a tanh, lie between the two."""
CLOSE_ENOUGH = 1.1
LEVEL_ENOUGH = (0.02, 30.0)
"""What a stack may multiply a signal by and still train at an ordinary pace."""
OFF_CENTRE = 0.3
"""A mean of this share of the std makes a matrix more than a draw at the wrong scale."""
SMALLEST_TABLE = 0.01
"""Beside the scheme's scale. Embeddings of std 0.02 are as usual as those of std 1."""
FAINT_GAIN = 0.2
LARGE_BIAS, SHIFTED_BIAS = 0.9, 0.4
"""The size and the mean from which a bias outweighs a signal of size 1. torch's default stays below both."""
MOST_SIGMOIDS = 2
"""In a row under plain Xavier, where each passes on a quarter of the signal."""
FEW_OUTLIERS = 2


@dataclass(frozen=True)
class Remedy:
    """What one rule asks of a repair."""

    direction: Direction | None = None
    """Which way the matrices' scale must go; None if the fault is not one of scale."""
    edits: Sequence[Edit] = ()
    """Changes that the fault calls for, whatever else is done."""
    fallback: Sequence[Edit] = ()
    """Changes to make if nothing stands out."""
    shrinks_branches: bool = False
    """Residual branches must come down to their scheme's scale, even from close by."""
    rest_gain: tuple[float, float] = (0.0, math.inf)
    """What the untouched layers may multiply a signal by, for a change to a few layers to be enough."""
    advice: str | None = None
    """Introduces the code, where that is `edits` alone."""


@dataclass(frozen=True)
class Plan:
    edits: tuple[Edit, ...]
    is_targeted: bool = False
    advice: str | None = None

    @property
    def is_lossless(self) -> bool:
        return all(edit.is_lossless for edit in self.edits)

    @property
    def action(self) -> str | None:
        """The scheme that most of its drawn weights follow."""
        drawn = [edit for edit in self.edits if edit.std]
        votes = Counter(edit.action for edit in drawn or self.edits if edit.action)
        return max(votes, key=lambda action: (votes[action], action != "scale-residual"), default=None)

    def direction(self, wanted: Direction) -> tuple[Direction | None, float | None]:
        """Which way it moves the scale, and about how far."""
        shifts = [_excess(edit) for edit in self.edits if edit.std and edit.action != "reinitialize"]
        shifts = shifts or [e.weight.rms for e in self.edits if e.weight.role in ("gain", "scale") and e.weight.rms > 0]
        if not (shifts := [shift for shift in shifts if not math.isnan(shift)]):
            return None, None
        typical = median(shifts)
        if 1 / CLOSE_ENOUGH < typical < CLOSE_ENOUGH:
            return wanted, None
        if typical < 1:
            return LARGER, 1 / typical if typical else None
        return SMALLER, typical


def _excess(edit: Edit) -> float:
    """The weight's present size over the size that the edit would give it."""
    weight = edit.weight
    return weight.rms * ((weight.multiplier or 1.0) if weight.magnitude else 1.0) / (edit.std or 1.0)


def _is_protected(weight: Weight) -> bool:
    return weight.trained is not False or not weight.trainable


class Planner:
    """Turns the remedies of one fault's rules, the root cause's first, into plans."""

    def __init__(self, graph: Graph, remedies: Sequence[Remedy]) -> None:
        self._graph, self._remedies, self._schemes = graph, remedies, Schemes(graph)
        directions = {remedy.direction for remedy in remedies}
        self.is_about_scale = any(remedy.direction for remedy in remedies[:1])
        self._fades = LARGER in directions
        self._grows = SMALLER in directions or not self._fades
        self.direction = LARGER if self._fades else SMALLER if SMALLER in directions else None

    def plans(self, *, protect: bool, spared: Collection[str] = ()) -> Iterator[Plan]:
        """`protect` leaves frozen and trained weights as they are. Buffers and `spared` are always left."""
        watched = (weight for weight in self._graph.weights.values() if weight.layer in self._graph.selected)
        asked = [edit for remedy in self._remedies for edit in remedy.edits]
        lossless = {edit.name for edit in asked if edit.is_lossless}
        kept = {w.name for w in self._graph.weights.values() if w.is_buffer or (protect and _is_protected(w))}
        free = {weight.name for weight in watched} - (kept.union(spared) - lossless)
        defects = [edit for edit in (*asked, *self._defects()) if edit.name in free]
        outliers = [edit for edit in self._outliers() if edit.name in free]
        if not (defects or outliers):
            outliers = [edit for remedy in self._remedies for edit in remedy.fallback]
        targeted = self._plan([*defects, *outliers], free, is_targeted=True)
        # Where the head is the only layer far off, the rest may be somebody's work that we failed to recognise.
        head = [edit for edit in outliers if edit.name in self._graph.head_weights and edit.weight.gain > FAR_LARGER**2]
        others = [edit for edit in outliers if edit not in head and edit.weight.gain > FAR_LARGER]
        smallest = self._plan([*defects, *head], free, is_targeted=True)
        everything = [self._plan([*asked, *self._redrawn(schemes), *defects], free) for schemes in self._styles()]
        first = [smallest, targeted] if head and not others else [targeted]
        own = [
            replace(self._plan(r.edits, free, is_targeted=True), advice=r.advice)
            for r in self._remedies[:1]
            if r.direction is None
        ]
        ordered = [*own, *filter(self._is_enough, first), *everything]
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
        yield from (critical, self._schemes) if sigmoids > MOST_SIGMOIDS else (self._schemes, critical)

    def _plan(self, edits: Iterable[Edit], free: set[str], *, is_targeted: bool = False) -> Plan:
        chosen: dict[str, Edit] = {}
        for edit in self._schemes.with_companions(edit for edit in edits if edit.name in free):
            if edit.name in free:
                chosen.setdefault(edit.name, edit)
        return Plan(tuple(chosen.values()), is_targeted)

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
        if len(drawn) > FEW_OUTLIERS and targeted.action != "scale-residual":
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
        gain = Chain([], shifts).total
        return all(remedy.rest_gain[0] <= gain <= remedy.rest_gain[1] for remedy in self._remedies)

    def _defects(self) -> Iterator[Edit]:
        """Values that are wrong at any scale."""
        for weight in self._graph.weights.values():
            if weight.name in self._standard:
                is_flat = weight.identical_units or (weight.role == "embedding" and weight.is_constant)
                if is_flat and not weight.is_zero:
                    yield self._standard[weight.name]
            elif weight.role in ("gain", "scale") and weight.multiplier == 1 and self._is_wrong_gain(weight):
                yield filled(weight, 1, "reinitialize")
            elif weight.role == "bias" and self._is_wrong_bias(weight):
                yield filled(weight, 0, "reset-bias")

    def _is_wrong_gain(self, weight: Weight) -> bool:
        if weight.role == "scale":  # a large one is right after a small signal, as a cosine classifier's is
            result = self._graph.node_of(weight).rms or 0.0
            return weight.trainable and weight.rms > FAR_LARGER and result > LEVEL_ENOUGH[1]
        if weight.is_zero:
            return False
        is_faint = weight.rms < FAINT_GAIN and self._fades
        return weight.rms > FAR_LARGER or is_faint or (weight.std > abs(weight.mean) and not weight.trained)

    def _is_wrong_bias(self, weight: Weight) -> bool:
        return (weight.rms > LARGE_BIAS or abs(weight.mean) > SHIFTED_BIAS) and not self._schemes.is_deliberate(weight)

    def _outliers(self) -> Iterator[Edit]:
        """Matrices whose scale stands out, in the direction that the symptoms point to."""
        graph, grows = self._graph, self._grows
        shrinks_branches = any(remedy.shrinks_branches for remedy in self._remedies)
        small_heads = Schemes(graph, replace(REPAIR_STYLE, small_head=True))
        yield from self._loud_positions()
        for name, edit in self._standard.items():
            weight, excess = edit.weight, _excess(edit)
            if weight.multiplier is None or weight.is_zero:
                continue
            compounds = (self._schemes.is_loop(weight) and grows) or (
                edit.action == "scale-residual" and shrinks_branches
            )
            # A normalised branch is drawn small only to help it along, so its own size is judged without that.
            is_damped = edit.action != "scale-residual" and graph.node_of(weight).index in graph.branch_ends
            too_large = (weight.gain if is_damped else excess) > (CLOSE_ENOUGH if compounds else FAR_LARGER)
            if weight.role == "embedding" and not self._schemes.is_tied(weight):
                too_large &= weight.rms > FAR_LARGER or self._shrinks_tokens
            if (too_large and grows) or (excess < FAR_SMALLER and name in self._plain_trunk and not grows):
                yield small_heads.edit(weight) if too_large and name in graph.head_weights else edit

    @cached_property
    def _shrinks_tokens(self) -> bool:
        return any(self._schemes.is_tied(e.weight) and _excess(e) > FAR_LARGER for e in self._standard.values())

    def _loud_positions(self) -> Iterator[Edit]:
        """Position tables and class tokens, where they would drown the tokens that they are added to."""
        for weight in self._graph.weights.values():
            if weight.role == "shift" and len(weight.shape) > 1:
                std = tied_std(weight.shape[-1])
                if weight.rms > FAR_LARGER * (std if self._shrinks_tokens else 1.0):
                    yield normal(weight, std)

    def _redrawn(self, schemes: Schemes) -> Iterator[Edit]:
        """Every matrix that is neither a deliberate zero nor already what the scheme would draw."""
        for weight in self._matrices:
            edit = schemes.edit(weight)
            excess = _excess(edit)
            is_right = 1 / CLOSE_ENOUGH < excess < CLOSE_ENOUGH and abs(weight.mean) < OFF_CENTRE * weight.std
            is_fine_table = weight.role == "embedding" and SMALLEST_TABLE < excess < FAR_LARGER
            if not (weight.is_zero or is_fine_table or (is_right and not edit.centred) or weight.multiplier is None):
                yield edit
        yield from self._loud_positions()
