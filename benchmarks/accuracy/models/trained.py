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
def _trained_classifier() -> nn.Sequential:
    # The first caller's random stream must not differ from that of the callers who find the trunk cached.
    with torch.random.fork_rng(devices=[]):
        case = Case("pretraining", lambda: chain([64, 80, 64, 48, 10], nn.ReLU), VECTORS, adam(4e-3), 500, HE)
        setup = case.build(seed=99)
        setup.train()
    return setup.model


def with_new_head(frozen: bool = False) -> nn.Sequential:
    trunk = deepcopy(_trained_classifier()[:-1]).requires_grad_(not frozen)
    return nn.Sequential(OrderedDict(trunk=trunk, head=nn.Linear(48, 10)))


def with_more_classes() -> nn.Sequential:
    """The trained classifier's head grows from 10 rows to 18, and the new ones start at the mean of the old."""
    model = deepcopy(_trained_classifier())
    for name, old in list(model[-1].named_parameters()):
        setattr(model[-1], name, nn.Parameter(torch.cat([old, old.mean(0).expand(8, *old.shape[1:])])))
    return model


def with_adapters() -> nn.Sequential:
    """Only the adapters train, the head's included."""
    model = with_new_head(frozen=True)
    for index, layer in enumerate(model.trunk):
        if isinstance(layer, nn.Linear):
            model.trunk[index] = LowRankAdapter(layer)
    model.head = LowRankAdapter(model.head)
    return model
