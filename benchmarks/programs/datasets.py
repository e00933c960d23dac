"""The programs' data, each split into a training part and a held-out part, with the error on the latter."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import tasks
from benchmarks.tasks import Batch

WORDS = 24
TOPICS = 4
SENTENCE = 8
Predict = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Data:
    """Every fifth sample is held out."""

    inputs: Tensor
    targets: Tensor

    @property
    def training(self) -> Batch:
        kept = torch.arange(len(self.inputs)) % 5 != 0
        return self.inputs[kept], self.targets[kept]

    @property
    def held_out(self) -> Batch:
        return self.inputs[::5], self.targets[::5]

    def batches(self, steps: int, size: int = 32) -> Iterator[Batch]:
        inputs, targets = self.training
        for rows in torch.randint(len(inputs), (steps, size)):
            yield inputs[rows], targets[rows]

    @torch.no_grad()
    def error(self, predict: Predict) -> float:
        """The error rate of class scores, or the squared error of real values, over that of the best constant."""
        inputs, targets = self.held_out
        output = predict(inputs)
        if targets.is_floating_point():
            return F.mse_loss(output.view_as(targets), targets).item() / tasks.target_variance(targets)
        commonest = targets.flatten().mode().values
        return (output.argmax(-1) != targets).sum().item() / (targets != commonest).sum().item()


def _stream() -> torch.Generator:
    return torch.Generator().manual_seed(7)


def digits(*shape: int) -> Data:
    return Data(*tasks.digits(*(shape or (64,))))


def odd_digits() -> Data:
    images, labels = tasks.digits(64)
    return Data(images, labels % 2)


@cache
def surface() -> Data:
    """Six features, and a standardised target that has no linear part."""
    x = torch.randn(2500, 6, generator=_stream())
    y = (1.5 * x[:, :1]).cos() + 0.6 * (x[:, 1:2] - x[:, 2:3]).abs()
    return Data(x, (y - y.mean()) / y.std())


@cache
def topics() -> Data:
    """Sentences in which most words come from one topic's share of the vocabulary; the label is that topic."""
    stream, shape = _stream(), (2000, SENTENCE)
    labels = torch.randint(TOPICS, shape[:1], generator=stream)
    on_topic = TOPICS * torch.randint(WORDS // TOPICS, shape, generator=stream) + labels[:, None]
    stray = torch.randint(WORDS, shape, generator=stream)
    return Data(torch.where(torch.rand(shape, generator=stream) < 0.7, on_topic, stray), labels)


@cache
def language() -> Data:
    """Words and the words that follow them. Nine times in ten a word has its usual successor."""
    stream = _stream()
    successor = torch.randperm(WORDS, generator=stream)
    words = torch.randint(WORDS, (2000, SENTENCE + 1), generator=stream)
    for place in range(SENTENCE):
        usual = torch.rand(len(words), generator=stream) < 0.9
        words[usual, place + 1] = successor[words[usual, place]]
    return Data(words[:, :-1], words[:, 1:])
