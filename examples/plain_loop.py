"""Watch a plain training loop. This network starts soundly, so initwatch has one line to say."""

import torch
from common import accuracy, batches, deep_relu_network, fresh_log_dir, print_tensorboard_command
from torch.nn.functional import cross_entropy

import initwatch

torch.manual_seed(0)
log_dir = fresh_log_dir("plain_loop")
model = deep_relu_network(depth=3)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

with initwatch.watch(model, optimizer, log_dir=log_dir) as watcher:
    for _ in range(8):
        for inputs, targets in batches():
            optimizer.zero_grad()
            cross_entropy(model(inputs), targets).backward()
            optimizer.step()

print(watcher.report())
test_accuracy = accuracy(model)
print(f"\nTest accuracy: {test_accuracy:.0%}")
print_tensorboard_command(log_dir)
