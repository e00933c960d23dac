"""Models built on a trunk that has really been trained."""

from __future__ import annotations

from collections import OrderedDict
from copy import deepcopy
from functools import cache

import torch
from torch import nn

from benchmarks.accuracy.models.dense import LowRankAdapter, chain
from benchmarks.case import Case, adam
from benchmarks.edits import HE
from benchmarks.tasks import VECTORS


@cache
def _trained_trunk() -> nn.Sequential:
    # The first caller's random stream must not differ from that of the callers who find the trunk cached.
    with torch.random.fork_rng(devices=[]):
        case = Case("pretraining", lambda: chain([64, 80, 64, 48, 10], nn.ReLU), VECTORS, adam(4e-3), 500, HE)
        setup = case.build(seed=99)
        setup.train()
    return setup.model[:-1]


def with_new_head(frozen: bool = False) -> nn.Sequential:
    trunk = deepcopy(_trained_trunk()).requires_grad_(not frozen)
    return nn.Sequential(OrderedDict(trunk=trunk, head=nn.Linear(48, 10)))


def with_adapters() -> nn.Sequential:
    """Only the adapters train, the head's included."""
    model = with_new_head(frozen=True)
    for index, layer in enumerate(model.trunk):
        if isinstance(layer, nn.Linear):
            model.trunk[index] = LowRankAdapter(layer)
    model.head = LowRankAdapter(model.head)
    return model
