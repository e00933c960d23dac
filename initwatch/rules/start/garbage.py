"""Parameters and buffers that nobody initialised, as `to_empty` and `torch.empty` leave them."""

from __future__ import annotations

import math

from initwatch.dataflow import Weight
from initwatch.findings import Finding
from initwatch.rules.context import RuleContext
from initwatch.rules.phrases import layers_of, listed, number
from initwatch.rules.rule import Rank, Rule


def is_garbage(weight: Weight, limit: float) -> bool:
    if math.isnan(weight.highest):
        return True
    if weight.role == "buffer":  # masks and running minima hold infinities on purpose
        return limit**2 < weight.highest < math.inf
    if weight.role == "running-variance":
        return weight.lowest < 0 or weight.highest > limit**2
    largest = weight.highest if weight.role in ("shift", "other") else max(weight.highest, -weight.lowest)
    # Pointers and small integers, read as floats, are subnormal.
    return largest > limit or (0 < largest < limit**-3 and weight.role in ("matrix", "gain", "embedding"))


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
    return Finding("garbage", "error", "init", message, layers_of(bad), evidence=evidence)


RULES = (Rule("garbage", check, "start", Rank.START + 10),)
