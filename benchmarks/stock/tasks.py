"""Tasks in the form that transformers models take them: the model is given the labels and returns the loss."""

from __future__ import annotations

import keyword
import random
from functools import cache

import torch
from torch import Tensor, nn

from benchmarks.tasks import CHARACTERS, Batch, Task, digits, source_text, tones

CIPHERS = 10


def own_loss(model: nn.Module, batch: Batch) -> Tensor:
    inputs, labels = batch
    return model(inputs, labels=labels).loss


@cache
def _keywords(length: int) -> Tensor:
    """Rows of characters from a random stream of Python's keywords: text that 100 steps can make sense of."""
    text = " ".join(random.Random(0).choices(keyword.kwlist[:12], k=5000))
    return torch.tensor(list(text.encode())).unfold(0, length, length)


def _own_text() -> Batch:
    return _keywords(16), _keywords(16)


def _continuation() -> Batch:
    rows = _keywords(24)
    return rows[:, :8], rows[:, 8:]


def _enciphered() -> Batch:
    """Text shifted through the alphabet by one of ten amounts; the label says which. Token 1 opens each row."""
    rows = source_text(12)
    labels = torch.arange(len(rows)) % CIPHERS
    shifted = 3 + (rows + 11 * labels[:, None]) % (CHARACTERS - 3)
    return torch.cat([torch.ones_like(rows[:, :1]), shifted], 1), labels


def _large_digits() -> Batch:
    images, labels = digits(1, 8, 8)
    return images.repeat_interleave(2, 2).repeat_interleave(2, 3), labels


def _spectrograms() -> Batch:
    """16 frequency bins by 16 frames."""
    waves, labels = tones(120)
    power = torch.stft(waves, 30, hop_length=6, window=torch.hann_window(30), center=False, return_complex=True).abs()
    levels = power.log1p()
    return (levels - levels.mean()) / levels.std(), labels


LANGUAGE_MODEL = Task(_own_text, own_loss, batch_size=12)
CONTINUATION = Task(_continuation, own_loss, batch_size=12)
CLASSIFY_TEXT = Task(_enciphered, own_loss, batch_size=16)
CLASSIFY_IMAGES = Task(_large_digits, own_loss, batch_size=24)
CLASSIFY_WAVES = Task(lambda: tones(120), own_loss, batch_size=16)
CLASSIFY_SPECTROGRAMS = Task(_spectrograms, own_loss, batch_size=16)
