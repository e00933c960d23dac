"""The gradients that reach a call's outputs from outside it, kept so that a replay can start from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.autograd_graph import nodes_above, on_edge
from initwatch.capture.guard import Guard
from initwatch.capture.replay.calls import Call
from initwatch.capture.tensors import is_readable


def keep_output_gradients(guard: Guard, call: Call, outputs: Sequence[Tensor], counts: Callable[[], Any]) -> None:
    """Fill `call.output_gradients` in each backward pass that `counts`."""
    call.output_gradients = {}

    def add(where: tuple[int, int], gradient: Tensor) -> None:
        (position, sign), kept = where, call.output_gradients
        if kept is not None and counts() and is_readable(gradient):
            kept[position] = sign * gradient.detach() + kept.get(position, 0)

    edges: dict[Any, int] = {(tensor.grad_fn, tensor.output_nr): index for index, tensor in enumerate(outputs)}
    for (node, slot), position in edges.items():
        if node is not None:
            on_edge(guard, node, slot, add, (position, 1), sent=False)
    if len(edges) > 1:
        # One output may be made from another, as a loss is from logits. The replay sends that part back by itself.
        for node in nodes_above(output.grad_fn for output in outputs):
            for slot, edge in enumerate(node.next_functions):
                if edge[0] is not None and edge in edges:
                    on_edge(guard, node, slot, add, (edges[edge], -1), sent=True)
    elif outputs and (base := compat.base(outputs[-1])) is not None and base.grad_fn is not None:
        # A change in place drops a view's own node from the graph.
        shape, strides = outputs[-1].shape, outputs[-1].stride()

        def add_from_base(position: int, gradient: Tensor) -> None:
            if position not in (call.output_gradients or ()):
                add((position, 1), gradient.contiguous().as_strided(shape, strides))

        if base.numel() == outputs[-1].numel() and base.is_contiguous():
            on_edge(guard, base.grad_fn, base.output_nr, add_from_base, len(outputs) - 1, sent=False)
