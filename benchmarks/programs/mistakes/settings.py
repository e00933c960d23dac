"""One setting far from a workable value."""

import torch
from torch import nn

from benchmarks.programs import libraries
from benchmarks.programs.datasets import digits, language, topics
from benchmarks.programs.parts import adamw, evaluate, momentum_sgd, perceptron, train, usual_loss
from benchmarks.programs.program import mistake, sound


def _train_with_clipping(trial, model, optimizer, clip, limit):
    loss = usual_loss(model)
    trial.watch(model, optimizer)
    for batch in digits().batches(250):
        optimizer.zero_grad()
        loss(*batch).backward()
        clip(model.parameters(), limit)
        optimizer.step()
    return evaluate(model, digits())


@mistake("code", "learning-rate", pattern="eps")
def epsilon_without_its_minus(trial):
    model = libraries.llama()
    train(trial, model, language().batches(100, 16), optimizer=adamw(model, eps=1e8 if trial.bug else 1e-8))
    return evaluate(model, language())


@mistake("code", "learning-rate", pattern="clip")
def gradient_values_clipped_to_almost_nothing(trial):
    model = perceptron(64, 48, 10)
    limit = 1e-5 if trial.bug else 1.0
    return _train_with_clipping(trial, model, momentum_sgd(model, 0.02), nn.utils.clip_grad_value_, limit)


@mistake("learning-rate", pattern="rate")
def rate_for_sgd_given_to_adam(trial):
    model = libraries.bert()
    train(trial, model, topics().batches(120), optimizer=adamw(model, 0.3 if trial.bug else 3e-3))
    return evaluate(model, topics())


@mistake("learning-rate", pattern="rate")
def fine_tuning_rate_given_to_sgd(trial):
    data, model = digits(1, 8, 8), libraries.vit()
    train(trial, model, data.batches(150), optimizer=torch.optim.SGD(model.parameters(), 2e-5 if trial.bug else 0.1))
    return evaluate(model, data)


@mistake("code", "learning-rate", pattern="decay")
def rate_decay_given_as_weight_decay(trial):
    model = perceptron(64, 48, 48, 10)
    optimizer = torch.optim.RMSprop(model.parameters(), 2e-3, weight_decay=0.95 if trial.bug else 0)
    train(trial, model, digits().batches(300), optimizer=optimizer)
    return evaluate(model, digits())


@sound
def tight_clipping_under_adam(trial):
    model = perceptron(64, 48, 10)
    return _train_with_clipping(trial, model, adamw(model), nn.utils.clip_grad_norm_, 1e-3)


@sound
def decoupled_weight_decay_of_one(trial):
    data, model = digits(1, 8, 8), libraries.vit()
    train(trial, model, data.batches(150), optimizer=adamw(model, weight_decay=1.0))
    return evaluate(model, data)
