"""Remembers which node of the dataflow each tensor stands for."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.autograd_graph import node_of, nodes_above, on_gradient
from initwatch.capture.guard import Guard
from initwatch.capture.stats.readings import Listen
from initwatch.capture.stats.reducer import StatReducer
from initwatch.capture.tensors import is_readable
from initwatch.capture.trace import axes, operations
from initwatch.capture.trace.nodes import Draft
from initwatch.dataflow import Kind, Layout

T = TypeVar("T")

BRIDGED_NODES = 400
"""How much of the autograd graph is searched for operations that ran while the tracer was off."""


class TensorTable(Generic[T]):
    """A mapping by identity that keeps no tensor alive, and is several times quicker than torch's."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], T]] = {}

    def get(self, tensor: Any) -> T | None:
        entry = self._entries.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def put(self, tensor: Tensor, value: T) -> None:
        self._entries[id(tensor)] = weakref.ref(tensor), value


class Value(NamedTuple):
    draft: Draft
    version: int
    layout: Layout
    is_mask: bool = False
    """It holds the result of a comparison, which beside another signal would only be a false short cut."""


class Values:
    """The drafts of one pass, and the tensors that stand for them."""

    def __init__(self, reducer: StatReducer, guard: Guard, listen: Callable[[], Listen]) -> None:
        self.drafts: list[Draft] = []
        self.known: TensorTable[Value] = TensorTable()
        self._reducer, self._guard, self._listen = reducer, guard, listen
        self._token = object()

    def add(self, kind: Kind, name: str, layer: str | None, inputs: list[Draft], source: str | None) -> Draft:
        draft = Draft(len(self.drafts), kind, name, layer, inputs, source)
        self.drafts.append(draft)
        return draft

    def remember(self, tensor: Tensor, draft: Draft, layout: Layout | None = None, is_mask: bool = False) -> None:
        if layout is None:
            layout = () if tensor.is_nested else axes.unknown(tensor.shape)
        self.known.put(tensor, Value(draft, 0 if tensor.is_inference() else compat.version(tensor), layout, is_mask))

    def attach(self, draft: Draft, outputs: Sequence[Tensor], operands: Sequence[Tensor] = ()) -> None:
        """Measure the first output, and listen for the gradients of all."""
        if is_readable(outputs[0]):
            draft.measure(outputs[0], self._reducer)
            for output in outputs:
                self._hook(draft, output, operands)

    def layout_of(self, tensor: Tensor) -> Layout:
        value = self.known.get(tensor)
        return value.layout if value is not None and len(value.layout) == tensor.dim() else axes.unknown(tensor.shape)

    def find(self, tensor: Tensor, layer: str | None) -> Value | None:
        """What a tensor stands for, also if it was made or changed while the tracer was off."""
        value = self.known.get(tensor)
        if tensor.is_leaf:
            return value
        if value is None or value.version != compat.version(tensor):
            count = len(self.drafts)
            draft = self._bridge(node_of(tensor), layer)
            if draft is None:
                return value
            self.remember(tensor, draft)
            if draft.index >= count:
                self.attach(draft, [tensor])
            return self.known.get(tensor)
        if not value.draft.hooked and value.draft.size == tensor.numel():
            # It was made inside a custom function or a reentrant checkpoint, and has its gradient only now.
            value.draft.differentiable |= value.draft.in_custom_function
            self._hook(value.draft, tensor)
        return value

    def _hook(self, draft: Draft, output: Tensor, operands: Sequence[Tensor] = ()) -> None:
        node = node_of(output)
        if node is not None:
            draft.hooked = True
            node.metadata[self._token] = draft
            on_gradient(self._guard, output, self._listen(), draft, operands)

    def _bridge(self, root: Any, layer: str | None) -> Draft | None:
        """Recover from the autograd graph the operations that lead from known nodes to `root`."""
        token = self._token
        unseen: list[Any] = []
        for node in nodes_above([root], lambda node: token not in node.metadata and len(unseen) < BRIDGED_NODES):
            if token not in node.metadata:
                unseen.append(node)
        for node in sorted(unseen, key=compat.creation_order):
            found = (above.metadata.get(token) for above, _ in node.next_functions if above is not None)
            inputs = [draft for draft in found if draft is not None]
            name = re.sub(r"(?<!^)(?=[A-Z])", "_", node.name().partition("Backward")[0]).lower()
            kind: Kind = "activation" if name in operations.ACTIVATIONS else "sum" if name == "add" else "other"
            if len(inputs) == 1 and name in operations.VIEWS:
                node.metadata[token] = inputs[0]
            else:
                node.metadata[token] = self.add(kind, name, layer, inputs, None) if inputs else None
        return root.metadata.get(token)
