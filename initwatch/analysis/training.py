"""Tell trained weights from freshly drawn ones, by their values alone."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from initwatch.dataflow import DRAWN_ROLES, Weight, unnumbered

TRAINED_SIGMAS, UNSURE_SIGMAS = 6.0, 4.75
"""Of the correlation between a matrix's rows. A random one passes the lower mark once in a million times."""
FEWEST_ROWS = 8
"""With fewer, a trained matrix can pass for a random one."""
TRAINED_GAINS = (0.03, 20.0)
"""Training leaves no matrix far outside these, so one that is, and looks random, must be new."""
TRAINED_SHARE = 1 / 3
"""Of a pretrained model's weights, as adapters and a head are fresh. One structured table in a new model is less."""


def looks_trained(weight: Weight) -> bool | None:
    """Judge one matrix by itself. None if it is too small, or too close to the mark, to tell."""
    if weight.row_correlation is None:
        return False
    sigmas, rows = weight.row_correlation
    return True if sigmas > TRAINED_SIGMAS else None if sigmas > UNSURE_SIGMAS or rows < FEWEST_ROWS else False


def mostly_trained(weights: Iterable[Weight]) -> bool:
    matrices = [weight for weight in weights if weight.role in DRAWN_ROLES and not weight.is_buffer]
    trained = sum(math.prod(weight.shape) for weight in matrices if looks_trained(weight))
    return trained > TRAINED_SHARE * sum(math.prod(weight.shape) for weight in matrices)


def possibly_trained(weights: Collection[Weight]) -> set[str]:
    """The tensors of layers whose matrix is too small to tell, unless the rest of the model is plainly fresh."""
    own = {w: looks_trained(w) for w in weights if w.role in DRAWN_ROLES and not w.is_buffer}
    if False in own.values() and True not in own.values():
        return set()
    layers = {weight.layer for weight, verdict in own.items() if verdict is None}
    return {weight.name for weight in weights if weight.layer in layers and not weight.is_constant}


def with_training(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Fill in `trained`, for weights in order of first use.

    Vectors, small matrices and some large ones look random even when trained, so their neighbours decide for them.
    """
    matrices = [w for w in weights.values() if w.role in DRAWN_ROLES]
    trained = [w for w in matrices if looks_trained(w) and not w.is_buffer]
    is_pretrained = mostly_trained(matrices)
    kin = {(unnumbered(weight.name), weight.shape) for weight in trained}
    verdicts: dict[str, bool | None] = {}
    is_inside = is_pretrained
    for weight in matrices:
        own = looks_trained(weight)
        plausible = weight.role == "embedding" or TRAINED_GAINS[0] < weight.gain < TRAINED_GAINS[1]
        is_among_trained = is_inside or own is None or (unnumbered(weight.name), weight.shape) in kin
        doubtful = is_pretrained and plausible and is_among_trained and not weight.is_constant
        verdicts[weight.name] = own or (None if doubtful else False)
        is_inside = is_inside and weight is not trained[-1]
    by_layer = {weight.layer: verdicts[weight.name] for weight in matrices}
    return {
        name: replace(w, trained=verdicts.get(name, not w.is_constant and by_layer.get(w.layer, is_pretrained)))
        for name, w in weights.items()
    }
