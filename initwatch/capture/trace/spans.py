"""Finds the values that a softmax, a normalisation or a sequence layer takes together."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from initwatch.capture.trace.axes import LayoutOf, dimensions
from initwatch.capture.trace.operations import RECURRENT, Operation
from initwatch.dataflow import Layout, Span

SOFTMAXES = frozenset({"softmax", "log_softmax"})
NORMS = frozenset({"normalize", "layer_norm", "rms_norm", "group_norm"})
ATTENTIONS = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})
SPANNING = SOFTMAXES | NORMS | ATTENTIONS | RECURRENT | {"cross_entropy", "logsumexp", "sum", "conv1d", "conv2d"}
MASKED = -100.0
"""A score to which this much is added gets no attention."""


def of_operation(op: Operation, layout_of: LayoutOf, result: Tensor) -> Span | None:
    """For a function in `SPANNING`."""
    name, operand = op.name, op.argument(0, "query")
    layout = layout_of(operand)
    count = len(layout)
    if not count:
        return None
    if name in SOFTMAXES:
        default = 0 if count in (1, 3) else 1  # what torch picks when no `dim` is given
        given = op.argument(1, "dim")
        [position] = dimensions(default if given is None else given, count)
        is_over_inputs = any(axis.origin for axis in layout[position])
        return _span(layout, [position], is_over_inputs and name == "softmax" and _weighs_ahead(result, position))
    if name in ("logsumexp", "sum", "normalize"):
        named = op.argument(2, "dim", 1) if name == "normalize" else op.argument(1, "dim")
        return _span(layout, dimensions(named, count))
    if name == "cross_entropy":
        return _span(layout, [min(count - 1, 1)])
    if name == "group_norm":
        return Span((), layout[0], math.prod(operand.shape[1:]) // op.argument(1, "num_groups"))
    if name in NORMS:
        shape = op.argument(1, "normalized_shape")
        return _span(layout, range(count - (1 if isinstance(shape, int) else len(shape)), count))
    return _sequence_span(op, layout, layout_of, result) if count > 2 else None


def of_positions(op: Operation, layout_of: LayoutOf) -> Span | None:
    """For a sum that gives a batch of sequences a position encoding: the axis along which that varies."""
    if len(op.args) < 2 or not all(isinstance(operand, Tensor) for operand in op.args[:2]):
        return None
    sequences, table = sorted(op.args[:2], key=Tensor.numel, reverse=True)
    if sequences.dim() != 3 or not 1 < table.dim() < 4 or table.shape[-1] != sequences.shape[-1]:
        return None
    varies, layout = [size > 1 for size in (1, *table.shape)[-3:-1]], layout_of(sequences)[:2]
    is_data = any(axis.origin for axes in layout_of(table) for axis in axes)
    return None if is_data or sum(varies) != 1 else _span(layout, [varies.index(True)])


def _sequence_span(op: Operation, layout: Layout, layout_of: LayoutOf, result: Tensor) -> Span:
    if op.name in RECURRENT:
        bidirectional, batch_first = op.args[7:9]
        return _span(layout[:2], [int(batch_first)], bidirectional)
    if op.name == "multi_head_attention_forward":
        mask = op.kwargs.get("attn_mask")
        hidden = mask if mask is None or mask.is_floating_point() else ~mask
        return _span(layout_of(op.args[1])[:2], [0], _shows_ahead(hidden))
    if op.name in ATTENTIONS:
        sees_ahead = not op.argument(5, "is_causal") and _shows_ahead(op.argument(3, "attn_mask"))
        return _span(layout_of(op.argument(1, "key"))[:-1], [-1], sees_ahead)
    # Padding that keeps the length lies on both sides, so the kernel's far half covers later positions.
    kernel = op.argument(1, "weight")
    is_centred = op.name == "conv1d" and result.shape[-1] == op.args[0].shape[-1] and kernel.shape[-1] > 2
    return _span((layout[0], *layout[2:]), range(1, len(layout) - 1), is_centred and bool(kernel[..., -1].any()))


def _span(layout: Layout, positions: Sequence[int], sees_ahead: bool = False) -> Span:
    chosen = {position % len(layout) for position in positions}
    along = tuple(axis for position, axes in enumerate(layout) if position in chosen for axis in axes)
    beside = tuple(axis for position, axes in enumerate(layout) if position not in chosen for axis in axes)
    return Span(along, beside, math.prod(axis.size for axis in along), sees_ahead)


def _weighs_ahead(weights: Tensor, position: int) -> bool:
    """For attention written by hand. A softmax over the queries lets later ones in through its divisor."""
    if weights.dim() < 3 or weights.shape[-1] != weights.shape[-2] or position < weights.dim() - 2:
        return False
    return position == weights.dim() - 2 or _shows_ahead(weights.detach()[:1] > 0)


def _shows_ahead(mask: Tensor | None) -> bool:
    """Whether each position may attend to the next, unless that is padding. True in a mask means that it may."""
    if mask is not None and type(mask) is not Tensor:  # such as the causal bias of torch.nn.attention
        return False
    if mask is None or mask.dim() < 2 or mask.shape[-2] == 1:
        return True
    if mask.shape[-1] != mask.shape[-2]:
        return False
    own, following = mask.diagonal(0, -2, -1)[..., 1:], mask.diagonal(1, -2, -1)
    if mask.dtype is not torch.bool:
        own, following = own > MASKED, following > MASKED
    return bool(following.any() & (following | ~own).all())
