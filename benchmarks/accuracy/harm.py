"""Random models at any stage of training, on which `fix()` must never make the loss after training worse."""

from __future__ import annotations

import random
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from benchmarks import scoring, tasks
from benchmarks.accuracy.models import dense, gated, sequence
from benchmarks.case import Case, Setup, adam, sgd
from benchmarks.edits import HE, in_turn, matrices, normal, times
from benchmarks.scoring import Mark

STAGES = {"fresh": 0, "half-trained": 40, "converged": 500}
"""Steps of training before `fix()`."""
STEPS_AFTER, OTHER_SEEDS = 150, (1, 2, 3)
ACTIVATIONS = (nn.ReLU, nn.GELU, nn.Tanh, nn.SiLU, nn.Sigmoid)


@dataclass(frozen=True)
class RandomModel:
    number: int

    @property
    def name(self) -> str:
        return f"{self.number}-{self.stage}"

    @property
    def stage(self) -> str:
        return list(STAGES)[self.number % len(STAGES)]

    def case(self) -> Case:
        draw = random.Random(self.number)
        width, depth, activation = draw.choice([16, 32, 64]), draw.choice([1, 2, 4, 8, 14]), draw.choice(ACTIVATIONS)
        normalised = [partial(nn.BatchNorm1d, width), activation]
        model, task = draw.choice(
            [
                (lambda: dense.chain([64, *[width] * depth, 10], activation), tasks.VECTORS),
                (lambda: dense.chain([64, *[width] * depth, 10], *normalised), tasks.VECTORS),
                (lambda: dense.chain([64, *[width] * depth, 64], activation), tasks.DENOISE_VECTORS),
                (lambda: dense.chain([12, *[width] * min(depth, 4), 1], nn.ReLU), tasks.PRICES),
                (lambda: dense.ResidualTower(depth, width=width), tasks.VECTORS),
                (lambda: gated.Highway(depth, width), tasks.VECTORS),
                (partial(sequence.FusedRecurrent, draw.choice([nn.RNN, nn.GRU, nn.LSTM]), width), tasks.ROWS),
                (sequence.pre_norm_encoder, tasks.ROWS),
            ]
        )
        scaled = in_turn(HE, matrices(times(draw.choice([0.3, 0.6, 1.5, 2.5]))))
        init = draw.choice([None, HE, scaled, scaled, matrices(normal(draw.choice([0.01, 0.1, 1.0])))])
        optimizer = adam(0.02) if task is tasks.PRICES else draw.choice([adam(1e-3), adam(5e-3), sgd(0.01)])
        return Case(self.name, model, task, optimizer, STAGES[self.stage], init)


MODELS = [RandomModel(number) for number in range(240)]


def harm(subject: RandomModel, seed: int) -> Iterator[Mark]:
    """Call fix() on random models, fresh, half-trained and converged, and train on with and without its change."""
    case = subject.case()
    setup = case.build(seed)
    if case.steps:
        setup.train()
    untouched = deepcopy(setup.model)
    repair = scoring.fix(replace(setup, batches=case.task.batches(1, seed + 100)))
    yield Mark(f"{subject.stage}: changed", bool(repair.changed), repair.message, binding=False)
    is_worse, detail = False, ""
    if repair.changed:
        repaired = _loss_after_training(case, setup.model, OTHER_SEEDS[0])
        left_alone = [_loss_after_training(case, deepcopy(untouched), other) for other in OTHER_SEEDS]
        # The range of three runs is about the spread between seeds, and one run may lie that far beyond them.
        is_worse = repaired > 2 * max(left_alone) - min(left_alone)
        detail = f"loss {repaired:.3g}; untouched {', '.join(f'{loss:.3g}' for loss in left_alone)}. {repair.message}"
        yield Mark("changed: better than every untouched run", repaired < min(left_alone), detail, binding=False)
    yield Mark("no worse than seeds differ", not is_worse, detail)


def _loss_after_training(case: Case, model: nn.Module, seed: int) -> float:
    torch.manual_seed(seed)
    return Setup(case, model, case.optimizer(model), case.task.batches(STEPS_AFTER, seed)).train()
