"""Notes where a gradient cannot go back: at a cut in the graph, through Python, or to a weight that nobody owns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from initwatch.capture.autograd_graph import node_of
from initwatch.capture.source import user_line
from initwatch.capture.tensors import is_readable
from initwatch.capture.trace.nodes import Draft
from initwatch.capture.trace.operations import FROM_PYTHON, MATMULS, Operation
from initwatch.capture.trace.values import Values
from initwatch.capture.trace.weight_uses import WeightUses
from initwatch.dataflow import Place

MAKE_WEIGHTS = frozenset({"empty", "randn", "rand", "normal", "ones", "full", "eye"})


class Escape(NamedTuple):
    """Values that were taken out of torch, and may come back as a new tensor or as a number."""

    draft: Draft
    place: Place
    size: int
    number: float | None


class Cuts:
    def __init__(self, values: Values, weights: WeightUses) -> None:
        self._values, self._weights = values, weights
        self._escape: Escape | None = None
        self._latest: tuple[Draft, int] | None = None
        """The last operation's node and address, if its result is differentiable."""
        self._made: dict[tuple[int, ...], str | None] = {}
        """The line at which the model made a tensor of each shape. `Parameter()` goes unseen, and a sandbox copies."""

    def note_gradient(self, draft: Draft, op: Operation, others: Sequence[Tensor], result: Tensor) -> None:
        """Whether a gradient can go back through the operation. `others` are the operands that are no signal."""
        draft.tracks_gradient, draft.in_custom_function = op.tracks_gradient, op.in_custom_function
        if op.in_custom_function:
            return
        draft.is_cut = draft.differentiable and result.is_leaf
        draft.differentiable = not result.is_leaf and (draft.differentiable or any(t.requires_grad for t in others))
        self._latest = (draft, result.data_ptr()) if draft.differentiable and is_readable(result) else None
        draft.cut_weight = self._weights.cut_among(others)
        for tensor in others if draft.layer is not None and draft.differentiable else ():
            if not self._weights.is_weight(tensor) and _is_trainable_matrix(op, tensor):
                draft.foreign_shape, draft.made_at = tuple(tensor.shape), self._made.get(tuple(tensor.shape))

    def note_made(self, op: Operation, result: Tensor) -> None:
        """For an operation inside the model that has no signal."""
        if op.name in MAKE_WEIGHTS:
            self._made[tuple(result.shape)] = user_line()

    def note_escape(self, place: Place, draft: Draft, tensor: Tensor, result: Any) -> None:
        if draft.is_learnt and tensor.is_floating_point():
            self._escape = Escape(draft, place, tensor.numel(), result if isinstance(result, float) else None)

    def note_return(self, op: Operation, result: Tensor) -> None:
        """For an operation that has no signal."""
        self._latest = None  # its memory may be used again
        if op.name in FROM_PYTHON and (draft := self.returned(result.numel())):
            self._values.remember(result, draft)

    def returned_as_number(self, op: Operation) -> Draft | None:
        """For a sum. A number that Python has scaled is known only by being on the same line."""
        escape, numbers = self._escape, [number for number in op.numbers() if number]
        is_same = escape is not None and numbers and (escape.number in numbers or escape.place.source == user_line())
        return self.returned(1) if is_same else None

    def rewrapped(self, tensor: Tensor, layer: str | None) -> Draft | None:
        """A node for an unknown tensor that holds known values. `Variable()` and `Parameter()` go unseen."""
        draft, address = self._latest or (None, 0)
        if draft is not None and is_readable(tensor) and (tensor.numel(), tensor.data_ptr()) == (draft.size, address):
            self._escape = Escape(draft, Place("rewrap", layer, user_line()), draft.size, None)
        return self.returned(tensor.numel())

    def returned(self, size: int | None = None) -> Draft | None:
        """A node for the values that escaped last, if they are that many."""
        if self._escape is None or size not in (None, self._escape.size):
            return None
        (source, place, size, _), self._escape = self._escape, None
        draft = self._values.add("other", place.operation, place.layer, [source], place.source)
        draft.is_cut, draft.differentiable, draft.size = draft.differentiable, False, size
        return draft


def _is_trainable_matrix(op: Operation, tensor: Tensor) -> bool:
    """Unlike an initial state of zeros, which may ask for a gradient too."""
    is_factor = tensor.dim() == 2 and (op.name in MATMULS or op.name == "linear")
    is_weight = is_factor or (isinstance(tensor, nn.Parameter) and tensor.dim() > 1)
    is_stored = tensor.is_leaf or (is_factor and node_of(tensor).name() == "ToCopyBackward0")  # Parameter(...).to(...)
    return is_weight and tensor.requires_grad and is_stored and is_readable(tensor) and bool(tensor.any())
