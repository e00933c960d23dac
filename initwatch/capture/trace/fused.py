"""Look inside fused attention and recurrent kernels, by running a small sample beside them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.trace.operations import Operation, recurrent_weights

SAMPLES, QUERIES, KEYS, TIME_STEPS = 4, 16, 1024, 64
FEWEST_KEYS = 4
"""Attention over fewer keys is peaked whatever its weights."""


def attention_peak(query: Tensor, key: Tensor, scale: float | None = None) -> Tensor | None:
    """The mean largest probability, masks aside. Both tensors are (..., heads, positions, features)."""
    return None if key.shape[-2] < FEWEST_KEYS else attention_scores(query, key, scale).softmax(-1).amax(-1).mean()


def attention_scores(query: Tensor, key: Tensor, scale: float | None = None) -> Tensor:
    """Of a few samples and queries, masks aside."""
    query, key = query.detach()[..., -QUERIES:, :], key.detach()[..., :KEYS, :]
    if query.dim() > 2:
        query = query[..., :: max(query.shape[-3] // key.shape[-3], 1), :, :]  # grouped queries share a key
        query, key = query[:SAMPLES], key[:SAMPLES]
    scores = query.float() @ key.float().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    return scores.float()


def softmax_peak(probabilities: Tensor, axis: int | None) -> Tensor | None:
    if axis is None or not probabilities.dim() or probabilities.shape[axis] < FEWEST_KEYS:
        return None
    return probabilities.detach().amax(axis).float().mean()


def multi_head_projections(op: Operation) -> list[Tensor]:
    """The query, key and value of `F.multi_head_attention_forward` for a few samples, split into heads."""
    heads, packed = op.argument(4, "num_heads"), op.argument(5, "in_proj_weight")
    weights = [op.kwargs[f"{c}_proj_weight"] for c in "qkv"] if packed is None else packed.detach().chunk(3)
    projections = []
    for source, weight in zip(op.args[:3], weights, strict=True):
        sample = source.detach()[:KEYS, :SAMPLES] if source.dim() == 3 else source.detach()[:KEYS, None]
        projected = sample.float() @ weight.detach().float().T
        projections.append(projected.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3))
    return projections


def time_gain_probe(function: Callable[..., Any], op: Operation) -> Callable[[], tuple[float, float, int]]:
    """Copy what a recurrent layer was given. The result later measures how a gradient grows or fades back through time.

    It cannot run now: under checkpointing, anything saved for a backward pass would be taken for the model's.
    """

    def copy(tensor: Tensor) -> Tensor:
        return tensor.detach().cpu().to(torch.float64, copy=True)

    packed = not isinstance(op.args[3], bool)
    inputs, state = op.args[0].detach(), op.args[1 + packed]
    has_biases, layers, _, _, bidirectional = op.args[3 + packed : 8 + packed]
    if packed:  # the longest sequence leads each time step
        starts = op.args[1].cumsum(0) - op.args[1]
        inputs = inputs[starts.to(inputs.device), None]
    elif op.args[8]:
        inputs = inputs.transpose(0, 1)
    sample = copy(inputs[:TIME_STEPS, :SAMPLES])
    state = compat.tree_map_only(Tensor, lambda tensor: copy(tensor.detach()[:, : sample.shape[1]]), state)
    weights = [copy(weight) for weight in recurrent_weights(op)]

    def measure() -> tuple[float, float, int]:
        with torch.enable_grad():
            outputs = function(
                sample.requires_grad_(), state, weights, has_biases, layers, 0.0, False, bidirectional, False
            )
            last = outputs[0][-1]
            direction = torch.randn(last.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(last)
            norms = torch.autograd.grad(last, sample, direction)[0].flatten(1).norm(dim=1)
        # Saturation can mute the last step by chance, so the last few stand for it.
        return float(norms.max() / norms[-3:].max()), float(norms[0] / norms[-3:].max()), len(sample)

    return measure
