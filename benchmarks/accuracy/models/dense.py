"""Models made of dense layers."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def chain(sizes: list[int], *between: Callable[[], nn.Module]) -> nn.Sequential:
    """Dense layers of these sizes, with modules made by `between` after all but the last."""
    model = nn.Sequential()
    for fan_in, fan_out in pairwise(sizes[:-1]):
        model.extend([nn.Linear(fan_in, fan_out), *(make() for make in between)])
    return model.append(nn.Linear(*sizes[-2:]))


class Perceptron(nn.Module):
    """Its activation is a function, and its head is declared before the layers that feed it."""

    def __init__(self, depth: int, activation: Callable[[Tensor], Tensor] = F.relu, width: int = 56) -> None:
        super().__init__()
        self.head = nn.Linear(width, 10)
        self.hidden = nn.ModuleList(nn.Linear(width if index else 64, width) for index in range(depth))
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.head.weight.dtype)
        for layer in self.hidden:
            x = self.activation(layer(x))
        return self.head(x).float()


class Autoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = chain([64, 96, 48, 20], nn.GELU)
        self.decoder = chain([20, 48, 96, 64], nn.GELU)

    def forward(self, x: Tensor) -> Tensor:
        return self.decoder(self.encoder(x))


class EinsumMixer(nn.Module):
    """Mixes rows and channels in turn, with bare (in, out) parameters and no submodule."""

    def __init__(self, depth: int = 4, width: int = 24) -> None:
        super().__init__()

        def drawn(fan_in: int, fan_out: int, gain: float) -> nn.Parameter:
            return nn.Parameter(torch.randn(fan_in, fan_out) * math.sqrt(gain / fan_in))

        self.embed = drawn(8, width, 1)
        self.rows = nn.ParameterList(drawn(8, 8, 1) for _ in range(depth))
        self.channels = nn.ParameterList(drawn(width, width, 2) for _ in range(depth))
        self.readout = drawn(8 * width, 10, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = x @ self.embed
        for rows, channels in zip(self.rows, self.channels, strict=True):
            x = torch.einsum("brc,rs->bsc", x, rows)
            x = torch.einsum("bsc,cd->bsd", x, channels).relu()
        return x.flatten(1) @ self.readout


class SineField(nn.Module):
    """A coordinate network with the initialisation of SIREN (Sitzmann et al., 2020)."""

    FREQUENCY = 30

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.layers = chain([2, width, width, width, width, 1])
        nn.init.uniform_(self.layers[0].weight, -0.5, 0.5)
        bound = math.sqrt(6 / width) / self.FREQUENCY
        for layer in self.layers[1:]:
            nn.init.uniform_(layer.weight, -bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = torch.sin(self.FREQUENCY * layer(x))
        return self.layers[-1](x)


class ResidualTower(nn.Module):
    """No normalisation. With `rezero`, each branch is multiplied by a scalar that starts at zero."""

    def __init__(self, depth: int, rezero: bool = False, width: int = 40) -> None:
        super().__init__()
        self.stem = nn.Linear(64, width)
        self.branches = nn.ModuleList(chain([width] * 3, nn.ReLU) for _ in range(depth))
        self.gates = nn.Parameter(torch.zeros(depth)) if rezero else None
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for index, branch in enumerate(self.branches):
            x = x + (branch(x) if self.gates is None else self.gates[index] * branch(x))
        return self.head(x)


class ModulatedDenoiser(nn.Module):
    """adaLN-Zero: the layers that give shift, scale and gate start at zero, and so does the output layer."""

    def __init__(self, depth: int = 3, width: int = 48) -> None:
        super().__init__()
        self.embed = nn.Linear(64, width)
        self.condition = chain([64, width, width], nn.SiLU)
        self.modulations = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(depth))
        self.branches = nn.ModuleList(chain([width, 2 * width, width], nn.GELU) for _ in range(depth))
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.output = nn.Linear(width, 64)
        for parameter in [*self.modulations.parameters(), *self.output.parameters()]:
            nn.init.zeros_(parameter)

    def forward(self, noisy: Tensor) -> Tensor:
        x, condition = self.embed(noisy), F.silu(self.condition(noisy))
        for modulation, branch in zip(self.modulations, self.branches, strict=True):
            shift, scale, gate = modulation(condition).chunk(3, -1)
            x = x + gate * branch(self.norm(x) * (1 + scale) + shift)
        return self.output(self.norm(x))


class LowRankAdapter(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 6) -> None:
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Parameter(torch.randn(rank, base.in_features) / math.sqrt(base.in_features))
        self.up = nn.Parameter(torch.zeros(base.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + 2 * F.linear(F.linear(x, self.down), self.up)


class SwitchClassifier(nn.Module):
    """Top-1 routing. The router's bias keeps the last experts in reserve, so they see no sample."""

    def __init__(self, experts: int = 8, idle: int = 3, width: int = 32) -> None:
        super().__init__()
        self.stem = nn.Linear(64, width)
        self.router = nn.Linear(width, experts)
        nn.init.constant_(self.router.bias[-idle:], -4.0)
        self.experts = nn.ModuleList(chain([width] * 3, nn.GELU) for _ in range(experts))
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        weight, choice = self.router(x).softmax(-1).max(-1)
        routed = torch.zeros_like(x)
        for index in choice.unique().tolist():
            rows = (choice == index).nonzero().squeeze(1)
            routed.index_add_(0, rows, weight[rows, None] * self.experts[index](x[rows]))
        return self.head(x + routed)


class AngularClassifier(nn.Module):
    """Turns features into angles. Without a margin `asin` meets 1, where it is finite and its derivative is not."""

    def __init__(self, margin: float) -> None:
        super().__init__()
        self.features = chain([64, 48, 24], nn.ReLU)
        self.head = nn.Linear(24, 10)
        self.margin = margin

    def forward(self, x: Tensor) -> Tensor:
        features = self.features(x)
        sines = features / features.abs().amax(-1, keepdim=True)
        return self.head(torch.asin(sines * (1 - self.margin)))


class NormTower(nn.Module):
    """Many batch-normalised layers. Without `skips` their gradients grow with depth whatever the weights' scale."""

    def __init__(self, skips: bool, depth: int = 48, width: int = 24) -> None:
        super().__init__()
        self.stem = nn.Linear(64, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, width, bias=False)) for _ in range(depth)
        )
        self.head = nn.Linear(width, 10)
        self.skips = skips

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x) if self.skips else block(x)
        return self.head(x)
