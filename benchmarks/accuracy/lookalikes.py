"""Set-ups that fail although their initialisation is sound."""

from __future__ import annotations

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.accuracy.healthy import HEALTHY
from benchmarks.accuracy.models import dense, sequence
from benchmarks.case import Case, adam, sgd
from benchmarks.edits import HE
from benchmarks.tasks import BYTE_IMAGES, VECTORS, Batch

INPUTS, TARGETS = 0, 1


def _fault(twin: str | Case, what: str, cause: str, **fault: Any) -> Case:
    sound = HEALTHY[twin] if isinstance(twin, str) else twin
    return sound.broken(f"{sound.name}/{what}", cause, **fault)


def _poison(part: int, value: float, at_step: int) -> Callable[[int, Batch], Batch]:
    def corrupt(step: int, batch: Batch) -> Batch:
        if step == at_step:
            batch[part].view(-1)[5] = value
        return batch

    return corrupt


def _misalign_labels(_step: int, batch: Batch) -> Batch:
    return batch[INPUTS], batch[TARGETS].roll(1, 0)


class _Detach(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.detach()


def _narrow_neck(link: type[nn.Module]) -> nn.Module:
    """The neck is too narrow for the head to succeed on untrained features."""
    return nn.Sequential(dense.chain([64, 48, 48, 3], nn.ReLU), link(), nn.Linear(3, 10))


def _shallow(dtype: torch.dtype) -> Callable[[], nn.Module]:
    return lambda: dense.Perceptron(3).to(dtype)


_NECK = Case("narrow-neck", lambda: _narrow_neck(nn.Identity), VECTORS, adam(4e-3))
_ADAM = Case("relu-3", _shallow(torch.float32), VECTORS, adam(2e-3), 100)
_SMALL_STEPS = Case("small-steps", _shallow(torch.float32), VECTORS, adam(5e-5), 600, HE)
_ANGLES = Case("angles", lambda: dense.AngularClassifier(margin=0.05), VECTORS, adam(4e-3))

LEARNING_RATE = [
    _fault("concatenation", "sgd-lr-4", "learning-rate", optimizer=sgd(4)),
    _fault("post-norm", "adam-lr-0.3", "learning-rate", optimizer=adam(0.3)),
    _fault("elu-8", "schedule-jumps", "learning-rate", schedule=lambda step: 1 if step < 45 else 500),
    _fault("gru", "adam-lr-1e-7", "learning-rate", optimizer=adam(1e-7)),
    _fault("depthwise", "sgd-lr-1e-7", "learning-rate", optimizer=sgd(1e-7)),
]

DATA = [
    _fault("concatenation", "raw-pixels", "data", task=BYTE_IMAGES),
    _fault("elu-8", "inputs-times-1e-5", "data", corrupt=lambda _, batch: (1e-5 * batch[INPUTS], batch[TARGETS])),
    _fault("gru", "nan-input-at-0", "data", corrupt=_poison(INPUTS, math.nan, 0)),
    _fault("conv1d", "inf-input-at-71", "data", corrupt=_poison(INPUTS, math.inf, 71)),
    _fault("autoencoder", "nan-target-seen", "data", corrupt=_poison(TARGETS, math.nan, 19), shows_loss=True),
    _fault("transposed", "inf-target-unseen", "data", corrupt=_poison(TARGETS, math.inf, 43), undecidable=True),
    _fault(
        replace(_ADAM, steps=600),
        "labels-misaligned",
        "data",
        corrupt=_misalign_labels,
        shows_loss=True,
        undecidable=True,
    ),
]

CODE = [
    _fault("leaky-12-in-place", "gradients-never-cleared", "code", clears_gradients=False),
    _fault("class-token", "optimizer-holds-a-copy", "code", optimizer=lambda model: adam(3e-3)(deepcopy(model))),
    _fault(_NECK, "detached-trunk", "code", model=lambda: _narrow_neck(_Detach)),
    _fault(_ADAM, "float16-under-adam", "code", model=_shallow(torch.float16)),
    _fault(_SMALL_STEPS, "bfloat16-rounds-them-away", "code", model=_shallow(torch.bfloat16)),
    _fault("causal-mask-tied-embedding", "row-all-masked", "code", model=lambda: sequence.CharacterModel(hide_from=0)),
    _fault(_ANGLES, "infinite-derivative", "code", model=lambda: dense.AngularClassifier(margin=0)),
]

LOOK_ALIKES = LEARNING_RATE + DATA + CODE
