"""A 20-layer ReLU network fails from torch's default initialisation, is diagnosed and repaired, and then learns."""

import copy

import torch
from common import deep_relu_network, fresh_log_dir, one_batch_loss, print_tensorboard_command, train

import initwatch


def watched_training(model, log_dir):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)
    with initwatch.watch(model, optimizer, log_dir=log_dir):
        return train(model, optimizer, epochs=15)


torch.manual_seed(0)
log_dir = fresh_log_dir("demo")
model = deep_relu_network()

print("1. Train a 20-layer ReLU network on handwritten digits, from torch's default initialisation.\n", flush=True)
default_accuracy = watched_training(copy.deepcopy(model), log_dir / "default")
print(f"\nTest accuracy: {default_accuracy:.0%}. A guess gets 10%.")

print("\n2. Go back to the untrained network, and call initwatch.fix().\n")
repair = initwatch.fix(model, one_batch_loss(model))
print(repair)

print("\n3. Train again, with the same optimizer settings.\n", flush=True)
repaired_accuracy = watched_training(model, log_dir / "repaired")
print(f"\nTest accuracy: {repaired_accuracy:.0%}, up from {default_accuracy:.0%}.")

print_tensorboard_command(log_dir)
