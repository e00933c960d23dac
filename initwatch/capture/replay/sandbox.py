"""Trial passes that leave no trace on the model or on the random streams."""

from __future__ import annotations

import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from initwatch.capture import compat
from initwatch.capture.model import taps
from initwatch.capture.model.index import ModelIndex
from initwatch.capture.tensors import is_sharded

if TYPE_CHECKING:
    from initwatch.capture.replay.calls import Call

CONTAINERS = (dict, OrderedDict, defaultdict, list, deque, set)


class RandomState:
    """torch's generators for the CPU and for the given accelerators."""

    __slots__ = ("cpu", "devices")

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.cpu = torch.get_rng_state()
        self.devices = [(device, torch.get_device_module(device).get_rng_state(device)) for device in devices]

    def is_current(self) -> bool:
        now = RandomState(device for device, _ in self.devices)
        pairs = zip(now.devices, self.devices, strict=True)
        return now.cpu.equal(self.cpu) and all(one[1].equal(other[1]) for one, other in pairs)

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        for device, state in self.devices:
            torch.get_device_module(device).set_rng_state(state, device)


def accelerators(model: nn.Module) -> list[torch.device]:
    return [device for device in {p.device for p in model.parameters()} if device.type not in ("cpu", "meta")]


def seed_generators(model: nn.Module, seed: int) -> None:
    """Only those that `forked_randomness` puts back; `torch.manual_seed` would seed every device's."""
    torch.default_generator.manual_seed(seed)
    for device in accelerators(model):
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)


@contextmanager
def forked_randomness(model: nn.Module) -> Iterator[None]:
    state, python_state, numpy_state = RandomState(accelerators(model)), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        state.restore()
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def sandboxed(model_index: ModelIndex, *, copy_weights: bool) -> Iterator[None]:
    """Run the model eagerly on stand-ins for its tensors, and put back whatever its forward pass changes.

    Without `copy_weights` the stand-ins share the weights' memory, which suits a pass that has already run once.
    """
    with ExitStack() as stack:
        stack.enter_context(forked_randomness(model_index.model))
        stack.enter_context(taps.new_scope())
        stack.enter_context(compat.eager_only())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stand_ins: dict[int, Tensor] = {}
        for module in model_index.model.modules():
            _shadow_attributes(module, stack, stand_ins)
            if isinstance(module, DistributedDataParallel):
                stack.enter_context(module.no_sync())
            _swap(compat.own_parameters(module), stack, stand_ins, copy=copy_weights)
            _swap(compat.own_buffers(module), stack, stand_ins, copy=True)
        yield


def materialise(model_index: ModelIndex, call: Call) -> None:
    """Give lazy modules their weights, by a pass in eval mode, which leaves running statistics alone."""
    modes = {module: module.training for module in model_index.model.modules()}
    with forked_randomness(model_index.model), taps.new_scope(), torch.no_grad(), call.again() as (args, kwargs):
        try:
            model_index.model.eval()
            call.function(*args, **kwargs)
        finally:
            for module, mode in modes.items():
                module.training = mode


def keep_gradients(tensors: Iterable[Tensor], stack: ExitStack) -> None:
    """Set the gradients aside until `stack` unwinds."""
    for tensor in tensors:
        stack.callback(setattr, tensor, "grad", tensor.grad)
        tensor.grad = None


def _swap(table: MutableMapping[str, Any], stack: ExitStack, stand_ins: dict[int, Tensor], *, copy: bool) -> None:
    if isinstance(table, dict):  # a forward pass may also register new tensors
        stack.callback(_refill, table, dict(table))
    for key, tensor in list(table.items()):
        if tensor is None or is_lazy(tensor):
            continue
        if is_sharded(tensor):  # FSDP swaps these in and out by itself
            keep_gradients([tensor], stack)
            continue
        if not isinstance(table, dict):  # a scripted module's
            stack.callback(table.__setitem__, key, tensor)
        table[key] = _stand_in(tensor, stand_ins, copy=copy)


def _stand_in(tensor: Tensor, stand_ins: dict[int, Tensor], *, copy: bool) -> Tensor:
    """One for each tensor, so that ties hold."""
    if id(tensor) not in stand_ins:
        values = tensor.detach().clone() if copy else tensor.detach()
        is_parameter = isinstance(tensor, nn.Parameter)
        stand_ins[id(tensor)] = nn.Parameter(values, tensor.requires_grad) if is_parameter else values
    return stand_ins[id(tensor)]


def _shadow_attributes(module: nn.Module, stack: ExitStack, stand_ins: dict[int, Tensor]) -> None:
    """Counters, caches, hidden states and metrics live in plain attributes."""
    attributes = module.__dict__
    stack.callback(_refill, attributes, dict(attributes))
    for key in attributes.keys() - compat.MODULE_BOOKKEEPING:
        value = attributes[key]
        if type(value) in CONTAINERS:
            stack.callback(_refill, value, dict(value) if isinstance(value, dict) else list(value))
        elif isinstance(value, Tensor):
            attributes[key] = _stand_in(value, stand_ins, copy=True)
        elif isinstance(value, torch.Generator):
            stack.callback(value.set_state, value.get_state())
    if hasattr(type(module), "log_dict"):  # a LightningModule logs into its Trainer, which cannot be put back
        attributes.update(log=do_nothing, log_dict=do_nothing)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(contents)
