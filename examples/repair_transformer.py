"""A small transformer whose matrices were all drawn with std 1, repaired with `fix()`."""

import copy

import torch
from common import one_batch_loss, train
from torch import nn

import initwatch


class RowTransformer(nn.Module):
    """Reads an image as 8 tokens, one for each row."""

    def __init__(self, width=32):
        super().__init__()
        self.embed = nn.Linear(8, width)
        self.positions = nn.Parameter(torch.empty(8, width))
        block = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(block, num_layers=3)
        self.head = nn.Linear(width, 10)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter)  # the fault: std 1, whatever the layer's width

    def forward(self, pixels):
        tokens = self.embed(pixels.view(-1, 8, 8)) + self.positions
        return self.head(self.encoder(tokens).mean(1))


def trained_accuracy(model):
    return train(model, torch.optim.Adam(model.parameters(), lr=2e-3), epochs=8)


torch.manual_seed(0)
model = RowTransformer()
broken_accuracy = trained_accuracy(copy.deepcopy(model))

repair = initwatch.fix(model, one_batch_loss(model))
print(repair)

repaired_accuracy = trained_accuracy(model)
print(f"\nTest accuracy: {broken_accuracy:.0%} as it was, {repaired_accuracy:.0%} after the repair.")
