"""Structure in a tensor's values that a random draw lacks. Samples go to NumPy, whose small operations are quicker."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from initwatch.dataflow import OddRows

PATTERN_SAMPLE, FEWEST_IN_A_PATTERN = 512, 4
DISTINCT_SHARE = 0.25
"""A random draw has more distinct magnitudes than this share of the sample, even in bfloat16."""
SAMPLE_ROWS, SAMPLE_COLUMNS = 128, 1024
FEWEST_ROWS = 8
"""For the rows to show what a usual row, or a usual column, is like."""
ROW_GAP = 1.5
"""How far outside the range of the first half's norms a row must lie to stand apart."""
LARGEST_DRAWN = 1e8
TINY = 1e-30


def is_patterned(values: Tensor) -> bool:
    """Whether a formula made it: an identity, a Fourier basis, a range, or a few values in blocks."""
    if values.numel() < FEWEST_IN_A_PATTERN:
        return False
    sample = _array(values[: 1 + PATTERN_SAMPLE * len(values) // values.numel()]).ravel()[:PATTERN_SAMPLE]
    filled = np.abs(sample[sample != 0])
    is_sorted = values.dim() == 1 and ((sample[1:] >= sample[:-1]).all() or (sample[1:] <= sample[:-1]).all())
    return bool(is_sorted or _distinct(filled) <= max(DISTINCT_SHARE * len(filled), 1))


@np.errstate(all="ignore")
def odd_rows(values: Tensor) -> OddRows | None:
    """The last rows of a matrix, if they are all far larger, or all far smaller, than those of its first half."""
    half = len(values) // 2
    if values.dim() != 2 or half < FEWEST_ROWS:
        return None
    old = np.sort(_sizes(_array(values[: half : 1 + half // SAMPLE_ROWS])))
    low, usual, high = old[len(old) // 20] / ROW_GAP, old[len(old) // 2], old[-1] * ROW_GAP
    last = _sizes(_array(values[-1:]))[0]
    if not (last < low or last > high) or not usual:
        return None
    sizes = _array(values[half:].norm(dim=1))[::-1] / math.sqrt(values.shape[1])
    count = max(int((sizes < low if last < low else sizes > high).cumprod().sum()), 1)
    return OddRows(len(values) - count, float(np.median(sizes[:count])), float(usual))


@np.errstate(all="ignore")
def row_correlation(values: Tensor) -> tuple[float, int] | None:
    """How many standard deviations more alike the rows are than a random draw's, and how many were compared.

    The rows of a random draw are uncorrelated, whatever its distribution. Training correlates them.
    """
    matrix = values.reshape(len(values), -1) if values.dim() > 1 else values[None]
    matrix = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    stride = max(len(matrix) // SAMPLE_ROWS, 1)
    sample = _array(matrix[: stride * SAMPLE_ROWS : stride, :SAMPLE_COLUMNS])
    sample = np.where(np.isfinite(sample), sample, 0)
    if _distinct(sample.ravel()[:PATTERN_SAMPLE]) < min(sample.size // 2, 16) or np.abs(sample).max() > LARGEST_DRAWN:
        return None  # an identity, a pattern, or leftovers in memory
    sample = sample[sample.any(1)]
    rows, columns = sample.shape
    if rows < 2 or columns < 3:
        return 0.0, min(rows, columns)
    some = np.sort(sample.ravel()[:: 1 + sample.size // 4096 * 2])
    sample -= some[(len(some) - 1) // 2]
    sample /= np.abs(sample).max(1, keepdims=True) + TINY
    if rows >= FEWEST_ROWS:  # blocks drawn at different scales, as in a fused projection, are not structure
        sample /= _sizes(sample.T) + TINY
    sample -= sample.sum(1, keepdims=True) / columns
    sample /= _sizes(sample)[:, None] + TINY
    # NumPy's product would wake threads of its own, which then compete with torch's. Autocast leaves float64 alone.
    wide = torch.from_numpy(sample).double()
    cosines = (wide @ wide.T).numpy() / columns
    np.fill_diagonal(cosines, 0)
    overlap = float(np.square(cosines).sum()) * (columns - 1) / (rows * (rows - 1))
    # For a random draw, `overlap` is chi-squared over its degrees of freedom; its cube root is close to normal.
    variance = 4 / (9 * rows * (rows - 1))
    return (overlap ** (1 / 3) - 1 + variance) / math.sqrt(variance), rows


def _array(values: Tensor) -> np.ndarray:
    """A copy: memory that NumPy has seen can never be resized, which FSDP does to a gathered weight."""
    return values.detach().to("cpu", torch.float32, copy=True).numpy()


def _sizes(rows: np.ndarray) -> np.ndarray:
    """The RMS of each row."""
    return np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])


def _distinct(values: np.ndarray) -> int:
    ordered = np.sort(values)
    return 1 + int(np.count_nonzero(ordered[1:] != ordered[:-1]))
