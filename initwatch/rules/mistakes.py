"""Builds the finding for a mistake that is made at one place in the code."""

from __future__ import annotations

from initwatch.dataflow import Node, Place
from initwatch.findings import Advice, Cause, Finding


def mistake(
    rule: str, place: Node | Place, message: str, advice: Advice, cause: Cause = "code", **evidence: float
) -> Finding:
    layers = () if place.layer is None else (place.layer,)
    return Finding(rule, "warning", cause, message, layers, evidence=evidence, advice=(advice,), source=place.source)
