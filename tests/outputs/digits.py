"""Real runs: a 20-layer ReLU network and a small transformer, on scikit-learn's digits."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import initwatch

DEPTH, WIDTH, BATCH = 20, 128, 64


def load():
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    return ((images - images.mean()) / images.std()).float(), labels


def train(log_dir, *, he, steps):
    """The ReLU network, from torch's default initialisation or from He's."""
    torch.manual_seed(0)
    images, labels = load()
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


class Transformer(nn.Module):
    """Reads an image row by row."""

    def __init__(self, blocks=8, width=32):
        super().__init__()
        self.embed = nn.Linear(8, width)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 2, 64, 0.0, batch_first=True, norm_first=True) for _ in range(blocks))
        )
        self.head = nn.Linear(8 * width, 10)

    def forward(self, images):
        return self.head(self.blocks(self.embed(images.view(-1, 8, 8))).flatten(1))


def train_transformer(log_dir, rate, steps, input_factors):
    """`input_factors` spoils the batches of some steps."""
    torch.manual_seed(0)
    (images, labels), model = load(), Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps, pct_start=0.1)
    with initwatch.watch(model, optimizer, log_dir=log_dir):
        for step in range(steps):
            batch = torch.randint(len(images), (BATCH // 2,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch] * input_factors.get(step, 1)), labels[batch]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
