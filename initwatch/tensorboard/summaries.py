"""The summaries that TensorBoard's stock tabs show: scalars, custom scalars, text and histograms."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_TENSOR, Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.custom_scalar import layout_pb2

from initwatch.display.text import TITLES
from initwatch.findings import Finding
from initwatch.records import STATISTICS
from initwatch.tensorboard.format import StatisticArrays
from initwatch.wording import layer_label, printable

CHARTED_STATISTICS = ("activation_std", "grad_norm_ratio", "weight_grad_norm")
MAX_CHARTED_LAYERS = 100
HISTOGRAM_BUCKETS = 30
MEDIAN_TAG = "initwatch.median"

_COLUMNS = [STATISTICS.index(statistic) for statistic in CHARTED_STATISTICS]


class LayerScalars:
    """Serialises the per-layer scalars by splicing numbers between tags that were serialised once."""

    def __init__(self) -> None:
        self._prefixes_by_layer: dict[str, list[bytes]] = {}
        self.arrange(())

    def arrange(self, names: Sequence[str]) -> None:
        """Take the layers of the steps to come, in execution order."""
        charted = self._prefixes_by_layer
        if not charted and len(names) > MAX_CHARTED_LAYERS:
            # An even sample, with both ends. Half the quota keeps the logs of a large model small.
            newcomers = [names[round(i)] for i in np.linspace(0, len(names) - 1, MAX_CHARTED_LAYERS // 2)]
        elif len(names) <= MAX_CHARTED_LAYERS:
            newcomers = [name for name in names if name not in charted][: MAX_CHARTED_LAYERS - len(charted)]
        else:
            newcomers = []
        for name in newcomers:
            charted[name] = [_prefix(f"initwatch.{statistic}/{layer_label(name)}") for statistic in CHARTED_STATISTICS]
        rows = [row for row, name in enumerate(names) if name in charted]
        self._cells = np.ix_(rows, _COLUMNS)
        self._prefixes = np.array([charted[names[row]] for row in rows], object).reshape(-1, len(_COLUMNS))

    def serialise(self, statistics: StatisticArrays) -> bytes:
        measured = statistics.measured[self._cells]
        with np.errstate(over="ignore", under="ignore"):  # TensorBoard's scalars are float32
            numbers = statistics.values[self._cells][measured].astype("<f4")
        parts = [b""] * (2 * len(numbers))
        parts[::2] = self._prefixes[measured].tolist()
        parts[1::2] = numbers.view("V4").tolist()
        return b"".join(parts)


def _prefix(tag: str) -> bytes:
    """A summary of one scalar, less the number: its last four bytes. Serialised summaries merge when joined."""
    return Summary(value=[Summary.Value(tag=tag, simple_value=0)]).SerializeToString()[:-4]


def strings(tag: str, plugin: str, *items: bytes) -> Summary:
    summary = Summary()
    value = summary.value.add(tag=tag)
    value.metadata.plugin_data.plugin_name = plugin
    value.metadata.data_class = DATA_CLASS_TENSOR
    value.tensor.dtype = DT_STRING
    value.tensor.string_val.extend(items)
    if len(items) > 1:
        value.tensor.tensor_shape.dim.add(size=len(items))
    return summary


def median_layer(statistics: StatisticArrays, layers: int) -> dict[str, float]:
    """The median of each charted statistic's finite values in the first `layers` rows, by tag."""
    columns = (np.sort(column[np.isfinite(column)]) for column in statistics.values[:layers, _COLUMNS].T)
    return {
        f"{MEDIAN_TAG}/{statistic}": float(values[len(values) // 2])
        for statistic, values in zip(CHARTED_STATISTICS, columns, strict=True)
        if len(values)
    }


def custom_scalars_layout() -> Summary:
    """A chart per statistic, with one line for a run: that tab draws all the lines of a run in the same colour."""
    layout = layout_pb2.Layout()
    category = layout.category.add(title="initwatch")
    for statistic in CHARTED_STATISTICS:
        chart = category.chart.add(title=f"{TITLES[statistic]} of the median layer")
        chart.multiline.tag.append(f"^{MEDIAN_TAG}/{statistic}$")
    return strings("custom_scalars__config__", "custom_scalars", layout.SerializeToString())


def findings_text(findings: Sequence[Finding], notes: Sequence[str]) -> Summary:
    blocks = [*map(str, findings)] or ["No findings."]
    text = "\n\n".join([*blocks, *(f"Note: {printable(note)}" for note in notes)])
    # As a Markdown code block, whatever markup the names hold stays text.
    markdown = "\n".join(f"    {line}" for line in text.split("\n"))
    return strings("initwatch/findings", "text", markdown.encode())


def histogram(tag: str, sample: np.ndarray) -> Summary.Value | None:
    """Of the finite values; None when there is none."""
    values = np.asarray(sample, float).ravel()
    values = np.sort(values[np.isfinite(values)])
    if not values.size:
        return None
    low, high = values[0], values[-1]
    share = np.linspace(0, 1, HISTOGRAM_BUCKETS + 1)[1:]
    summary = Summary.Value(tag=printable(tag))
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        # np.histogram refuses a range that is too narrow for its magnitude, which a broken layer's often is.
        limits = np.unique(np.clip(low * (1 - share) + high * share, low, high))
        summary.histo.sum, summary.histo.sum_squares = values.sum(), np.square(values).sum()
    summary.histo.min, summary.histo.max, summary.histo.num = low, high, values.size
    summary.histo.bucket_limit.extend(limits.tolist())
    summary.histo.bucket.extend(np.diff(np.searchsorted(values, limits, "right"), prepend=0).tolist())
    return summary
