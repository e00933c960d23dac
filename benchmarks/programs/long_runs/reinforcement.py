"""Reinforcement learning, where the loss says little about progress."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Normal

from benchmarks.programs.datasets import digits
from benchmarks.programs.parts import adamw, descend, evaluate, perceptron, train
from benchmarks.programs.program import sound

CELLS = 10
"""A corridor: action 1 moves right, action 0 moves left, and reaching the right end pays 1."""


def _seen(cells):
    return F.one_hot(cells, CELLS).float()


def _move(cells, actions):
    """The next cells, and the rewards. A walker that reaches the end starts again anywhere."""
    reached = (cells + 2 * actions - 1).clamp(min=0)
    done = reached == CELLS
    return torch.where(done, torch.randint(CELLS, cells.shape), reached), done.float()


def _best_action(states):
    return (states[:, :1] * states[:, 1:2]).tanh()


@torch.no_grad()
def _control_error(actor):
    states = torch.randn(1000, 3)
    return (F.mse_loss(actor(states), _best_action(states)) / _best_action(states).var()).item()


@sound
def policy_gradient_on_a_contextual_bandit(trial):
    policy = perceptron(64, 32, 10)

    def loss(images, labels):
        choice = Categorical(logits=policy(images), validate_args=False)
        actions = choice.sample()
        rewards = (actions == labels).float()
        return -(choice.log_prob(actions) * (rewards - rewards.mean())).mean() - 0.02 * choice.entropy().mean()

    train(trial, policy, digits().batches(2000, 16), loss)
    return evaluate(policy, digits())


@sound
def actor_critic_with_sparse_rewards(trial):
    model, cells = perceptron(CELLS, 32, 3, activation=nn.Tanh), torch.zeros(8, dtype=torch.long)
    optimizer = torch.optim.RMSprop(model.parameters(), 2e-3, eps=1e-5)
    trial.watch(model, optimizer)
    for _ in range(2000):
        output = model(_seen(cells))
        choice = Categorical(logits=output[:, :2], validate_args=False)
        actions = choice.sample()
        cells, rewards = _move(cells, actions)
        with torch.no_grad():
            returns = rewards + 0.9 * (1 - rewards) * model(_seen(cells))[:, 2]
        advantage = returns - output[:, 2]
        descend(optimizer, (advantage.square() / 2 - choice.log_prob(actions) * advantage.detach()).mean())
    return 2 * model(_seen(torch.arange(CELLS))).detach()[:, :2].softmax(1)[:, 0].mean()


@sound
def q_learning_with_a_target_network(trial):
    online = perceptron(CELLS, 32, 2)
    target, optimizer = copy.deepcopy(online), adamw(online, 2e-3)
    cells, actions = torch.randint(CELLS, (4000,)), torch.randint(2, (4000,))
    following, rewards = _move(cells, actions)
    trial.watch(online, optimizer)
    for step in range(2400):
        if step % 150 == 0:
            target.load_state_dict(online.state_dict())
        replayed = torch.randint(100 + step, (32,))
        with torch.no_grad():
            best = target(_seen(following[replayed])).amax(1)
        values = online(_seen(cells[replayed])).gather(1, actions[replayed, None]).squeeze(1)
        descend(optimizer, F.smooth_l1_loss(values, rewards[replayed] + 0.9 * (1 - rewards[replayed]) * best))
    true_values = 0.9 ** torch.arange(CELLS).flip(0)
    return F.mse_loss(online(_seen(torch.arange(CELLS)))[:, 1].detach(), true_values) / true_values.var()


@sound
def clipped_policy_updates_reuse_each_rollout(trial):
    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.log_std = perceptron(3, 32, 1), nn.Parameter(torch.zeros(1))

        def forward(self, states):
            return Normal(self.mean(states), self.log_std.exp(), validate_args=False)

    policy = Policy()
    optimizer = adamw(policy, eps=1e-5)
    trial.watch(policy, optimizer)
    for _ in range(250):
        with torch.no_grad():
            states = torch.randn(64, 3)
            old = policy(states)
            actions = old.sample()
            rewards = -(actions - _best_action(states)).square()
            advantage = (rewards - rewards.mean()) / rewards.std()
        for _ in range(8):
            ratio = (policy(states).log_prob(actions) - old.log_prob(actions)).exp()
            descend(optimizer, -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean())
    return _control_error(policy.mean)


@sound
def actor_climbs_a_learnt_critic(trial):
    actor, critic = perceptron(3, 32, 1).append(nn.Tanh()), perceptron(4, 32, 32, 1)
    actor_optimizer, critic_optimizer = adamw(actor, 1e-3), adamw(critic)
    trial.watch(actor, actor_optimizer)
    trial.watch(critic, critic_optimizer)
    for states in torch.randn(2000, 32, 3):
        with torch.no_grad():
            actions = actor(states) + 0.5 * torch.randn(32, 1)
        rewards = 1 - (actions - _best_action(states)).square()
        descend(critic_optimizer, F.mse_loss(critic(torch.cat([states, actions], 1)), rewards))
        descend(actor_optimizer, -critic(torch.cat([states, actor(states)], 1)).mean())
    return _control_error(actor)
