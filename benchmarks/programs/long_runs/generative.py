"""Generative and self-supervised runs, whose losses oscillate, rise on purpose, or stay near their start."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.programs.datasets import Data, digits
from benchmarks.programs.parts import adamw, descend, perceptron, train
from benchmarks.programs.program import sound


def _arc(count):
    """Points near a parabola that lies away from the origin."""
    x = torch.randn(count, 1)
    return torch.cat([x + 2, 0.5 * x.square() + 1], 1) + 0.1 * torch.randn(count, 2)


@torch.no_grad()
def _distance_from_the_arc(points):
    """The energy distance to the true points, over that of standard normal noise."""
    real = _arc(len(points))

    def energy(fake):
        return 2 * torch.cdist(fake, real).mean() - torch.cdist(fake, fake).mean() - torch.cdist(real, real).mean()

    return (energy(points) / energy(torch.randn_like(real))).item()


def _adversaries(trial):
    generator, critic = perceptron(4, 32, 2), perceptron(2, 32, 1, activation=lambda: nn.LeakyReLU(0.2))
    optimizers = [adamw(network, 2e-3, betas=(0.5, 0.99)) for network in (generator, critic)]
    for network, optimizer in zip((generator, critic), optimizers, strict=True):
        trial.watch(network, optimizer)
    return generator, critic, *optimizers


@sound
def adversaries_settle_at_chance(trial):
    generator, critic, generator_optimizer, critic_optimizer = _adversaries(trial)
    real, fake = torch.ones(32, 1), torch.zeros(32, 1)
    judge = nn.BCEWithLogitsLoss()
    for noise in torch.randn(2000, 32, 4):
        drawn = generator(noise)
        descend(critic_optimizer, judge(critic(_arc(32)), real) + judge(critic(drawn.detach()), fake))
        descend(generator_optimizer, judge(critic(drawn), real))
    return _distance_from_the_arc(generator(torch.randn(500, 4)))


@sound
def wasserstein_critic_with_a_gradient_penalty(trial):
    generator, critic, generator_optimizer, critic_optimizer = _adversaries(trial)
    for step, noise in enumerate(torch.randn(2100, 32, 4)):
        real, fake = _arc(32), generator(noise).detach()
        between = real.lerp(fake, torch.rand(32, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        descend(critic_optimizer, critic(fake).mean() - critic(real).mean() + 0.1 * penalty)
        if step % 3 == 2:
            descend(generator_optimizer, -critic(generator(noise)).mean())
    return _distance_from_the_arc(generator(torch.randn(500, 4)))


@sound
def variational_autoencoder_with_cyclic_annealing(trial):
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = perceptron(64, 32, 16), perceptron(8, 32, 64)

        def forward(self, images):
            mean, log_variance = self.encoder(images).chunk(2, 1)
            latent = mean + (log_variance / 2).exp() * torch.randn_like(mean) if self.training else mean
            return self.decoder(latent), (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2

    data, model = Data(digits().inputs, digits().inputs), Autoencoder()
    optimizer = adamw(model)
    trial.watch(model, optimizer)
    for step, (images, _) in enumerate(data.batches(2000)):
        drawn, divergence = model(images)
        weight = 2 * min(1, step % 500 / 250)
        descend(optimizer, ((drawn - images).square().sum(1) + weight * divergence).mean())
    model.eval()
    return data.error(lambda images: model(images)[0])


@sound
def flow_matching_with_one_time_per_batch(trial):
    model = perceptron(3, 32, 32, 2, activation=nn.SiLU)

    def velocity(points, time):
        return model(F.pad(points, (0, 1), value=time))

    def loss(noise, real):
        time = torch.rand(()).item()
        return F.mse_loss(velocity(noise.lerp(real, time), time), real - noise)

    train(trial, model, ((noise, _arc(16)) for noise in torch.randn(2000, 16, 2)), loss)
    points = torch.randn(500, 2)
    with torch.no_grad():
        for tick in range(20):
            points += velocity(points, tick / 20) / 20
    return _distance_from_the_arc(points)


@sound
def student_chases_its_own_moving_average(trial):
    encoder = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 16))
    student, teacher = nn.Sequential(encoder, perceptron(16, 32, 16)), copy.deepcopy(encoder).requires_grad_(False)

    def loss(images, _):
        for average, parameter in zip(teacher.parameters(), encoder.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.01)
        one, other = images + 0.7 * torch.randn(2, *images.shape)
        return -F.cosine_similarity(student(one), teacher(other)).mean()

    train(trial, student, digits().batches(2000), loss, adamw(student, 1e-3))
    # Relative to the spread of the teacher's directions, so that a collapse counts as a failure.
    directions = Data(digits().inputs, F.normalize(teacher(digits().inputs)))
    return directions.error(lambda images: F.normalize(student(images)))
