"""Make one learning rate the best for a small transformer at three widths, by following `check_scaling()`.

It trains 42 small models, which takes about half a minute on one core.
"""

import argparse
import inspect

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import initwatch

WIDTHS, RATES = (16, 64, 256), (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16)
LENGTH, BATCH, STEPS = 16, 16, 100
TEXT = torch.tensor(list(" ".join(inspect.getsource(argparse).split()).encode("ascii", "ignore")))


class CharacterModel(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, width), nn.Embedding(LENGTH, width)
        self.block = nn.TransformerEncoderLayer(width, width // 8, 2 * width, 0.0, batch_first=True, norm_first=True)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 128)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        return self.head(self.norm(self.block(self.tokens(ids) + self.positions.weight, mask, is_causal=True)))


def loss_of(model, batch=BATCH):
    windows = TEXT[torch.randint(len(TEXT) - LENGTH, (batch, 1)) + torch.arange(LENGTH + 1)]
    return cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def adam(model, rate=0.001):
    return torch.optim.Adam(model.parameters(), rate)


def scaled_adam(model, rate=0.001):
    """Where you would paste the finding's code. It is for a rate of 0.001, so its groups are moved to `rate`."""
    pasted = {"model": model}
    exec(scaling.findings[0].advice[0].code, pasted)
    for group in pasted["optimizer"].param_groups:
        group["lr"] *= rate / 0.001
    return pasted["optimizer"]


def final_loss(width, make_optimizer, rate):
    torch.manual_seed(0)
    model = CharacterModel(width)
    optimizer = make_optimizer(model, rate)
    torch.manual_seed(1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    with torch.no_grad():
        return loss_of(model, batch=256).item()


def best_rates(title, make_optimizer):
    print(f"\n{title}\nwidth" + "".join(f"{rate:>8}" for rate in RATES) + "    best")
    best = []
    for width in WIDTHS:
        losses = {rate: final_loss(width, make_optimizer, rate) for rate in RATES}
        best.append(min(losses, key=losses.get))
        print(f"{width:>5}" + "".join(f"{loss:8.3f}" for loss in losses.values()) + f"{best[-1]:>8}")
    return best


scaling = initwatch.check_scaling(CharacterModel, loss_of, WIDTHS, optimizer=adam)
print(scaling)
rescaled = initwatch.check_scaling(CharacterModel, loss_of, WIDTHS, optimizer=scaled_adam)
print(f"\nWith that code:\n{rescaled}")

if __name__ == "__main__":
    before = best_rates("Final loss with one rate for all layers", adam)
    after = best_rates("Final loss with the finding's code", scaled_adam)
