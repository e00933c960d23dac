"""Notes where a prediction meets a target, and measures the targets of those that lead to the loss."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.autograd_graph import on_gradient
from initwatch.capture.guard import Guard
from initwatch.capture.tensors import sample
from initwatch.capture.trace.nodes import Draft
from initwatch.capture.trace.operations import PRODUCTS, QUOTIENTS, SUMS, Operation, is_plain
from initwatch.capture.trace.values import Values
from initwatch.dataflow import DISTANCES, Comparison, is_named_loss

KEPT_COMPARISONS, KEPT_INPUTS = 32, 8
"""The last ones and the first ones. Which comparisons belong to the loss is known only when it is complete."""
SAMPLED_VALUES, SAMPLED_SIGNS = 256, 1 << 16
FEWEST_COPIED = 16
"""Fewer values can agree with an input by chance."""
BY_HAND = SUMS | PRODUCTS | QUOTIENTS | {"gather", "index", "cosine_similarity"}
TARGET_POSITIONS = {"margin_ranking_loss": 2, "cosine_embedding_loss": 2, "gather": 2}


@dataclass(eq=False)
class Meeting:
    """A comparison whose target has not been measured yet."""

    draft: Draft
    comparison: Comparison
    target: Tensor
    version: int
    ignored: int | None
    in_loss: bool = False
    slope: Tensor | None = None

    def take_gradient(self, gradient: Tensor) -> None:
        if self.in_loss and is_plain(gradient) and not gradient.is_complex():
            with compat.unobserved():
                signs = sample(gradient, SAMPLED_SIGNS).sign().float()
                self.slope = signs.sum() / signs.abs().sum()


class Comparisons:
    def __init__(self, values: Values, guard: Guard) -> None:
        self._values, self._guard = values, guard
        self._meetings: deque[Meeting] = deque(maxlen=KEPT_COMPARISONS)
        self._inputs: list[tuple[Draft, Tensor]] = []

    def note_input(self, draft: Draft, tensor: Tensor) -> None:
        if len(self._inputs) < KEPT_INPUTS and is_plain(tensor) and tensor.dim() in (2, 3):
            self._inputs.append((draft, tensor.detach()))

    def note(self, op: Operation, draft: Draft, result: Tensor) -> None:
        """Call for each operation, before its result is remembered."""
        if op.name in DISTANCES or (op.name in PRODUCTS and len(op.args) > 1 and op.args[0] is op.args[1]):
            for difference in self._meetings:
                if difference.draft is draft.inputs[0] and difference.draft.kind == "sum":
                    on_gradient(self._guard, result, Meeting.take_gradient, difference, op.args)
        elif draft.differentiable and (op.name in BY_HAND or is_named_loss(op.name)):
            meeting = self._meeting(op, draft)
            if meeting is not None:
                self._meetings.append(meeting)
                if draft.kind != "sum":
                    on_gradient(self._guard, result, Meeting.take_gradient, meeting, op.args)

    def measure(self, in_loss: Collection[Draft]) -> None:
        """Call before the backward pass. A target that was overwritten since it was used is left out."""
        meetings = [m for m in self._meetings if m.draft in in_loss and m.version == _version(m.target)]
        for meeting in meetings:
            meeting.in_loss, meeting.comparison = True, self._measured(meeting)
            meeting.target = meeting.target.new_empty(0)
        self._meetings, self._inputs = deque(meetings), []

    def finish(self) -> None:
        for meeting in self._meetings:
            if meeting.in_loss:
                slope = None if meeting.slope is None else float(meeting.slope.nan_to_num())
                meeting.draft.comparison = replace(meeting.comparison, slope=slope)

    def _meeting(self, op: Operation, draft: Draft) -> Meeting | None:
        keyword = {"gather": "index", "ctc_loss": "targets"}.get(op.name, "target")
        prediction, target = op.argument(0, "input"), op.argument(TARGET_POSITIONS.get(op.name, 1), keyword)
        if op.name == "index" and isinstance(target, tuple):
            target = target[-1]
        if not (isinstance(prediction, Tensor) and isinstance(target, Tensor)):
            return None
        is_swapped = not prediction.requires_grad
        if is_swapped:
            prediction, target = target, prediction
        value = self._values.known.get(prediction)
        if value is None or not is_plain(target) or target.is_complex():
            return None
        if not is_named_loss(op.name) and (target.requires_grad or not target.dim() or draft.weights):
            return None
        shapes = tuple(prediction.shape), tuple(target.shape)
        is_index = op.name in ("cross_entropy", "nll_loss", "gather", "index") and not target.is_floating_point()
        layout = self._values.layout_of(prediction)
        comparison = Comparison(value.draft.index, layout, shapes, is_swapped, not target.requires_grad, is_index)
        if op.kwargs.get("log_target"):
            target = target.detach().exp()
        return Meeting(draft, comparison, target.detach(), _version(target), op.kwargs.get("ignore_index"))

    def _measured(self, meeting: Meeting) -> Comparison:
        target, comparison = meeting.target, meeting.comparison
        values = target.flatten() if target.is_floating_point() else target.flatten().long()
        if comparison.is_index and meeting.ignored is not None:
            values = values[values != meeting.ignored]
            comparison = replace(comparison, ignored=1 - len(values) / max(target.numel(), 1))
        if not len(values):
            return comparison
        lowest, highest = map(float, torch.aminmax(values))
        # A golden-ratio stride cannot fall into step with the number of columns.
        chosen = torch.arange(min(len(values), SAMPLED_VALUES), device=values.device) * (int(len(values) * 0.618) | 1)
        kept_values = values if len(values) <= SAMPLED_VALUES else values[chosen % len(values)]
        kept = {axis.origin[0] for axes in comparison.layout for axis in axes if axis.origin}
        found = (_copied(target, meeting.ignored, draft, given) for draft, given in self._inputs if draft.index in kept)
        copies = next(filter(None, found), None)
        sampled = tuple(map(float, kept_values.tolist()))
        return replace(comparison, lowest=lowest, highest=highest, values=sampled, copies=copies)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else compat.version(tensor)


def _copied(target: Tensor, ignored: int | None, draft: Draft, given: Tensor) -> tuple[tuple[int, int], int] | None:
    """Whether the target is this input, as it is or up to two positions on, along its first or second dimension."""
    if target.dtype != given.dtype or target.device != given.device:
        return None
    for dimension in (1, 0):
        length = given.shape[dimension]
        positions, rest = divmod(target.numel(), given.numel() // length)
        if rest or length < 4 or positions not in (length, length - 1):
            continue
        shaped = target.reshape(*given.shape[:dimension], positions, *given.shape[dimension + 1 :])
        shaped = shaped.narrow(dimension, 0, length - 2)
        counted = torch.ones_like(shaped, dtype=torch.bool) if ignored is None else shaped != ignored
        shifts = [n for n in range(3) if not ((shaped != given.narrow(dimension, n, length - 2)) & counted).any()]
        if len(shifts) == 1 and int(counted.count_nonzero()) >= FEWEST_COPIED:
            return (draft.index, dimension), shifts[0]
    return None
