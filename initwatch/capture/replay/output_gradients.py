"""The gradients that reach a call's outputs from outside it, kept so that a replay can start from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.autograd_graph import nodes_above
from initwatch.capture.tensors import is_readable

Gradients = Sequence[Tensor | None]


class OutputGradients:
    """Fills `kept`, by position among the outputs, in each backward pass that `counts`."""

    def __init__(self, kept: dict[int, Tensor], counts: Callable[[], bool], fail: Callable[[Exception], None]) -> None:
        self._kept, self._counts, self._fail = kept, counts, fail

    def listen(self, outputs: Sequence[Tensor]) -> None:
        edges: dict[Any, int] = {(tensor.grad_fn, tensor.output_nr): index for index, tensor in enumerate(outputs)}
        for (node, slot), position in edges.items():
            if node is not None:
                node.register_prehook(partial(self._arrived, position, slot))
        if len(edges) == 1:
            self._listen_to_base(outputs[-1], len(outputs) - 1)
            return
        # One output may be made from another, as a loss is from logits. The replay sends that part back by itself.
        for node in nodes_above(output.grad_fn for output in outputs):
            for slot, edge in enumerate(node.next_functions):
                if edge[0] is not None and edge in edges:
                    node.register_hook(partial(self._came_from_inside, edges[edge], slot))

    def _listen_to_base(self, view: Tensor, position: int) -> None:
        """A change in place drops a view's own node from the graph."""
        base = compat.base(view)
        if base is None or base.grad_fn is None or base.numel() != view.numel() or not base.is_contiguous():
            return
        slot, shape, strides = base.output_nr, view.shape, view.stride()

        def arrived(gradients: Gradients) -> None:
            if position not in self._kept and (gradient := gradients[slot]) is not None:
                self._add(position, gradient.contiguous().as_strided(shape, strides), 1)

        base.grad_fn.register_prehook(arrived)

    def _arrived(self, position: int, slot: int, gradients: Gradients) -> None:
        self._add(position, gradients[slot], 1)

    def _came_from_inside(self, position: int, slot: int, sent: Gradients, received: Gradients) -> None:
        self._add(position, sent[slot], -1)

    def _add(self, position: int, gradient: Tensor | None, sign: int) -> None:
        try:
            if gradient is not None and self._counts() and is_readable(gradient):
                self._kept[position] = sign * gradient.detach() + self._kept.get(position, 0)
        except Exception as error:
            self._fail(error)
