"""Supervised runs whose data, schedule or objective make the loss jump, rise or stall."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from benchmarks.programs.datasets import Data, digits, surface
from benchmarks.programs.parts import adamw, evaluate, momentum_sgd, perceptron, train
from benchmarks.programs.program import sound


def _scheduled(batches, schedule):
    for batch in batches:
        yield batch
        schedule.step()


@sound
def one_sample_at_a_time(trial):
    model = perceptron(64, 32, 10)
    train(trial, model, digits().batches(3000, 1), optimizer=torch.optim.SGD(model.parameters(), 0.03))
    return evaluate(model, digits())


@sound
def heavy_tailed_noise_on_the_targets(trial):
    model, noise = perceptron(6, 32, 32, 1), torch.distributions.StudentT(2.0, scale=0.3)
    train(trial, model, ((x, y + noise.sample(y.shape)) for x, y in surface().batches(2000, 16)))
    return evaluate(model, surface())


@sound
def heavy_tailed_brightness_of_the_inputs(trial):
    model = perceptron(64, 32, 10)
    train(trial, model, ((x * torch.randn(len(x), 1).exp(), y) for x, y in digits().batches(2000, 4)))
    return evaluate(model, digits())


@sound
def cosine_schedule_with_warm_restarts(trial):
    model = perceptron(6, 32, 32, 1)
    optimizer = adamw(model, 3e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 300, T_mult=2)
    train(trial, model, _scheduled(surface().batches(2100), schedule), optimizer=optimizer)
    return evaluate(model, surface())


@sound
def rate_stepped_down_to_almost_nothing(trial):
    model = perceptron(64, 32, 10)
    optimizer = momentum_sgd(model, 0.05, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 400)
    train(trial, model, _scheduled(digits().batches(2400), schedule), optimizer=optimizer)
    return evaluate(model, digits())


@sound
def curriculum_of_ever_noisier_images(trial):
    model = perceptron(64, 32, 10)
    stages = (0.0, 0.5, 1.0, 1.5, 2.0)
    feed = ((x + noise * torch.randn_like(x), y) for noise in stages for x, y in digits().batches(400))
    train(trial, model, feed)
    return evaluate(model, digits())


@sound
def classes_added_two_at_a_time(trial):
    model, (images, labels) = perceptron(64, 32, 10), digits().training
    stages = (Data(images[labels < known], labels[labels < known]) for known in range(2, 11, 2))
    train(trial, model, (batch for stage in stages for batch in stage.batches(400)))
    return evaluate(model, digits())


@sound
def pixels_permuted_anew_for_each_task(trial):
    model = perceptron(64, 32, 10)
    tasks = [Data(digits().inputs[:, torch.randperm(64)], digits().targets) for _ in range(4)]
    train(trial, model, (batch for task in tasks for batch in task.batches(500)))
    return evaluate(model, tasks[-1])


@sound
def two_tasks_with_unlike_losses_take_turns(trial):
    model = perceptron(64, 48, 74)

    def loss(images, targets):
        logits, drawn = model(images).split([10, 64], 1)
        return (drawn - targets).square().sum(1).mean() if targets.ndim == 2 else F.cross_entropy(logits, targets)

    feed = ((x, x if step // 50 % 2 else y) for step, (x, y) in enumerate(digits().batches(2050)))
    train(trial, model, feed, loss)
    return digits().error(lambda images: model(images)[:, :10])


@sound
def small_training_set_learnt_by_heart(trial):
    model, (images, labels) = perceptron(64, 64, 10), digits().training
    train(trial, model, Data(images[:120], labels[:120]).batches(2500), optimizer=adamw(model, 1e-2, weight_decay=0))
    return evaluate(model, digits())


@sound
def most_labels_are_random(trial):
    model = perceptron(64, 32, 10)
    feed = ((x, y.where(torch.rand(y.shape) < 0.25, torch.randint(10, y.shape))) for x, y in digits().batches(2000))
    train(trial, model, feed, optimizer=adamw(model, 1e-3))
    return evaluate(model, digits())


@sound
def positives_in_one_batch_of_six(trial):
    inputs = torch.randn(20000, 6)
    data, model = Data(inputs, (inputs[:, :2].sum(1) > 3.3).long()), perceptron(6, 16, 2)
    train(trial, model, data.batches(2500, 16), optimizer=adamw(model, 1e-2))
    return evaluate(model, data)


@sound
def parity_found_after_a_long_plateau(trial):
    bits = torch.randint(2, (20000, 14))
    data, model = Data(2.0 * bits - 1, bits[:, :4].sum(1) % 2), perceptron(14, 64, 2)
    train(trial, model, data.batches(2500), optimizer=momentum_sgd(model, 0.02))
    return evaluate(model, data)


@sound
def summed_loss_over_batches_of_any_size(trial):
    model = perceptron(6, 32, 32, 1)
    sizes = (2 ** torch.randint(8, (2000,))).tolist()
    feed = ((x[:size], y[:size]) for size, (x, y) in zip(sizes, surface().batches(2000, 128), strict=True))
    train(trial, model, feed, lambda x, y: F.mse_loss(model(x), y, reduction="sum"))
    return evaluate(model, surface())


@sound
def pruned_in_rounds_and_retrained(trial):
    model = perceptron(64, 48, 10)

    def feed():
        for _ in range(4):
            yield from digits().batches(400)
            prune.l1_unstructured(model[0], "weight", amount=0.5)
        yield from digits().batches(400)

    train(trial, model, feed())
    return evaluate(model, digits())


@sound
def learnt_variance_drives_the_loss_below_zero(trial):
    model = perceptron(6, 32, 32, 2, activation=nn.SiLU)

    def loss(x, y):
        mean, spread = model(x).chunk(2, 1)
        return -torch.distributions.Normal(mean, F.softplus(spread) + 1e-3).log_prob(y).mean()

    train(trial, model, surface().batches(2000), loss)
    return surface().error(lambda x: model(x)[:, :1])
