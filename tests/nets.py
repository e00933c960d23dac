"""Small models, data and references that the tests share."""

import copy
import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

import initwatch


def mlp(depth, activation=nn.ReLU, width=48, draw=None):
    """`draw` initialises the weights, and then the biases are zero."""
    sizes = [16, *[width] * (depth - 1), 5]
    layers = [nn.Linear(a, b) for a, b in pairwise(sizes)]
    for layer in layers if draw else []:
        draw(layer.weight)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*(module for layer in layers[:-1] for module in (layer, activation())), layers[-1])


def he(weight):
    nn.init.kaiming_normal_(weight, nonlinearity="relu")


def normal(std):
    return lambda weight: nn.init.normal_(weight, std=std)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Net(nn.Module):
    """A module from a function `forward(self, ...)` and its members."""

    def __init__(self, forward, **members):
        super().__init__()
        self.function = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def batch(step=0, size=32):
    """The class is the largest of the first five features."""
    x = torch.randn(size, 16, generator=torch.Generator().manual_seed(step))
    return x, x[:, :5].argmax(1)


def loss_of(model, data=None):
    x, y = data or batch()
    return F.cross_entropy(model(x), y)


def train(model, optimizer, steps, data=batch):
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model, data(step))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def watched(model, steps, loss=None, optimizer=None, **options):
    """The closed watcher of a plain loop. `loss(step)` stands in for the usual one."""
    optimizer = optimizer or sgd(model)
    with initwatch.watch(model, optimizer, **options) as watcher:
        for step in range(steps):
            optimizer.zero_grad()
            (loss(step) if loss else loss_of(model, batch(step))).backward()
            optimizer.step()
    return watcher


def sgd(model, lr=0.01):
    return torch.optim.SGD(model.parameters(), lr, momentum=0.9)


def bits(model):
    tensors = [*model.state_dict().values(), torch.get_rng_state()]
    return [tensor.reshape(-1).cpu().contiguous().view(torch.uint8).numpy().tobytes() for tensor in tensors]


def alarms(findings):
    return [finding for finding in findings if finding.is_alarm]


def rules_of(finding):
    return {finding.rule, *(consequence.rule for consequence in finding.consequences)}


def reference(model, run):
    """Each leaf's pooled output and gradient figures in float64, by plain autograd on a copy of the model."""
    twin, outputs = copy.deepcopy(model), {}

    def keep(name):
        def hook(module, args, output):
            if isinstance(output, torch.Tensor) and output.is_floating_point():
                kept = output.clone()
                if kept.requires_grad:
                    kept.retain_grad()
                outputs.setdefault(name, []).append(kept)
                return kept.clone()

        return hook

    for name, module in twin.named_modules():
        if not list(module.children()):
            module.register_forward_hook(keep(name))
    with torch.random.fork_rng():
        run(twin).backward()
    figures = {}
    for name, calls in outputs.items():
        values = torch.cat([call.detach().double().flatten() for call in calls])
        gradients = [call.grad.double().square().sum().item() for call in calls if call.grad is not None]
        weight = getattr(twin.get_submodule(name), "weight", None)
        figures[name] = {
            "activation_mean": values.mean().item(),
            "activation_std": values.std().item(),
            "grad_norm": math.sqrt(sum(gradients)) if gradients else None,
            "weight_grad_norm": None if weight is None or weight.grad is None else weight.grad.double().norm().item(),
        }
    return figures


def assert_matches(layers, expected, tolerance=1e-3):
    assert expected
    for name, figures in expected.items():
        for field, wanted in figures.items():
            got = getattr(layers[name], field)
            slack = 1e-6 * figures["activation_std"] if field == "activation_mean" else 0
            close = (
                got is wanted if None in (got, wanted) else math.isclose(got, wanted, rel_tol=tolerance, abs_tol=slack)
            )
            assert close, f"{name}.{field}: {got} is not {wanted}"
