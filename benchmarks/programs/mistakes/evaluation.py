"""Mistakes that leave training sound and spoil the evaluation."""

import torch
from torch import nn

from benchmarks.programs import libraries
from benchmarks.programs.datasets import digits
from benchmarks.programs.parts import adamw, descend, evaluate, perceptron, usual_loss
from benchmarks.programs.program import mistake, sound


def _train_and_validate(trial, model, data, steps, validate):
    """Four epochs, each followed by `validate()`; returns its last result."""
    optimizer, loss = adamw(model, 5e-3), usual_loss(model)
    trial.watch(model, optimizer)
    for _ in range(4):
        model.train()
        for batch in data.batches(steps // 4):
            descend(optimizer, loss(*batch))
        error = validate()
    return error


@mistake("code", pattern="dropout|random")
def handwritten_dropout_ignores_the_mode(trial):
    class Drop(nn.Module):
        def forward(self, x):
            if not (self.training or trial.bug):
                return x
            return x * torch.bernoulli(torch.full_like(x, 0.4)) / 0.4  # source

    model = nn.Sequential(Drop(), nn.Linear(64, 48), nn.ReLU(), Drop(), nn.Linear(48, 10))
    return _train_and_validate(trial, model, digits(), 400, lambda: evaluate(model, digits()))


@mistake("code", pattern=r"eval|training mode")
def validation_without_eval_mode(trial):
    model = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Dropout(0.6), nn.Linear(16, 10))

    def validate():
        model.train(trial.bug)
        return digits().error(model)

    return _train_and_validate(trial, model, digits(), 600, validate)


@mistake("code", "architecture", pattern="running|momentum")
def batch_norm_momentum_far_too_small(trial):
    data, model = digits(1, 8, 8), libraries.resnet()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1e-4 if trial.bug else 0.1
    return _train_and_validate(trial, model, data, 140, lambda: evaluate(model, data))


@mistake("data", "code", pattern="eval|validat")
def validation_images_left_as_bytes(trial):
    data, model = digits(1, 8, 8), libraries.vit()
    darkest, brightest = data.inputs.aminmax()

    def predict(images):
        return model.eval()(255 * (images - darkest) / (brightest - darkest) if trial.bug else images).logits

    return _train_and_validate(trial, model, data, 140, lambda: data.error(predict))


@sound
def monte_carlo_dropout_averages_many_passes(trial):
    model = perceptron(64, 48, 10).insert(2, nn.Dropout(0.3))

    def predict(images):
        model.eval()
        model[2].train()
        return torch.stack([model(images).softmax(1) for _ in range(10)]).mean(0)

    return _train_and_validate(trial, model, digits(), 300, lambda: digits().error(predict))
