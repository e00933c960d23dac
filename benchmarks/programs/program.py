"""How a program is declared, and how it is run with and without a watcher."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.optim import Optimizer

MARKER = "# source"
"""The comment on each line that a finding may give as its source."""

Watch = Callable[[nn.Module, Optimizer | None], object]


@dataclass
class Trial:
    """One execution of a program: whether the mistake is switched on, and who watches its networks."""

    bug: bool
    on_watch: Watch | None = None
    models: list[nn.Module] = field(default_factory=list)

    def watch(self, model: nn.Module, optimizer: Optimizer | None = None) -> None:
        """Stands where a user would call `initwatch.watch`. The watcher stays on until the program returns."""
        self.models.append(model)
        if self.on_watch:
            self.on_watch(model, optimizer)


Body = Callable[[Trial], float]
"""Trains, then returns an error on held-out data: 0 is perfect, and 1 is what no learning achieves."""


@dataclass(frozen=True)
class Program:
    body: Body
    causes: tuple[str, ...] = ()
    """The causes that fit the mistake. A sound program has none."""
    pattern: str = ""
    """A regular expression that the first alarm's message must match, whatever the case."""
    step: int | None = None
    """The optimizer step, counted from 0, in which a mid-run fault strikes."""

    @property
    def name(self) -> str:
        return self.body.__name__

    @property
    def group(self) -> str:
        """The name of the file that declares it."""
        return self.body.__module__.rpartition(".")[2]

    @property
    def marked_lines(self) -> set[str]:
        """The marked lines, in the form of `Finding.source`."""
        lines, first = inspect.getsourcelines(self.body)
        path = inspect.getfile(self.body)
        return {f"{path}:{number}" for number, line in enumerate(lines, first) if MARKER in line}

    def run(self, trial: Trial, seed: int) -> float:
        torch.manual_seed(seed)
        return float(self.body(trial))


def mistake(*causes: str, pattern: str, step: int | None = None) -> Callable[[Body], Program]:
    return lambda body: Program(body, causes, pattern, step)


def sound(body: Body) -> Program:
    return Program(body)
