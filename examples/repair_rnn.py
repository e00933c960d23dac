"""An RNN whose recurrent matrix amplifies at every time step, repaired with `fix()`."""

import copy

import torch
from common import one_batch_loss, train
from torch import nn

import initwatch


class PixelReader(nn.Module):
    """Reads an image as 16 time steps of 4 pixels."""

    def __init__(self, width=64):
        super().__init__()
        self.rnn = nn.RNN(4, width, batch_first=True)
        self.head = nn.Linear(width, 10)
        nn.init.normal_(self.rnn.weight_hh_l0, std=0.5)  # the fault: 1 / sqrt(width) would keep the state level

    def forward(self, pixels):
        states, _ = self.rnn(pixels.view(-1, 16, 4))
        return self.head(states[:, -1])


def trained_accuracy(model):
    return train(model, torch.optim.Adam(model.parameters(), lr=2e-3), epochs=12)


torch.manual_seed(0)
model = PixelReader()
broken_accuracy = trained_accuracy(copy.deepcopy(model))

repair = initwatch.fix(model, one_batch_loss(model))
print(repair)

repaired_accuracy = trained_accuracy(model)
print(f"\nTest accuracy: {broken_accuracy:.0%} as it was, {repaired_accuracy:.0%} after the repair.")
