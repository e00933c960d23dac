"""Models in which gates, decays or parallel branches decide what gets through."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.accuracy.models.dense import chain


class Highway(nn.Module):
    def __init__(self, depth: int = 30, width: int = 32) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(64, width), nn.Linear(width, 10)
        self.transforms = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.gates = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        for gate in self.gates:
            nn.init.constant_(gate.bias, -3.0)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for transform, gate in zip(self.transforms, self.gates, strict=True):
            opening = gate(x).sigmoid()
            x = opening * transform(x).relu() + (1 - opening) * x
        return self.head(x)


class Towers(nn.Module):
    """Deep branches side by side, with no skip."""

    def __init__(self, depth: int = 12, width: int = 32) -> None:
        super().__init__()
        self.towers = nn.ModuleList(chain([64, *[width] * depth], nn.ReLU) for _ in range(3))
        self.head = nn.Linear(3 * width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(torch.cat([tower(x).relu() for tower in self.towers], -1))


class GatedAverage(nn.Module):
    """A recurrent cell whose gate depends on the input alone."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.write, self.gate, self.head = nn.Linear(8, width), nn.Linear(8, width), nn.Linear(width, 10)
        nn.init.constant_(self.gate.bias, -2.5)

    def forward(self, x: Tensor) -> Tensor:
        state = x.new_zeros(len(x), self.head.in_features)
        for frame in x.unbind(1):
            update = self.gate(frame).sigmoid()
            state = (1 - update) * state + update * self.write(frame)
        return self.head(4 * state)


class LinearRecurrence(nn.Module):
    """Each channel's state decays by exp(-exp(log_rate)) in each step."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.write, self.head = nn.Linear(8, width), nn.Linear(width, 10)
        self.log_rate = nn.Parameter(torch.empty(width).uniform_(-5, -2.5))

    def forward(self, x: Tensor) -> Tensor:
        decay, state = torch.exp(-torch.exp(self.log_rate)), x.new_zeros(len(x), self.head.in_features)
        for frame in x.unbind(1):
            state = decay * state + self.write(frame)
        return self.head(state.tanh())


class SelectiveScan(nn.Module):
    """A diagonal state-space layer whose step sizes depend on the input."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.write, self.step, self.head = nn.Linear(8, width), nn.Linear(8, width), nn.Linear(width, 10)
        self.log_rate = nn.Parameter(torch.linspace(1, 4, width).log())
        with torch.no_grad():
            self.step.bias.uniform_(math.log(1e-3), math.log(1e-1))

    def forward(self, x: Tensor) -> Tensor:
        steps = F.softplus(self.step(x))
        decays, writes = torch.exp(steps * -self.log_rate.exp()), steps * self.write(x)
        state = x.new_zeros(len(x), self.head.in_features)
        for decay, write in zip(decays.unbind(1), writes.unbind(1), strict=True):
            state = decay * state + write
        return self.head(F.rms_norm(state, state.shape[-1:]))


class ActivatedBranches(nn.Module):
    """Each residual branch ends in a norm and then a ReLU, behind a stem that cannot learn."""

    def __init__(self, width: int = 24) -> None:
        super().__init__()
        self.stem = nn.Linear(2, width).requires_grad_(False)
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU()) for _ in range(4)
        )
        self.head = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for branch in self.branches:
            x = x + branch(x)
        return self.head(x)
