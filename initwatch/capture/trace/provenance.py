"""Clues to who set a tensor: a pattern in its values, rows added later, and the initialiser that its module has."""

from __future__ import annotations

from torch import Tensor
from torch.nn.parallel import DataParallel, DistributedDataParallel

from initwatch.capture.model.index import ModuleInfo, join
from initwatch.dataflow import Initialiser, OddRows

PATTERN_SAMPLE, FEWEST_IN_A_PATTERN = 512, 4
DISTINCT_SHARE = 0.25
"""A random draw has more distinct magnitudes than this share of the sample, even in bfloat16."""
ROW_SAMPLE, FEWEST_OLD_ROWS = 256, 8
ROW_GAP = 1.5
"""How far outside the range of the first half's norms a row must lie to stand apart."""
OWN_INITIALISERS = ("reset_running_stats", "reset_parameters")
PARENT_INITIALISER = "_init_weights"
"""The convention of transformers and timm: a method of the model that takes one of its modules."""


def is_patterned(values: Tensor) -> bool:
    """Whether a formula made it: an identity, a Fourier basis, a range, or a few values in blocks."""
    sample = values[: 1 + PATTERN_SAMPLE * len(values) // values.numel()] if values.dim() else values
    sample = sample.flatten()[:PATTERN_SAMPLE].float().cpu()
    if len(sample) < FEWEST_IN_A_PATTERN:
        return False
    steps, filled = sample.diff(), sample[sample != 0].abs()
    is_sorted = values.dim() == 1 and bool((steps >= 0).all() or (steps <= 0).all())
    return is_sorted or len(filled.unique()) <= max(DISTINCT_SHARE * len(filled), 1)


def odd_rows(values: Tensor) -> OddRows | None:
    """The last rows of a matrix, if they are all far larger, or all far smaller, than those of its first half."""
    half = len(values) // 2
    if values.dim() != 2 or half < FEWEST_OLD_ROWS:
        return None
    old = values[: half : 1 + half // ROW_SAMPLE].float().norm(dim=1).cpu()
    low, high = float(old.quantile(0.05)) / ROW_GAP, float(old.max()) * ROW_GAP
    last = float(values[-1].float().norm())
    if not (last < low or last > high) or not old.median():
        return None
    norms = values[half:].norm(dim=1).float().cpu()
    count = int((norms < low if last < low else norms > high).flip(0).cumprod(0).sum())
    scale = values.shape[1] ** -0.5
    return OddRows(len(values) - count, float(norms[-count:].median()) * scale, float(old.median()) * scale)


def path_of(info: ModuleInfo) -> str:
    """The module's name with the wrappers inside the model spelt out, as `get_submodule` needs it."""
    if info.parent is None:
        return ""
    key = info.name[len(info.parent.name) :].lstrip(".")
    is_wrapped = isinstance(getattr(info.parent.module, key, None), DataParallel | DistributedDataParallel)
    return join(path_of(info.parent), key) + ".module" * is_wrapped


def initialiser_of(info: ModuleInfo) -> Initialiser | None:
    for method in OWN_INITIALISERS:
        if hasattr(type(info.module), method):
            return Initialiser(path_of(info), method)
    owner = next((above for above in info.lineage() if hasattr(type(above.module), PARENT_INITIALISER)), None)
    return Initialiser(path_of(info), PARENT_INITIALISER, path_of(owner)) if owner else None
