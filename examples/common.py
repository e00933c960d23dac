"""What the examples share: scikit-learn's digits, a deep network and a training loop."""

import shlex
import shutil
import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

TRAINING_SAMPLES = 1500


def digits():
    """A training set and a test set of 8 × 8 images, flattened and standardised."""
    pixels, labels = load_digits(return_X_y=True)
    pixels = torch.tensor((pixels - pixels.mean()) / pixels.std(), dtype=torch.float32)
    labels = torch.tensor(labels)
    return (
        TensorDataset(pixels[:TRAINING_SAMPLES], labels[:TRAINING_SAMPLES]),
        TensorDataset(pixels[TRAINING_SAMPLES:], labels[TRAINING_SAMPLES:]),
    )


TRAIN, TEST = digits()


def batches():
    return DataLoader(TRAIN, batch_size=64, shuffle=True, drop_last=True)


def deep_relu_network(depth=20, width=64):
    """`depth` Linear layers with ReLUs between them, as torch initialises them."""
    layers = [nn.Linear(64, width), nn.ReLU()]
    for _ in range(depth - 2):
        layers += [nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def one_batch_loss(model):
    """The `run` argument of `initwatch.check` and `initwatch.fix`."""
    inputs, targets = TRAIN[:64]
    return lambda: cross_entropy(model(inputs), targets)


def train(model, optimizer, epochs):
    """An ordinary loop, which knows nothing of initwatch. Returns the test accuracy."""
    for _ in range(epochs):
        for inputs, targets in batches():
            optimizer.zero_grad()
            cross_entropy(model(inputs), targets).backward()
            optimizer.step()
    return accuracy(model)


@torch.no_grad()
def accuracy(model):
    inputs, targets = TEST[:]
    return (model(inputs).argmax(1) == targets).float().mean().item()


def fresh_log_dir(name):
    """`runs/<name>`, without what an earlier run of the same example left there."""
    log_dir = Path("runs", name).resolve()
    shutil.rmtree(log_dir, ignore_errors=True)
    return log_dir


def print_tensorboard_command(log_dir):
    # This environment's own executable: another TensorBoard on the PATH would lack the initwatch tab.
    executable = Path(sys.executable).with_name("tensorboard")
    print("\nTo see it in TensorBoard, run this and open the initwatch tab:")
    print(shlex.join([str(executable), "--logdir", str(log_dir)]))
