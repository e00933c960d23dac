"""Data sets that need no download, each with its loss and the loss of the best constant prediction."""

from __future__ import annotations

import argparse
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]
CHARACTERS = 128
IGNORED = -100


def cross_entropy(model: nn.Module, batch: Batch) -> Tensor:
    inputs, labels = batch
    return F.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


def squared_error(model: nn.Module, batch: Batch) -> Tensor:
    inputs, targets = batch
    return F.mse_loss(model(inputs), targets)


def binary_cross_entropy(model: nn.Module, batch: Batch) -> Tensor:
    inputs, labels = batch
    return F.binary_cross_entropy_with_logits(model(inputs), F.one_hot(labels, 10).float())


def label_entropy(labels: Tensor) -> float:
    counts = labels[labels != IGNORED].bincount()
    return torch.special.entr(counts / counts.sum()).sum().item()


def target_variance(targets: Tensor) -> float:
    return targets.var(0, correction=0).mean().item()


def binary_entropy(labels: Tensor) -> float:
    rates = labels.bincount() / len(labels)
    return (torch.special.entr(rates) + torch.special.entr(1 - rates)).mean().item()


@dataclass(frozen=True)
class Task:
    data: Callable[[], Batch]
    loss: Callable[[nn.Module, Batch], Tensor] = cross_entropy
    constant_loss: Callable[[Tensor], float] = label_entropy
    batch_size: int = 32

    @cached_property
    def chance(self) -> float:
        return self.constant_loss(self.data()[1])

    def batches(self, steps: int, seed: int) -> list[Batch]:
        inputs, targets = self.data()
        draws = torch.randint(len(inputs), (steps, self.batch_size), generator=torch.Generator().manual_seed(seed))
        return [(inputs[rows], targets[rows]) for rows in draws]


def regression(data: Callable[[], Batch], batch_size: int = 32) -> Task:
    return Task(data, squared_error, target_variance, batch_size)


def _fixed_stream() -> torch.Generator:
    return torch.Generator().manual_seed(1234)


@cache
def pixels() -> Batch:
    """scikit-learn's copy of the UCI optical digits (E. Alpaydin, C. Kaynak), with pixels in [0, 1]."""
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)


def digits(*shape: int) -> Batch:
    images, labels = pixels()
    return ((images - images.mean()) / images.std()).view(-1, *shape), labels


def noisy_digits(*shape: int) -> Batch:
    clean, _ = digits(*shape)
    return clean + 0.4 * torch.randn(clean.shape, generator=_fixed_stream()), clean


@cache
def tones(length: int) -> Batch:
    """Noisy sine waves of random phase; the label is one of ten pitches."""
    stream = _fixed_stream()
    labels = torch.randint(10, (2000,), generator=stream)
    phase = 2 * math.pi * torch.rand(2000, 1, generator=stream)
    waves = torch.sin(0.25 * (labels[:, None] + 1) * torch.arange(length) + phase)
    return 1.3 * waves + 0.3 * torch.randn(waves.shape, generator=stream), labels


@cache
def source_text(length: int) -> Tensor:
    """The source of `argparse`, with runs of white space collapsed, as rows of character codes."""
    codes = torch.tensor(list(" ".join(inspect.getsource(argparse).split()).encode("ascii", "ignore")))
    return codes.unfold(0, length, length)


def _next_character() -> Batch:
    rows = source_text(17)
    return rows[:, :-1], rows[:, 1:]


def _first_symbol() -> Batch:
    """The label is shown once, at the start, and noise follows: only memory solves it."""
    stream = _fixed_stream()
    labels = torch.randint(8, (2000,), generator=stream)
    sequences = 0.2 * torch.randn(2000, 16, 8, generator=stream)
    sequences[:, 0] += 3 * F.one_hot(labels)
    return sequences, labels


def _lookup() -> Batch:
    """Each row holds a key and a value; the label is the value under the first row's key: only attention finds it."""
    stream = _fixed_stream()
    keys = torch.rand(4000, 8, generator=stream).argsort()
    values = torch.rand(4000, 8, generator=stream).argsort()
    table = torch.cat([F.one_hot(keys), F.one_hot(values)], -1)
    asked = torch.randint(8, (4000,), generator=stream)
    question = F.one_hot(asked, 16)[:, None]
    return 2.0 * torch.cat([question, table], 1), values[keys == asked[:, None]]


def _ripples() -> Batch:
    points = 2 * torch.rand(4000, 2, generator=_fixed_stream()) - 1
    return points, torch.sin(12 * points.norm(dim=1, keepdim=True)) + 0.5 * torch.cos(9 * points[:, :1])


def _house_prices() -> Batch:
    features = torch.randn(2000, 12, generator=_fixed_stream())
    return features, 4000 + 1500 * features[:, :3].sum(1, keepdim=True) + 800 * features[:, 3:4].abs()


def _digit_from_label() -> Batch:
    images, labels = digits(1, 8, 8)
    return 3.0 * F.one_hot(labels), images


def _ink() -> Batch:
    """A target that is never negative."""
    images, _ = digits(64)
    return images, pixels()[0][:, :32].sum(1, keepdim=True) / 4


def _heat_map_loss(model: nn.Module, batch: Batch) -> Tensor:
    """One of 1,000 outputs is positive. The focal loss is summed over them, as detectors do."""
    inputs, labels = batch
    chances, is_positive = model(inputs).sigmoid().clamp(1e-4, 1 - 1e-4), F.one_hot(labels * 100, 1000).bool()
    right = torch.where(is_positive, chances, 1 - chances)
    return -((1 - right) ** 2 * right.log()).sum() / len(labels)


def _first_symbol_then_silence() -> Batch:
    sequences, labels = _first_symbol()
    return F.pad(sequences[:, :2], (0, 0, 0, 38)), labels


VECTORS = Task(lambda: digits(64))
IMAGES = Task(lambda: digits(1, 8, 8), batch_size=16)
ROWS = Task(lambda: digits(8, 8))
BYTE_IMAGES = Task(lambda: (255 * pixels()[0].view(-1, 1, 8, 8), pixels()[1]), batch_size=16)
TWENTY_VECTORS = Task(lambda: (digits(64)[0][:20], pixels()[1][:20]))
ONE_VERSUS_REST = Task(lambda: digits(64), binary_cross_entropy, binary_entropy)
TONES = Task(lambda: (tones(32)[0][:, None], tones(32)[1]), batch_size=16)
TEXT = Task(_next_character, batch_size=12)
RECALL = Task(_first_symbol)
LOOKUP = Task(_lookup)
DENOISE_VECTORS = regression(lambda: noisy_digits(64))
DENOISE_IMAGES = regression(lambda: noisy_digits(1, 8, 8), 8)
DRAW_DIGITS = regression(_digit_from_label, 16)
INK = regression(_ink)
HEAT_MAP = Task(lambda: digits(64), _heat_map_loss, lambda _: 1.8)  # what the best constant output gives
SILENT_RECALL = Task(_first_symbol_then_silence)
RIPPLES = regression(_ripples, 128)
PRICES = regression(_house_prices)
