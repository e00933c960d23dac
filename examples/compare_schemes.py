"""Train one 20-layer ReLU network from six initialisations, to compare them in TensorBoard."""

import logging
from functools import partial

import torch
from common import deep_relu_network, fresh_log_dir, print_tensorboard_command, train
from torch import nn

import initwatch

SCHEMES = {
    "zeros": nn.init.zeros_,
    "std-0.01": partial(nn.init.normal_, std=0.01),
    "std-1": partial(nn.init.normal_, std=1.0),
    "default": None,
    "xavier": nn.init.xavier_normal_,
    "he": partial(nn.init.kaiming_normal_, nonlinearity="relu"),
}


def network(draw):
    model = deep_relu_network()
    if draw is not None:
        for linear in model[::2]:
            draw(linear.weight)
            nn.init.zeros_(linear.bias)
    return model


def verdict(findings):
    if not findings:
        return "no finding"
    root_cause = findings[0]
    return f"{root_cause.rule}: {', '.join(advice.action for advice in root_cause.advice)}"


logging.getLogger("initwatch").setLevel(logging.CRITICAL)  # the table below stands in for six announcements
log_dir = fresh_log_dir("compare_schemes")
accuracies, findings = {}, {}

print(f"{'start':<10}{'accuracy':>8}  root cause and advice")
for name, draw in SCHEMES.items():
    torch.manual_seed(0)
    model = network(draw)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)
    with initwatch.watch(model, optimizer, log_dir=log_dir / name) as watcher:
        accuracies[name] = train(model, optimizer, epochs=8)
    findings[name] = watcher.findings
    print(f"{name:<10}{accuracies[name]:>8.0%}  {verdict(findings[name])}")

print_tensorboard_command(log_dir)
