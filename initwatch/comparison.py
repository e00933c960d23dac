"""Where two runs part: in their losses, and in their layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from initwatch.display.table import table_lines
from initwatch.display.text import TITLES, outcome, statistic_text
from initwatch.findings import plain
from initwatch.tensorboard.run import Run
from initwatch.wording import joined, layer_label, printable, shared_prefix, wrapped

COMPARED = ("activation_std", "grad_norm_ratio", "weight_grad_norm", "update_ratio")
MOST_STEPS = 200
LAYERS_SHOWN = 5
AVERAGED_SHARE = 0.02
"""Of the run, over which losses are averaged: two seeds differ most in whichever batch was luckiest."""
ZERO_GAP = 1000
"""The gap between zero and another number, in powers of ten: more than any ratio, and less than a NaN's."""


@dataclass(frozen=True)
class LossGap:
    first_step: int
    """The first at which the losses are not the same."""
    widest_step: int
    losses: tuple[float, float]
    """At `widest_step`."""


@dataclass(frozen=True)
class LayerGap:
    layer: str
    statistic: str
    step: int
    values: tuple[float, float]


@dataclass(frozen=True)
class Comparison:
    """Two runs, at the steps and the layers that both have."""

    runs: tuple[str, str]
    shared_losses: int
    loss: LossGap | None
    """None when all the shared losses are the same."""
    shared_statistics: int
    layers: list[LayerGap]
    """Those that differ most, at the step where any does, the widest gap first."""

    def to_dict(self) -> dict[str, Any]:
        return plain(asdict(self))


def compare(one: Run, other: Run) -> Comparison:
    return Comparison((one.name, other.name), *_loss_gap(one, other), *_layer_gaps(one, other))


def comparison_text(runs: Sequence[Run], comparisons: Sequence[Comparison]) -> str:
    rows = []
    for run in runs:
        losses = run.points["loss"][run.points["has_loss"]]
        ends = [f"{losses[end]:.4g}" if len(losses) else "-" for end in (0, -1)]
        rows.append([printable(run.name), outcome(run.report()), f"{len(run.points):,}", *ends])
    table = table_lines(["\nrun", "\nverdict", "\nsteps", "first\nloss", "last\nloss"], rows, text_columns=2)
    return joined([table, *(paragraph for comparison in comparisons for paragraph in _paragraphs(comparison))])


def _paragraphs(comparison: Comparison) -> list[list[str]]:
    one, other = map(printable, comparison.runs)
    if gap := comparison.loss:
        text = (
            f"The losses first differ at step {gap.first_step}, and differ most near step {gap.widest_step}: "
            f"{gap.losses[0]:.4g} against {gap.losses[1]:.4g}."
        )
    elif comparison.shared_losses:
        text = "The losses are the same in every step that both runs have."
    else:
        text = "No step has a loss in both runs."
    if comparison.layers:
        text += f" The layers differ most at step {comparison.layers[0].step}:"
    elif comparison.shared_statistics:
        text += " The layers' statistics are the same in every step that was compared."
    else:
        text += " The layers cannot be compared: no layer was recorded at the same step in both runs."
    prefix = shared_prefix([gap.layer for gap in comparison.layers])
    rows = [
        [layer_label(gap.layer.removeprefix(prefix)), TITLES[gap.statistic].lower()]
        + [statistic_text(gap.statistic, value) for value in gap.values]
        for gap in comparison.layers
    ]
    heading = f"layer under {printable(prefix[:-1])}" if prefix else "layer"
    table = table_lines([heading, "statistic", "A", "B"], rows, text_columns=2) if rows else []
    return [wrapped(f"A = {one} against B = {other}. {text}"), table]


def _loss_gap(one: Run, other: Run) -> tuple[int, LossGap | None]:
    first, second = (run.points[run.points["has_loss"]] for run in (one, other))
    steps, here, there = np.intersect1d(first["step"], second["step"], assume_unique=True, return_indices=True)
    a, b = first["loss"][here], second["loss"][there]
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
    if not differs.any():
        return len(steps), None
    if (broken := np.isfinite(a) != np.isfinite(b)).any():
        widest = int(broken.argmax())
    else:
        with np.errstate(all="ignore"):
            gaps = np.nan_to_num((a - b) / (np.abs(a) + np.abs(b)))
        # The stretch with the widest mean gap, and the step in it that has the widest gap that way.
        length = max(1, int(len(steps) * AVERAGED_SHARE))
        totals = np.concatenate([[0], np.cumsum(gaps)])
        sums = totals[length:] - totals[:-length]
        start = int(np.abs(sums).argmax())
        widest = start + int((gaps[start : start + length] * np.sign(sums[start])).argmax())
    return len(steps), LossGap(int(steps[differs.argmax()]), int(steps[widest]), (float(a[widest]), float(b[widest])))


def _layer_gaps(one: Run, other: Run) -> tuple[int, list[LayerGap]]:
    shared = sorted(set(one.recorded_steps) & set(other.recorded_steps))
    steps = one.sample(shared, MOST_STEPS, also=[finding.step for finding in other.findings])
    theirs = set(other.layer_names)
    names = [name for name in one.layer_names if name in theirs]
    if not steps or not names:
        return 0, []
    histories = [[run.history(statistic, steps, names) for statistic in COMPARED] for run in (one, other)]
    a, b = (np.array([history.values for history in own]) for own in histories)  # by statistic, layer and step
    both = np.all([[history.measured for history in own] for own in histories], axis=0)
    with np.errstate(all="ignore"):
        gaps = np.minimum(np.nan_to_num(np.abs(np.log10(a) - np.log10(b))), ZERO_GAP)
    gaps[np.isfinite(a) != np.isfinite(b)] = np.inf
    gaps[~both] = 0
    column = int(gaps.max(axis=(0, 1)).argmax())
    layers = []
    for row in np.argsort(-gaps[:, :, column].max(axis=0), kind="stable")[:LAYERS_SHOWN]:
        cell = (int(gaps[:, row, column].argmax()), row, column)
        if gaps[cell] > 0:
            layers.append(LayerGap(names[row], COMPARED[cell[0]], steps[column], (float(a[cell]), float(b[cell]))))
    return int(both.sum()), layers
