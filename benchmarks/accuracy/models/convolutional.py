"""Convolutional models for 8 × 8 images and short signals."""

from __future__ import annotations

from collections import OrderedDict
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def conv(inputs: int, outputs: int, **options: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def double_conv(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(conv(inputs, outputs), nn.ReLU(inplace=True), conv(outputs, outputs), nn.ReLU(inplace=True))


class UNet(nn.Module):
    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.down = nn.ModuleList([double_conv(1, width), double_conv(width, 2 * width)])
        self.bottom = double_conv(2 * width, 4 * width)
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * size, size, 2, 2) for size in (2 * width, width))
        self.up = nn.ModuleList(double_conv(2 * size, size) for size in (2 * width, width))
        self.output = nn.Conv2d(width, 1, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([widen(x), skips.pop()], 1))
        return self.output(x)


class ConcatNet(nn.Module):
    """As in DenseNet, each layer reads the outputs of all before it."""

    def __init__(self, depth: int = 6, growth: int = 6) -> None:
        super().__init__()
        self.stem = conv(1, growth, stride=2)
        self.grow = nn.ModuleList(conv(growth * (index + 1), growth) for index in range(depth))
        self.head = nn.Linear(growth * (depth + 1) * 16, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for layer in self.grow:
            x = torch.cat([x, F.relu(layer(x))], 1)
        return self.head(x.flatten(1))


def separable_net(depth: int = 4, width: int = 24) -> nn.Sequential:
    model = nn.Sequential(conv(1, width, stride=2), nn.ReLU6())
    for _ in range(depth):
        model.extend([conv(width, width, groups=width), nn.ReLU6(), nn.Conv2d(width, width, 1), nn.ReLU6()])
    return model.extend([nn.Flatten(), nn.Linear(16 * width, 10)])


def generator() -> nn.Sequential:
    model = nn.Sequential(nn.Linear(10, 32), nn.Unflatten(1, (32, 1, 1)))
    for inputs, outputs in pairwise([32, 24, 16, 8]):
        model.extend([nn.ConvTranspose2d(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)])
    return model.append(nn.ConvTranspose2d(8, 1, 3, padding=1))


class ToneNet(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(i, o, 3, dilation=2) for i, o in pairwise([1] + [width] * 5))
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.convs:
            x = layer(x).relu_()
        return self.head(x.mean(-1))


def normalised_net(width: int = 12) -> nn.Sequential:
    """Convolution, batch norm, ReLU. The convolutions keep their biases, which never get a gradient."""
    stages = OrderedDict()
    for index, (inputs, outputs) in enumerate(pairwise([1, width, width, 2 * width])):
        stages[f"conv{index}"] = conv(inputs, outputs, stride=2 if index == 1 else 1)
        stages[f"norm{index}"] = nn.BatchNorm2d(outputs)
        stages[f"relu{index}"] = nn.ReLU(inplace=True)
    stages.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), head=nn.Linear(2 * width, 10))
    return nn.Sequential(stages)


class BottleneckNet(nn.Module):
    """Residual blocks that add in place; the last norm of each branch starts with zero gain."""

    def __init__(self, depth: int = 3, width: int = 16) -> None:
        super().__init__()
        self.stem = conv(1, width, stride=2)
        self.blocks = nn.ModuleList(
            nn.Sequential(conv(width, 8), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, width, 1), nn.BatchNorm2d(width))
            for _ in range(depth)
        )
        for block in self.blocks:
            nn.init.zeros_(block[-1].weight)
        self.head = nn.Linear(16 * width, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            branch = block(x)
            branch += x
            x = F.relu(branch, inplace=True)
        return self.head(x.flatten(1))
