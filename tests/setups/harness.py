"""What every set-up must show: the same bits, the right figures, silence, and a planted fault found."""

import copy
import uuid
from collections import defaultdict
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import initwatch
from initwatch.tensorboard.reader import LogDirectory

FEATURES, WIDTH, CLASSES, SAMPLES = 16, 32, 4, 32
STEPS = 5
"""The default schedule records all of these but step 3."""
COMPARED_STEPS = (0, 4)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.relu = nn.Linear(WIDTH, WIDTH), nn.ReLU()

    def forward(self, x):
        return self.relu(self.linear(x))


class Net(nn.Module):
    """`norm` gives it buffers and `dropout` a use for the random stream, so that a change in either would show."""

    def __init__(self, norm=True, dropout=0.1, depth=4):
        super().__init__()
        self.stem = nn.Linear(FEATURES, WIDTH, bias=False)
        self.norm = nn.BatchNorm1d(WIDTH) if norm else nn.LayerNorm(WIDTH)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, CLASSES)
        self.run_block = call_block

    def forward(self, x):
        x = self.dropout(self.norm(self.stem(x)))
        for block in self.blocks:
            x = self.run_block(block, x)
        return self.head(x)


def call_block(block, x):
    return block(x)


def batchwise_net():
    """Its figures do not depend on how the samples are split, nor on dropout masks."""
    return Net(norm=False, dropout=0.0)


def sequential():
    hidden = [module for _ in range(4) for module in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
    return nn.Sequential(nn.Linear(FEATURES, WIDTH), *hidden, nn.Linear(WIDTH, CLASSES))


def initialised(build, *, faulty=False):
    """He initialisation. The fault is hidden layers that are 25 times too small."""
    torch.manual_seed(0)
    model = build()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            is_hidden = layer.in_features == layer.out_features
            gain = (2**0.5 / 25 if faulty else 2**0.5) if is_hidden else 0.7
            nn.init.normal_(layer.weight, std=gain / layer.in_features**0.5)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return model


def batch(step):
    x = torch.randn(SAMPLES, FEATURES, generator=torch.Generator().manual_seed(step))
    return x, x[:, :CLASSES].argmax(1)


def split(data, count):
    return list(zip(*(tensor.chunk(count) for tensor in data), strict=True))


def loss_of(model, data):
    return F.cross_entropy(model(data[0]), data[1])


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, **options)


def plain_step(model, optimizer, data):
    optimizer.zero_grad()
    loss_of(model, data).backward()
    optimizer.step()


def scaled_step(model, optimizer, scaler, data):
    """In float16, and again for as long as the scaler skips it."""
    scale = float("inf")
    while scaler.get_scale() < scale:
        scale = scaler.get_scale()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, data)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def bits(model):
    state = {name: getattr(t, "full_tensor", t.detach)().clone() for name, t in model.state_dict().items()}
    return state | {"random state": torch.get_rng_state()}


class Run:
    """One training of a fresh model, watched or not. It keeps the state in which each step began."""

    def __init__(self, build=Net, *, watched=True, faulty=False, log_dir=None):
        self.model = initialised(build, faulty=faulty)
        self.watched, self.watcher = watched, None
        self.log_dir = log_dir or f"logs/{uuid.uuid4().hex}"
        self.states = {}

    def watch(self, model, optimizer=None, **options):
        if not self.watched:
            return nullcontext()
        self.watcher = initwatch.watch(model, optimizer, log_dir=self.log_dir, **options)
        return self.watcher

    def batches(self, steps=range(STEPS)):
        for step in steps:
            self.states[step] = bits(self.model)
            yield batch(step)

    def record(self, step):
        return logged(self.log_dir).record(step)


def logged(log_dir):
    (run,) = LogDirectory(log_dir).runs().values()
    return run


def reference(model, backward):
    """Each leaf's figures from forward hooks and `retain_grad`. `backward(model)` makes the step's passes."""
    outputs = defaultdict(list)

    def keep(module, args, output):
        if output.requires_grad:
            output.retain_grad()
        outputs[module].append(output)

    leaves = {name: module for name, module in model.named_modules() if not list(module.children())}
    for module in leaves.values():
        module.register_forward_hook(keep)
    backward(model)
    figures = {}
    for name, module in leaves.items():
        reached = [output for output in outputs[module] if output.grad is not None]
        values = torch.cat([output.detach().flatten() for output in reached]).double()
        gradients = torch.cat([output.grad.flatten() for output in reached]).double()
        weight = getattr(module, "weight", None)
        figures[name] = {
            "activation_mean": values.mean().item(),
            "activation_std": values.std().item(),
            "grad_norm": gradients.norm().item(),
            "weight_grad_norm": None if weight is None else weight.grad.to_dense().double().norm().item(),
        }
    return figures


def restored(build, state):
    model, state = build(), copy.copy(state)
    torch.set_rng_state(state.pop("random state"))
    model.load_state_dict({name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()})
    return model


def plain_backward(model, data):
    loss_of(model, data).backward()


def accumulated_backward(count):
    def backward(model, data):
        for micro_batch in split(data, count):
            (loss_of(model, micro_batch) / count).backward()

    return backward


def autocast_backward(dtype):
    def backward(model, data):
        with torch.autocast("cpu", dtype):
            loss = loss_of(model, data)
        loss.backward()

    return backward


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []


def assert_figures(layers, expected, tolerance=1e-3):
    assert set(layers) == set(expected)
    for name, figures in expected.items():
        for figure, value in figures.items():
            margin = tolerance * figures["activation_std"] if figure == "activation_mean" else 0
            wanted = value and pytest.approx(value, rel=tolerance, abs=margin)
            assert getattr(layers[name], figure) == wanted, (name, figure)


def assert_step_figures(run, step, build=Net, backward=plain_backward, tolerance=1e-3):
    expected = reference(restored(build, run.states[step]), lambda model: backward(model, batch(step)))
    assert_figures(run.record(step).layers, expected, tolerance)


def assert_silent(watcher):
    report = watcher.report()
    assert report.notes == ()
    assert [str(finding) for finding in watcher.findings if finding.is_alarm] == []
    assert report.ok


def assert_init_fault(watcher, step=0):
    assert watcher.report().notes == ()
    alarms = [(finding.rule, finding.cause, finding.step) for finding in watcher.findings if finding.is_alarm]
    assert alarms == [("vanishing", "init", step)]


def non_finite_finding(watcher):
    assert watcher.report().notes == ()
    (finding,) = [finding for finding in watcher.findings if finding.is_alarm]
    assert finding.rule == "non-finite"
    return finding


def assert_detached(model, *optimizers):
    for module in model.modules():
        assert [key for key, value in vars(module).items() if "initwatch" in type(value).__module__] == []
    for optimizer in optimizers:
        assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks


def assert_unchanged(train, build=Net, make_run=Run):
    """Trains a healthy model with and without watching, and returns the watched run."""
    unwatched = make_run(build, watched=False)
    train(unwatched)
    expected = bits(unwatched.model)
    run = make_run(build)
    train(run)
    assert_same_bits(bits(run.model), expected)
    assert_silent(run.watcher)
    assert_detached(run.model)
    return run


def assert_works(train, build=Net, backward=plain_backward, tolerance=1e-3, make_run=Run, steps=COMPARED_STEPS):
    """`train(run)` is the set-up; `backward(model, batch)` makes the same step's gradients in plain eager mode."""
    run = assert_unchanged(train, build, make_run)
    for step in steps:
        assert_step_figures(run, step, build, backward, tolerance)
    faulty = make_run(build, faulty=True)
    train(faulty)
    assert_init_fault(faulty.watcher)
    return run


class Tripwire(nn.Module):
    """Takes the root of a negative number for the inputs that `trip` has marked."""

    def __init__(self):
        super().__init__()
        self.net, self.root = batchwise_net(), Root()

    def forward(self, x):
        return self.root(self.net(x), x[:, :1])


class Root(nn.Module):
    def forward(self, logits, mark):
        return logits * torch.sqrt(1 - 2 * (mark > 6).float())


def trip(data):
    x = data[0].clone()
    x[0, 0] = 7.0
    return x, data[1]


def assert_tripped(watcher, step):
    finding = non_finite_finding(watcher)
    assert (finding.step, finding.cause, finding.layers) == (step, "code", ("root",))
    assert "sqrt" in finding.message
    return finding
