"""Real runs: a 20-layer ReLU network on scikit-learn's digits, from torch's default initialisation or from He's."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import initwatch

DEPTH, WIDTH, BATCH = 20, 128, 64


def train(log_dir, *, he, steps):
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = ((images - images.mean()) / images.std()).float()
    model = nn.Sequential()
    for number in range(1, DEPTH):
        model.add_module(f"fc{number}", nn.Linear(WIDTH if number > 1 else images.shape[1], WIDTH))
        model.add_module(f"relu{number}", nn.ReLU())
    model.add_module("head", nn.Linear(WIDTH, 10))
    for module in model:
        if he and isinstance(module, nn.Linear):
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
            nn.init.zeros_(module.bias)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with initwatch.watch(model, optimizer, log_dir=log_dir) as watcher:
        for _ in range(steps):
            batch = torch.randint(len(images), (BATCH,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return watcher
