"""Small networks and the ordinary loop, for the programs whose point lies elsewhere."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.programs.datasets import Data
from benchmarks.programs.program import Trial
from benchmarks.tasks import Batch

Loss = Callable[[Tensor, Tensor], Tensor]
"""From a batch's inputs and targets."""


def perceptron(*widths: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [module for pair in pairwise(widths) for module in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def adamw(model: nn.Module, lr: float = 3e-3, **options: Any) -> Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=lr, foreach=True, **options)


def momentum_sgd(model: nn.Module, lr: float, **options: Any) -> Optimizer:
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9, **options)


def scores(output: Any) -> Tensor:
    """A plain model's output, or the logits in that of a transformers model."""
    return getattr(output, "logits", output)


def usual_loss(model: nn.Module) -> Loss:
    """Squared error for real targets, and cross-entropy for labels."""

    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        output = scores(model(inputs))
        if targets.is_floating_point():
            return F.mse_loss(output, targets)
        return F.cross_entropy(output.flatten(0, -2), targets.flatten())

    return loss


def descend(optimizer: Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(
    trial: Trial,
    model: nn.Module,
    batches: Iterable[Batch],
    loss: Loss | None = None,
    optimizer: Optimizer | None = None,
) -> None:
    loss, optimizer = loss or usual_loss(model), optimizer or adamw(model)
    trial.watch(model, optimizer)
    for inputs, targets in batches:
        loss(inputs, targets).backward()
        optimizer.step()
        optimizer.zero_grad()


def evaluate(model: nn.Module, data: Data) -> float:
    model.eval()
    return data.error(lambda inputs: scores(model(inputs)))
