"""Which calls feed which, where a loop passes one network's output to the next.

A replay makes each call from its own kept inputs. Linking those to the earlier calls' outputs shows the tracer one
model, where it would otherwise take every call's input for data.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.autograd_graph import nodes_above

Source = tuple[int, int]
"""A call's order, and a position among its outputs that need a gradient."""


def mark_outputs(owner: object, order: int, outputs: Sequence[Tensor]) -> None:
    for position, tensor in enumerate(outputs):
        node: Any = tensor.grad_fn
        if node is not None:
            node.metadata.setdefault(id(owner), {})[tensor.output_nr] = order, position


def sources_of(owner: object, arguments: Any) -> list[list[Source]]:
    """For each tensor in `arguments`, the marked outputs that it was computed from."""
    found: list[list[Source]] = []
    compat.tree_map_only(Tensor, lambda tensor: found.append(_marks_above(owner, tensor)), arguments)
    return found


def linked(arguments: Any, sources: Sequence[Sequence[Source]], outputs: Mapping[Source, Tensor]) -> Any:
    remaining = iter(sources)

    def link(tensor: Tensor) -> Tensor:
        feeding = [outputs[source] for source in next(remaining, ()) if source in outputs]
        return _Link.apply(tensor, *feeding) if feeding else tensor

    return compat.tree_map_only(Tensor, link, arguments) if any(sources) else arguments


class _Link(torch.autograd.Function):
    """It sends no gradient back, as each call is given the one that it really got."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, *feeding: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)


def _marks_above(owner: object, tensor: Tensor) -> list[Source]:
    def is_unmarked(node: Any) -> bool:
        return id(owner) not in node.metadata

    between = filter(is_unmarked, nodes_above([tensor.grad_fn], is_unmarked))
    edges: list[Any] = [(tensor.grad_fn, tensor.output_nr), *(edge for node in between for edge in node.next_functions)]
    return sorted({node.metadata.get(id(owner), {}).get(slot) for node, slot in edges if node is not None} - {None})
