"""Parameters and buffers that nobody initialised, as `to_empty` and `torch.empty` leave them."""

from __future__ import annotations

import math
from dataclasses import replace

from initwatch.dataflow import DRAWN_ROLES, Weight
from initwatch.findings import Advice, Finding
from initwatch.planning.edits import Edit, restored
from initwatch.planning.plans import Remedy
from initwatch.planning.schemes import Schemes
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_of, listed, number
from initwatch.rules.rule import Rank, Rule

BUFFER_ALLOWANCE = 1e8
"""How much larger than a parameter a buffer may be: it may hold the variance of raw data."""
SMALLEST_DRAWN = 1e-24
"""No scheme draws a matrix this small, while pointers and small integers, read as floats, are smaller still."""


def _is_constant(weight: Weight) -> bool:
    """A value that somebody chose for a purpose that we cannot know: a buffer, or a frozen parameter in its place."""
    return weight.role == "buffer" or (not weight.trainable and weight.role in ("shift", "scale", "other"))


def is_garbage(weight: Weight, limit: float) -> bool:
    if math.isnan(weight.highest):
        return True
    if _is_constant(weight):  # masks and running minima hold infinities on purpose
        return limit * BUFFER_ALLOWANCE < weight.highest < math.inf
    if weight.role == "running-variance":
        return weight.lowest < 0 or weight.highest > limit * BUFFER_ALLOWANCE
    largest = weight.highest if weight.role in ("shift", "other") else max(weight.highest, -weight.lowest)
    return largest > limit or (0 < largest < SMALLEST_DRAWN and weight.role in ("matrix", "gain", "embedding"))


def check(context: RuleContext) -> Finding | None:
    graph = context.graph
    bad = [w for w in graph.weights.values() if is_garbage(w, context.limits.garbage) and w.layer in graph.selected]
    if not bad:
        return None
    first = bad[0]
    span = f"runs from {number(first.lowest)} to {number(first.highest)}"
    values = "holds NaN" if math.isnan(first.highest) else span
    message = (
        f"Uninitialised values in {listed([weight.name for weight in bad])}: {first.name} {values}. "
        "Memory from to_empty() or torch.empty() looks like this."
    )
    evidence = {"lowest": first.lowest, "highest": first.highest}
    unknown = [weight.name for weight in bad if _replacement(Schemes(graph), weight) is None]
    by_hand = Advice("reinitialize", f"Compute {listed(unknown)} again as the module's constructor does, or load it.")
    advice = (by_hand,) * bool(unknown)
    return Finding("garbage", "error", "init", message, layers_of(bad), evidence=evidence, advice=advice)


def remedy(context: RuleContext) -> Remedy:
    """Leftover memory can hold plausible values too, so a layer with one bad tensor has all its vectors reset."""
    graph, schemes = context.graph, Schemes(context.graph)
    bad = [weight for weight in graph.weights.values() if is_garbage(weight, context.limits.garbage)]
    layers = {weight.layer for weight in bad} - {""}
    doubtful = [w for w in graph.weights.values() if w.layer in layers and w.role not in DRAWN_ROLES and w.trainable]
    statistics = [
        w
        for w in graph.weights.values()
        if w.role.startswith("running") and (w.layer in layers or (w.role == "running-variance" and w.is_zero))
    ]
    edits = [edit for weight in (*bad, *statistics) if (edit := _replacement(schemes, weight))]
    return Remedy(edits=[*edits, *(replace(schemes.edit(w), is_lossless=not w.trained) for w in doubtful)])


def _replacement(schemes: Schemes, weight: Weight) -> Edit | None:
    """A frozen matrix should have been loaded, and one NaN does not make a trained one worthless."""
    if weight.is_buffer or _is_constant(weight):
        return restored(weight)
    is_lossless = weight.role not in DRAWN_ROLES or (weight.trainable and not weight.trained)
    return replace(schemes.edit(weight), action="reinitialize", is_lossless=is_lossless)


RULES = (Rule("garbage", check, "start", Rank.START + 10, remedy=remedy),)
