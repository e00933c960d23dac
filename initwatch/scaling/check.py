"""`check_scaling()`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Real
from typing import Any

from torch import nn
from tqdm import tqdm

from initwatch.scaling import verdict
from initwatch.scaling.measure import Sample, sample
from initwatch.scaling.result import Scaling, Series, Slopes
from initwatch.scaling.sweep import Sweep

SMALLEST_RANGE = 2.0
"""The largest size over the smallest. Over less, a wrong slope is lost in the noise between models."""
PROGRESS_DELAY = 3.0


def check_scaling(
    build: Callable[[Any], nn.Module],
    run: Callable[[nn.Module], Any],
    sizes: Iterable[float],
    *,
    optimizer: Callable[[nn.Module], Any],
    steps: int = 3,
    repeats: int = 3,
) -> Scaling:
    """Tell whether the initialisation and the learning rate will still suit a wider or deeper model.

    `build(size)` makes a model, `run(model)` returns its loss, and `optimizer(model)` makes its optimizer. For each
    size, `repeats` models are trained for `steps` steps. The random state is left as it was.
    """
    for name, function in {"build": build, "run": run, "optimizer": optimizer}.items():
        if not callable(function) or isinstance(function, nn.Module):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}")
    for name, count in {"steps": steps, "repeats": repeats}.items():
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}")
    samples: dict[float, list[Sample]] = {size: [] for size in _checked(sizes)}
    jobs = [(size, seed) for size in samples for seed in range(repeats)]
    for size, seed in tqdm(jobs, "initwatch: checking sizes", unit=" models", delay=PROGRESS_DELAY, leave=False):
        samples[size].append(sample(partial(build, size), run, optimizer, steps, seed))

    sweep, readings = Sweep(samples), (verdict.activation, verdict.update)
    if not sweep.is_deeper and next(sweep.growing_axes(), None) is None:
        raise ValueError("build(size) must make a wider or deeper model for a larger size, but no parameter grew")
    slopes = {layer: Slopes(*(sweep.slope(layer, read) for read in readings)) for layer in sweep.largest.kinds}
    series = {layer: Series(*(sweep.series(layer, read) for read in readings)) for layer in sweep.largest.kinds}
    return Scaling(sweep.sizes, slopes, series, list(verdict.findings(sweep)))


def _checked(sizes: Iterable[float]) -> list[float]:
    given = list(sizes) if isinstance(sizes, Iterable) else [sizes]
    if not all(isinstance(size, Real) and 0 < size < math.inf for size in given):
        raise ValueError(f"sizes must be positive numbers, such as widths or depths, not {given!r}")
    if not given or max(given) < SMALLEST_RANGE * min(given):
        raise ValueError(
            f"sizes must span a factor of at least {SMALLEST_RANGE:g}, such as [64, 128, 256], not {given!r}"
        )
    return sorted(set(given))
