"""The words that rules share."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from initwatch.analysis.graph import Stage
from initwatch.dataflow import Node, Weight
from initwatch.findings import Advice, Cause
from initwatch.records import StepRecord

ACTIVATION_NAMES = {
    "relu": "ReLU",
    "leaky_relu": "LeakyReLU",
    "gelu": "GELU",
    "silu": "SiLU",
    "elu": "ELU",
    "relu6": "ReLU6",
}

LOWER_RATE = Advice("lower-learning-rate", "Lower the learning rate.")
RAISE_RATE = Advice("raise-learning-rate", "Raise the learning rate.")
"""The engine puts a number to these two."""
NORMALISE_INPUTS = Advice(
    "normalize-inputs",
    "Standardise the inputs with the training set's mean and standard deviation.",
    "x = (x - train_mean) / train_std",
)
CLIP = Advice(
    "clip-gradients",
    "Look at the batches just before this step, and clip the gradients.",
    "torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)",
)


def damage_advice(cause: Cause) -> tuple[Advice, ...]:
    if cause == "data":
        return NORMALISE_INPUTS, LOWER_RATE
    return (LOWER_RATE, CLIP) if cause == "learning-rate" else (CLIP, LOWER_RATE)


def damage_reason(cause: Cause) -> str:
    reasons = {
        "learning-rate": "The start was sound, and the updates are large: the learning rate is too high.",
        "data": "The weights started soundly, but the inputs are far from unit scale.",
    }
    return reasons.get(cause, "Neither the start nor the size of the updates explains it.")


def number(value: float) -> str:
    """Two digits, as a person would write them: 0.41, 130, 3e-8."""
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    if 1e-3 <= abs(value) < 1e5:
        return f"{float(f'{value:.2g}'):,g}"
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa.removesuffix('.0')}e{int(exponent)}"


def layer(name: str | None) -> str:
    return "the loss" if name is None else f"layer {name}" if name else "the top-level module"


def layers_of(items: Iterable[Node | Weight]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(item.layer for item in items if item.layer is not None))


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(name or "(model)" for name in names[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"


def layers_listed(names: Sequence[str]) -> str:
    return layer(names[0]) if len(names) == 1 else f"layers {listed(names)}"


def typical_stage(stages: Sequence[Stage], record: StepRecord) -> str:
    """Such as "Linear + ReLU"."""
    return Counter(_stage_name(stage, record) for stage in stages).most_common(1)[0][0]


def _stage_name(stage: Stage, record: StepRecord) -> str:
    if len(stage.weighted) > 1:
        return "block"
    stats = record.layers.get(stage.weighted[0].layer or "")
    activations = [node for node in stage.nodes if node.kind == "activation"]
    name = stats.kind if stats and stage.weighted[0].layer else "layer"
    if not activations or activations[0].layer == stage.weighted[0].layer:
        return name
    name += " + norm" * stage.is_normalised
    return f"{name} + {ACTIVATION_NAMES.get(activations[0].operation, activations[0].operation.capitalize())}"
