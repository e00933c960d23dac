"""A unit test that fails when a model cannot learn from its initialisation: `pytest examples/test_start.py`.

It takes one batch and no training. To see a failure, delete the line that calls `initwatch.fix`.
"""

import torch
from common import deep_relu_network, one_batch_loss

import initwatch


def build_model():
    model = deep_relu_network()
    initwatch.fix(model, one_batch_loss(model))
    return model


def test_the_model_can_learn():
    torch.manual_seed(0)
    model = build_model()
    initwatch.check(model, one_batch_loss(model)).raise_on_alarm()
