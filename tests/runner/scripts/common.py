"""What the scripts share. Like them, it knows nothing of initwatch."""

import hashlib
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)
random.seed(0)
np.random.seed(0)
X = torch.randn(256, 8)
Y = X[:, :3].argmax(1)


def network(broken=False):
    """A broken one has weights far too large."""
    return spoilt(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3)), broken)


def spoilt(model, broken):
    for layer in model.modules():
        if broken and isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=30.0)
    return model


def adam(*models):
    return torch.optim.Adam([parameter for model in models for parameter in model.parameters()], 3e-3)


def batches(steps):
    for rows in torch.randint(len(X), (steps, 32)):
        yield X[rows], Y[rows]


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(model, optimizer=None, steps=10):
    optimizer = optimizer or adam(model)
    for x, y in batches(steps):
        descend(optimizer, F.cross_entropy(model(x), y))


def print_bits(*models):
    """A digest of the weights and buffers, and the next number of each random stream."""
    data = b"".join(tensor.numpy().tobytes() for model in models for tensor in model.state_dict().values())
    print(hashlib.sha1(data).hexdigest(), torch.rand(()).item(), random.random(), np.random.rand(), flush=True)
