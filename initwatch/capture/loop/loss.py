"""The loss that a backward pass starts from, and what a constant prediction would get on the same targets."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.loop import loss_graph
from initwatch.capture.stats.readback import Readback
from initwatch.capture.tensors import is_readable
from initwatch.records import LossFacts, Origin

SCALINGS = frozenset({"DivBackward0", "DivBackward1", "MulBackward0", "MulBackward1"})
CLASSIFICATIONS = frozenset({"NllLossBackward0", "NllLoss2DBackward0"})
BINARY = frozenset({"BinaryCrossEntropyBackward0", "BinaryCrossEntropyWithLogitsBackward0"})
WITH_TARGETS = CLASSIFICATIONS | BINARY | {"MseLossBackward0", "SmoothL1LossBackward0", "HuberLossBackward0"}
SUM = 2
"""torch's code for `reduction="sum"`."""
SAMPLE_VALUES, SAMPLE_COLUMNS, BATCHES_KEPT = 2048, 32, 25


class Loss:
    """Reads a scalar root of a backward pass. It has to be made before the pass frees what the graph has kept."""

    targets: Tensor | None = None
    """Where the loss is one of torch's own, times a number at most."""
    origin: Origin | None = None
    """Of a value that is not finite, if it was made in the loss function."""
    # The rest is known in detailed steps.
    is_error = is_sum = False
    steep_operations: tuple[str, ...] = ()
    factor: float | None = None
    """The loss over the mean loss of a target."""
    classes = ignored_label = 0

    def __init__(self, roots: Sequence[Tensor], scale: Tensor | None, *, detailed: bool, is_suspect: bool) -> None:
        """With `is_suspect`, it is worth waiting for an accelerator to see whether the loss is finite."""
        self._readback, self._is_scaled = Readback([*roots, *([] if scale is None else [scale])]), scale is not None
        node: Any = roots[0].grad_fn
        scalings: list[Any] = []
        while node is not None and (name := node.name()) in SCALINGS and len(scalings) < 4:
            (above, _), *others = node.next_functions
            if above is None or any(other is not None for other, _ in others):
                break
            scalings.append(node)
            node = above
        self.is_share = len(scalings) > self._is_scaled
        """It was divided or weighted, so with accumulation the parts add up to the loss, and are not averaged."""
        self.kind: str = "" if node is None or len(roots) > 1 else name
        if self.kind in WITH_TARGETS:
            self.targets = compat.saved(node, "target")
        if detailed:
            self._describe(node, scalings, roots)
        if (is_suspect or not self._readback.is_deferred) and not math.isfinite(self.value):
            self.origin = loss_graph.first_non_finite(roots)

    @classmethod
    def of(cls, roots: Sequence[Tensor], scale: Tensor | None, *, detailed: bool, is_suspect: bool) -> Loss | None:
        if not roots or not all(root.numel() == 1 and is_readable(root) and not root.is_complex() for root in roots):
            return None
        with compat.without_modes():
            return cls(roots, scale, detailed=detailed, is_suspect=is_suspect)

    @property
    def value(self) -> float:
        values = self._readback.values()
        return sum(values[:-1]) / (values[-1] or math.nan) if self._is_scaled else sum(values)

    @property
    def scale(self) -> float:
        return self._readback.values()[-1] if self._is_scaled else 1.0

    def _describe(self, node: Any, scalings: Sequence[Any], roots: Sequence[Tensor]) -> None:
        self.is_error, self.steep_operations = loss_graph.is_error(roots), loss_graph.steep_operations(roots)
        is_weighted = any(compat.saved(node, name) is not None for name in ("weight", "pos_weight"))
        factors = [compat.saved(scaling, "other") for scaling in scalings]
        if self.targets is None or is_weighted or not all(_is_number(factor) for factor in factors):
            return
        count, self.is_sum = self.targets.numel(), compat.saved(node, "reduction") == SUM
        if self.kind in CLASSIFICATIONS:
            if (scores := compat.saved(node, "self")) is None:
                return
            self.classes = scores.shape[min(scores.dim() - 1, 1)]
            self.ignored_label = (compat.saved(node, "ignore_index") + 2**63) % 2**64 - 2**63  # it comes unsigned
            count = int((self.targets != self.ignored_label).sum()) if self.is_sum else 1
        self.factor = (count if self.is_sum else 1) / (self.scale or math.nan)
        for scaling, factor in zip(scalings, factors, strict=True):
            self.factor *= float(factor) if "Mul" in scaling.name() else 1 / (float(factor) or math.nan)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def combined(losses: Sequence[Loss], values: Sequence[float]) -> float | None:
    """One number for a step, from one for each of its `losses`."""
    if not values:
        return None
    return sum(values) if all(loss.is_share for loss in losses) else sum(values) / len(values)


class RecentTargets:
    """A sample of the last batches' targets."""

    def __init__(self) -> None:
        self._samples: deque[Tensor] = deque(maxlen=BATCHES_KEPT)
        self._sizes: deque[int] = deque(maxlen=BATCHES_KEPT)

    def add(self, loss: Loss) -> None:
        targets = loss.targets
        if targets is None or type(targets) is not Tensor or not targets.dim():
            return
        self._sizes.append(targets.numel())
        if targets.numel() > SAMPLE_VALUES:
            rows = targets.reshape(-1, 1) if loss.kind in CLASSIFICATIONS else targets.reshape(len(targets), -1)
            rows = rows[:, :: rows.shape[1] // SAMPLE_COLUMNS | 1]
            targets = rows[:: rows.numel() // SAMPLE_VALUES | 1]
        self._samples.append((targets.detach() if targets.requires_grad else targets).clone())

    def largest(self) -> float | None:
        """The largest magnitude among real-valued targets."""
        peaks = [sample.abs().amax().float() for sample in self._samples if is_readable(sample)]
        return float(torch.stack(peaks).amax()) if peaks else None

    def facts(self, losses: Sequence[Loss], *, is_steady: bool) -> LossFacts:
        """For a detailed step with these losses."""
        factors = [loss.factor for loss in losses if loss.factor is not None]
        constant = self._constant_loss(losses[-1]) if len(factors) == len(losses) and self._samples else None
        factor = combined(losses, factors) or 0.0
        if losses[-1].is_sum and self._sizes and losses[-1].factor == self._sizes[-1]:  # batches may differ in size
            factor *= sum(self._sizes) / len(self._sizes) / self._sizes[-1]
        # Targets that are all alike, as a generator's are, make the loss no measure of a fit.
        is_error = all(loss.is_error for loss in losses) and constant != 0 and factor >= 0
        is_known = constant is not None and is_error and math.isfinite(constant * factor)
        return LossFacts((constant or 0.0) * factor if is_known else None, is_error, is_steady)

    def _constant_loss(self, loss: Loss) -> float | None:
        latest = self._samples[-1]
        alike = [sample for sample in self._samples if (sample.dtype, sample.device) == (latest.dtype, latest.device)]
        if loss.kind in CLASSIFICATIONS:
            labels = torch.cat([sample.flatten() for sample in alike]).cpu().numpy()
            return _label_entropy(labels[labels != loss.ignored_label], loss.classes)
        rows = torch.cat([sample for sample in alike if sample.shape[1:] == latest.shape[1:]]).cpu().double()
        if len(rows) < 2 or loss.kind not in {"MseLossBackward0", *BINARY}:
            return None
        if loss.kind in BINARY:
            share = rows.mean(0)
            return float((torch.special.entr(share) + torch.special.entr(1 - share)).mean())
        return float(rows.var(0).mean())


def _label_entropy(labels: np.ndarray, classes: int) -> float | None:
    """Each label is predicted from all the others, as the plain entropy of a small sample is too low."""
    if len(labels) < 2:
        return None
    counts = np.unique(labels, return_counts=True)[1]
    if len(counts) == 1:
        return 0.0
    # Good and Turing: the labels that were seen once tell how often one comes that has not been seen.
    unseen = (float((counts == 1).sum()) + 0.5) / (len(labels) + 1)
    chances = ((counts - 1) / (len(labels) - 1) * (1 - unseen)) + unseen / classes
    return min(float(-(counts * np.log(chances)).sum()) / len(labels), math.log(classes))
