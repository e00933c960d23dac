"""Mistakes in how the samples are scaled, paired and ordered."""

import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.programs import libraries
from benchmarks.programs.datasets import Data, digits, surface, topics
from benchmarks.programs.parts import adamw, evaluate, momentum_sgd, perceptron, train
from benchmarks.programs.program import mistake, sound


@mistake("data", "code", pattern="target|label")
def inputs_shuffled_without_their_labels(trial):
    model, (images, labels) = perceptron(64, 48, 10), digits().training

    def epochs():
        for _ in range(10):
            order = torch.randperm(len(images))
            yield from zip(images[order].split(32), (labels if trial.bug else labels[order]).split(32), strict=True)

    train(trial, model, epochs())
    return evaluate(model, digits())


@mistake("data", "code", pattern="same|identical|repeat")
def loader_restarted_for_every_batch(trial):
    data, model = digits(1, 8, 8), libraries.vit()
    loader = DataLoader(TensorDataset(*data.training), batch_size=16, shuffle=not trial.bug)
    train(trial, model, (next(iter(loader)) for _ in range(150)))
    return evaluate(model, data)


@mistake("data", pattern="shuffl|sorted|one class|single class|same label")
def reviews_read_in_order_of_their_label(trial):
    model, (words, labels) = libraries.bert(), topics().training
    order = labels.argsort()
    train(trial, model, DataLoader(TensorDataset(words[order], labels[order]), batch_size=12, shuffle=not trial.bug))
    return evaluate(model, topics())


@mistake("data", pattern="feature|column")
def calendar_year_as_a_feature(trial):
    years = 2000 + torch.randint(25, (len(surface().inputs), 1)).float()
    data = Data(torch.cat([surface().inputs, years if trial.bug else (years - 2012) / 7], 1), surface().targets)
    model = perceptron(7, 48, 48, 1)
    train(trial, model, data.batches(300))
    return evaluate(model, data)


@mistake("data", pattern="target")
def targets_in_millionths(trial):
    data = Data(surface().inputs, surface().targets * (1e-6 if trial.bug else 1))
    model = perceptron(6, 48, 48, 1)
    train(trial, model, data.batches(300))
    return evaluate(model, data)


@sound
def whole_training_set_in_every_batch(trial):
    model = perceptron(6, 32, 32, 1)
    train(trial, model, [surface().training] * 200, optimizer=adamw(model, 1e-2))
    return evaluate(model, surface())


@sound
def raw_features_standardised_by_the_first_layer(trial):
    data = Data(surface().inputs * torch.logspace(-1, 4, 6) + 50, surface().targets)
    model = perceptron(6, 48, 48, 1).insert(0, torch.nn.BatchNorm1d(6))
    train(trial, model, data.batches(300, 64), optimizer=momentum_sgd(model, 0.02))
    return evaluate(model, data)
