"""Runs that learn for a while, and go wrong at a known step."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.programs import libraries
from benchmarks.programs.datasets import digits, language, surface
from benchmarks.programs.parts import adamw, evaluate, momentum_sgd, perceptron, train
from benchmarks.programs.program import mistake

NON_FINITE = r"NaN|\binf|finite"


def _numbered(trial, batches, first):
    """Each batch, after a flag for whether the fault has begun and one for whether it begins now."""
    for step, batch in enumerate(batches):
        yield trial.bug and step >= first, trial.bug and step == first, *batch


@mistake("data", pattern="input", step=283)
def shard_of_images_left_unnormalised(trial):
    model = perceptron(64, 48, 48, 10)
    feed = ((90 * x + 80 if begun else x, y) for begun, _, x, y in _numbered(trial, digits().batches(400), 283))
    train(trial, model, feed, optimizer=momentum_sgd(model, 0.03))
    return evaluate(model, digits())


@mistake("data", pattern=f"input.*({NON_FINITE})|({NON_FINITE}).*input", step=317)
def one_missing_measurement(trial):
    model = perceptron(6, 48, 48, 1)

    def feed():
        for _, now, x, y in _numbered(trial, surface().batches(400), 317):
            if now:
                x[11, 4] = torch.nan
            yield x, y

    train(trial, model, feed())
    return evaluate(model, surface())


@mistake("data", pattern="target|label", step=259)
def labels_slip_by_one_row(trial):
    model = perceptron(64, 48, 10)
    feed = ((x, y.roll(1) if begun else y) for begun, _, x, y in _numbered(trial, digits().batches(600), 259))
    train(trial, model, feed)
    return evaluate(model, digits())


@mistake("data", pattern="target", step=342)
def logarithm_of_a_zero_price(trial):
    model = perceptron(6, 48, 48, 1)

    def feed():
        for _, now, x, y in _numbered(trial, surface().batches(420), 342):
            prices = y.exp()
            if now:
                prices[3] = 0
            yield x, prices.log()

    train(trial, model, feed())
    return evaluate(model, surface())


@mistake("data", pattern="input", step=271)
def decoder_returns_blank_images(trial):
    model = nn.Sequential(nn.Linear(64, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Linear(48, 10))
    feed = ((0 * x if begun else x, y) for begun, _, x, y in _numbered(trial, digits().batches(500), 271))
    train(trial, model, feed, optimizer=adamw(model, 1e-2))
    return evaluate(model, digits())


@mistake("learning-rate", pattern="rate", step=137)
def milestone_multiplies_the_rate(trial):
    model = libraries.llama()
    optimizer = adamw(model)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [137], gamma=1e3 if trial.bug else 0.1)

    def feed():
        for batch in language().batches(180, 8):
            yield batch
            schedule.step()

    train(trial, model, feed(), optimizer=optimizer)
    return evaluate(model, language())


@mistake("learning-rate", pattern="rate")
def warm_up_never_ends(trial):
    model = perceptron(6, 48, 48, 1)
    optimizer = momentum_sgd(model, 0.01)

    def feed():
        for step, batch in enumerate(surface().batches(600)):
            optimizer.param_groups[0]["lr"] = 0.01 * (step / 100 if trial.bug else min(step / 100, 1)) ** 2
            yield batch

    train(trial, model, feed(), optimizer=optimizer)
    return evaluate(model, surface())


@mistake("code", pattern="outside|overwrit|weights? .*changed", step=303)
def pruning_keeps_the_share_it_should_drop(trial):
    model = perceptron(64, 48, 48, 10)

    def feed():
        for step, batch in enumerate(digits().batches(380)):
            if step == 303:
                for layer in model[::2]:
                    size = layer.weight.detach().abs()
                    layer.weight.data[size < size.quantile(0.99 if trial.bug else 0.01)] = 0
            yield batch

    train(trial, model, feed(), optimizer=momentum_sgd(model, 0.005))
    return evaluate(model, digits())


@mistake("code", pattern="outside|overwrit|weights? .*changed", step=329)
def stale_checkpoint_loaded_over_the_weights(trial):
    model = perceptron(6, 48, 48, 1)
    stale = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def feed():
        for _, now, x, y in _numbered(trial, surface().batches(380), 329):
            if now:
                model.load_state_dict(stale)
            yield x, y

    train(trial, model, feed(), optimizer=momentum_sgd(model, 0.008))
    return evaluate(model, surface())


@mistake("code", pattern="sqrt|square root", step=247)
def root_of_a_zero_distance_in_one_branch(trial):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.classifier, self.embedder = perceptron(64, 32, 10), perceptron(64, 32, 8)

        def forward(self, images):
            return self.classifier(images), self.embedder(images)

    model = Branches()

    def loss(images, labels):
        logits, embedded = model(images)
        (first, second), (first_labels, second_labels) = embedded.chunk(2), labels.chunk(2)
        distance = (first - second).square().sum(1).sqrt()  # source
        pairs = torch.where(first_labels == second_labels, 9 * distance, (3 - distance).relu())
        return F.cross_entropy(logits, labels) + pairs.mean()

    def feed():
        for _, now, x, y in _numbered(trial, digits().batches(320, 64), 247):
            x = x + 0.05 * torch.randn_like(x)
            if now:
                x[32], y[32] = x[0], y[0]
            yield x, y

    def votes_of_the_nearest_neighbour(images):
        known, labels = digits().training
        return F.one_hot(labels[torch.cdist(model(images)[1], model(known)[1]).argmin(1)])

    train(trial, model, feed(), loss)
    return max(digits().error(votes_of_the_nearest_neighbour), digits().error(lambda images: model(images)[0]))


@mistake("code", "unknown", pattern="collapse|same output|no longer depend|constant")
def late_smoothness_term_collapses_the_output(trial):
    data, model, weight = surface(), perceptron(6, 48, 48, 1), 0.0

    def feed():
        nonlocal weight
        for begun, _, x, y in _numbered(trial, data.batches(600), 251):
            weight = 500.0 if begun else 0.0
            yield x, y

    def loss(x, y):
        output = model(x)
        return F.mse_loss(output, y) + weight * output.var()

    train(trial, model, feed(), loss)
    return evaluate(model, data)
