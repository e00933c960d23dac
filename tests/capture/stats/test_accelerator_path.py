"""The code that runs on an accelerator, run on the CPU under a mode that refuses float64 and counts transfers."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nets import Apply, assert_matches, batch, he, loss_of, mlp, reference, sgd, train
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

import initwatch
from initwatch.capture import compat
from initwatch.capture.stats import readback

READS = {"item", "tolist", "__float__", "__int__", "__bool__", "cpu", "numpy", "equal"}


class Accelerator(TorchFunctionMode):
    """Every tensor is on the device, unless it was made by `.cpu()`, by `from_numpy` or from such tensors alone."""

    def __init__(self):
        super().__init__()
        self.transfers, self.on_host = 0, WeakIdKeyDictionary()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        name = getattr(func, "__name__", "")
        is_moved = name == "cpu" or (name == "to" and args[1:2] == ("cpu",))
        is_on_host = all(tensor in self.on_host for tensor in given)
        self.transfers += (name in READS or is_moved) and not is_on_host
        for tensor in (t for t in tree_leaves(result) if isinstance(t, torch.Tensor)):
            if is_moved or (is_on_host and given):
                self.on_host[tensor] = True
            elif tensor.dtype is torch.float64 and given and tensor not in self.on_host:
                raise TypeError(f"{name} asked the device for float64")
        return result


@pytest.fixture
def accelerator(monkeypatch):
    """Like a device, the mode cannot be switched off."""
    monkeypatch.setattr(readback, "is_on_host", lambda tensor: False)
    device, from_numpy = Accelerator(), torch.from_numpy

    def from_host(array):  # no mode sees this function
        device.on_host[tensor := from_numpy(array)] = True
        return tensor

    monkeypatch.setattr(torch, "from_numpy", from_host)
    monkeypatch.setattr(compat, "without_function_modes", lambda: OnlyDevice(device))
    monkeypatch.setattr(torch.Tensor, "backward", lambda self, gradient=None: run_backward(self, gradient))
    return device


class OnlyDevice:
    def __init__(self, device):
        self.device = device

    def __enter__(self):
        self.others = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
        self.device.__enter__()

    def __exit__(self, *error):
        self.device.__exit__(*error)
        for mode in reversed(self.others):
            torch.overrides._push_mode(mode)


def run_backward(root, gradient):
    """Past the mode's handler, inside which the mode would be off."""
    gradient = torch.ones_like(root) if gradient is None else gradient
    torch.autograd._engine_run_backward(
        (root,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def noisy():
    return nn.Sequential(nn.Linear(16, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), *mlp(4, draw=he))


@pytest.mark.parametrize("steps_before", [0, 4, 6])
def test_statistics_are_right_without_float64(accelerator, steps_before):
    model = noisy()
    optimizer = sgd(model)
    with initwatch.watch(model, optimizer, every=1, histograms=True) as watcher:
        with accelerator:
            train(model, optimizer, steps_before)
        optimizer.zero_grad()
        expected = reference(model, loss_of)
        with accelerator:
            train(model, optimizer, 1)
    assert watcher.report().notes == ()
    assert_matches(watcher.report().layers, expected)


def test_check_and_fix_without_float64(accelerator):
    model = nn.Sequential(*mlp(30, nn.SiLU))
    with accelerator:
        assert initwatch.fix(model, batch()[0]).after.ok


@given(st.integers(-30, 30), st.sampled_from([0, 1e4]))
def test_extremes_are_right_or_absent_and_then_right(exponent, offset):
    model, ordinary = nn.Sequential(Apply(torch.clone)), torch.randn(64, 64)
    extreme, seen = (ordinary + offset) * 10.0**exponent, []
    with pytest.MonkeyPatch.context() as patch, initwatch.watch(model, every=1, log_dir="memory://extremes") as watcher:
        patch.setattr(readback, "is_on_host", lambda tensor: False)
        for values in [extreme, extreme, ordinary, ordinary, extreme, extreme]:
            model(values.clone().requires_grad_()).backward(ordinary)
            seen.append(watcher.report().layers["0"].activation_std)
    exact, plain = (pytest.approx(values.double().std().item(), rel=1e-3, abs=0) for values in (extreme, ordinary))
    assert seen in ([exact, exact, plain, plain, None, exact], [exact, exact, plain, plain, exact, exact])


def step_on(accelerator, model, optimizer, data):
    """Returns how many transfers it made."""
    with accelerator:
        before = accelerator.transfers
        optimizer.zero_grad()
        loss_of(model, data).backward()
        optimizer.step()
    return accelerator.transfers - before


def test_an_unrecorded_step_reads_only_its_loss_and_the_last_steps_gradients(accelerator, monkeypatch):
    """Both were queued before its backward pass, so waiting for them leaves the device that pass to work on."""
    model, events = noisy(), []
    optimizer, make, read = sgd(model), readback.Readback.__init__, readback.Readback.values
    with initwatch.watch(model, optimizer) as watcher:
        for step in range(11):
            step_on(accelerator, model, optimizer, batch(step))
        monkeypatch.setattr(readback.Readback, "__init__", lambda self, x: events.append(self) or make(self, x))
        monkeypatch.setattr(readback.Readback, "values", lambda self: events.append(("read", self)) or read(self))
        model[0].weight.register_hook(lambda _: events.append("backward"))
        assert step_on(accelerator, model, optimizer, batch(11)) == 2
    loss, backward, *later = events
    queued_later = [event for event in later if isinstance(event, readback.Readback)]
    assert (isinstance(loss, readback.Readback), backward, len(queued_later)) == (True, "backward", 1)
    assert ("read", queued_later[0]) not in later and watcher.report().ok


def test_transfers_in_a_recorded_step_do_not_grow_with_the_model(accelerator):
    counts = []
    for depth in (3, 12):
        model = mlp(depth, draw=he)
        optimizer = sgd(model)
        with initwatch.watch(model, optimizer, every=1):
            counts.append([step_on(accelerator, model, optimizer, batch(step)) for step in range(10)][-2:])
    assert counts[0] == counts[1] and counts[0][1] <= 4, counts


@pytest.mark.parametrize(("fault", "cause"), [("input", "data"), ("backward", "code")])
def test_a_nan_between_recorded_steps_is_dated_rightly(accelerator, fault, cause):
    model = nn.Sequential(nn.Linear(16, 16, bias=False), Apply(lambda x: x + x.square().sqrt()), *mlp(3))
    optimizer = sgd(model)
    with initwatch.watch(model, optimizer) as watcher:
        for step in range(15):
            x, y = batch(step)
            step_on(accelerator, model, optimizer, (x * (1 if step != 11 else math.nan if fault == "input" else 0), y))
    assert [(f.cause, f.step) for f in watcher.findings] == [(cause, 11)]
