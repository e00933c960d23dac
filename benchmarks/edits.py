"""Ways to set a model's tensors, sound and not. Each `Edit` runs under `no_grad`."""

from __future__ import annotations

from collections.abc import Callable
from fnmatch import fnmatchcase
from itertools import chain

import torch
from torch import Tensor, nn

from benchmarks.case import Edit

Fill = Callable[[Tensor], object]
WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)


def layers(fill: Fill, bias: float = 0.0) -> Edit:
    """The usual `model.apply(...)`: fills every dense and convolutional layer."""

    def edit(model: nn.Module) -> None:
        for layer in model.modules():
            if isinstance(layer, WEIGHTED):
                fill(layer.weight)
                if layer.bias is not None:
                    layer.bias.fill_(bias)

    return edit


def named(pattern: str, fill: Fill) -> Edit:
    """Fills the parameters and buffers whose names match a glob pattern."""

    def edit(model: nn.Module) -> None:
        tensors = chain(model.named_parameters(), model.named_buffers())
        matches = [tensor for name, tensor in tensors if fnmatchcase(name, pattern)]
        if not matches:
            raise KeyError(f"no tensor is named like {pattern!r}")
        for tensor in matches:
            fill(tensor)

    return edit


def parameters(fill: Fill, min_dims: int = 0) -> Edit:
    return lambda model: [fill(tensor) for tensor in model.parameters() if tensor.dim() >= min_dims]


def matrices(fill: Fill) -> Edit:
    return parameters(fill, min_dims=2)


def in_turn(*edits: Edit) -> Edit:
    return lambda model: [edit(model) for edit in edits]


def he(**options: object) -> Fill:
    return lambda weight: nn.init.kaiming_normal_(weight, **options)


def xavier(gain: float = 1.0) -> Fill:
    return lambda weight: nn.init.xavier_uniform_(weight, gain)


def normal(std: float) -> Fill:
    return lambda tensor: tensor.normal_(0, std)


def uniform(low: float, high: float) -> Fill:
    return lambda tensor: tensor.uniform_(low, high)


def constant(value: float) -> Fill:
    return lambda tensor: tensor.fill_(value)


def times(factor: float) -> Fill:
    return lambda tensor: tensor.mul_(factor)


def one_nan(tensor: Tensor) -> None:
    tensor.view(-1)[tensor.numel() // 2] = torch.nan


def stale_memory(tensor: Tensor) -> None:
    """What `torch.empty` and `to_empty` leave, made repeatable: zeros mixed with arbitrary bit patterns."""
    bits = torch.randint(-(2**31), 2**31, tensor.shape).to(torch.int32)
    tensor.copy_(torch.where(torch.rand(tensor.shape) < 0.5, bits.view(torch.float32), 0.0))


HE = layers(he())
