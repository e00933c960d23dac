"""A training set-up with a label, and the ordinary loop that decides whether the label is true."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.tasks import Batch, Task

Edit = Callable[[nn.Module], object]
MakeOptimizer = Callable[[nn.Module], Optimizer]


@dataclass(frozen=True, eq=False)
class Case:
    """`cause` is "healthy" or the cause that a finding should give. A faulty case has a `twin` without the fault."""

    name: str
    model: Callable[[], nn.Module]
    task: Task
    optimizer: MakeOptimizer
    steps: int = 150
    init: Edit | None = None
    """The scheme that the model's author chose; None keeps the layers' defaults."""
    spoil: Edit | None = None
    """A mistake made after `init`."""
    schedule: Callable[[int], float] | None = None
    corrupt: Callable[[int, Batch], Batch] | None = None
    clears_gradients: bool = True
    shows_loss: bool = False
    """The loop passes its loss and batch to `Watcher.observe`."""
    cause: str = "healthy"
    undecidable: bool = False
    """What a watcher sees does not settle the cause, so "unknown" is right too."""
    twin: Case | None = None

    def broken(self, name: str, cause: str = "init", **fault: Any) -> Case:
        return replace(self, name=name, cause=cause, twin=self, **fault)

    def build(self, seed: int = 0) -> Setup:
        """A fresh model, optimizer and batches. Seeds torch's global random stream."""
        torch.manual_seed(seed)
        model = self.model()
        with torch.no_grad():
            for edit in filter(None, (self.init, self.spoil)):
                edit(model)
        batches = self.task.batches(self.steps, seed)
        if self.corrupt:
            batches = [self.corrupt(step, batch) for step, batch in enumerate(batches)]
        return Setup(self, model, self.optimizer(model), batches)


@dataclass(frozen=True)
class Setup:
    case: Case
    model: nn.Module
    optimizer: Optimizer
    batches: list[Batch]

    def first_loss(self) -> Tensor:
        """The `run` argument of `check` and `fix`."""
        return self.case.task.loss(self.model, self.batches[0])

    def train(self, observe: Callable[..., object] | None = None) -> float:
        """The mean loss over the last tenth of the steps, or inf where that is not a number."""
        case, losses = self.case, []
        scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, case.schedule) if case.schedule else None
        for batch in self.batches:
            loss = case.task.loss(self.model, batch)
            if observe and case.shows_loss:
                observe(loss=loss, batch=batch)
            loss.backward()
            self.optimizer.step()
            if case.clears_gradients:
                self.model.zero_grad()
            if scheduler:
                scheduler.step()
            losses.append(loss.item())
        final = fmean(losses[-math.ceil(len(losses) / 10) :])
        return math.inf if math.isnan(final) else final


@cache
def final_loss(case: Case, seed: int) -> float:
    return case.build(seed).train()


def progress(loss: float, reference: Case, seed: int) -> float:
    """How far `loss` lies from the best constant prediction (0) towards where `reference` ends (1)."""
    chance = reference.task.chance
    return max(0.0, (chance - loss) / (chance - final_loss(reference, seed)))


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def sgd(lr: float, momentum: float = 0.9) -> MakeOptimizer:
    return lambda model: torch.optim.SGD(_trainable(model), lr=lr, momentum=momentum)


def adam(lr: float, **options: Any) -> MakeOptimizer:
    return lambda model: torch.optim.Adam(_trainable(model), lr=lr, foreach=True, **options)
