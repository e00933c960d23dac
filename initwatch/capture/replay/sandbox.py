"""The one way to run a model again: on copies of its state and its inputs, with random streams of its own."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import TracebackType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize
from torch.utils.weak import WeakIdKeyDictionary

from initwatch.capture import compat, process_hooks
from initwatch.capture.autograd_graph import leaves
from initwatch.capture.replay.copier import Copier, NotCopied, do_nothing
from initwatch.capture.tensors import is_sharded

_one_at_a_time = threading.RLock()
"""A sandbox changes settings of the whole process, which two that overlapped would put back in the wrong order."""


class RandomState:
    """torch's generators for the CPU and for the given accelerators."""

    __slots__ = ("cpu", "devices")

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.cpu = torch.get_rng_state()
        self.devices = [(device, torch.get_device_module(device).get_rng_state(device)) for device in devices]

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        for device, state in self.devices:
            torch.get_device_module(device).set_rng_state(state, device)


def accelerators(model: nn.Module) -> list[torch.device]:
    return [device for device in {p.device for p in model.parameters()} if device.type not in ("cpu", "meta")]


def seed_generators(model: nn.Module, seed: int) -> None:
    """Seed only those that `forked_randomness` puts back; `torch.manual_seed` would seed every device's."""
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


class Snapshot:
    """A copy of a value and of every module that it leads to, as they are now."""

    def __init__(self, value: Any) -> None:
        self.copier = Copier()
        self.value = self.copier.copy_with_modules(value)


class Sandbox:
    """While it is entered, every module that runs holds copies of its attributes, and gets copies of its inputs.

    The modules stay the same objects, so any reference to one leads to the copies. The originals are set aside
    untouched, and so nothing has to be undone. No watcher sees what happens, and nothing is compiled.
    """

    def __init__(self, model: nn.Module, snapshot: Snapshot | None = None, *, patience: float = -1) -> None:
        """Modules start as they were in `snapshot`, or else as they are. `patience` is for another thread's sandbox."""
        self._model, self._snapshot, self._patience = model, snapshot, patience
        self._thread = threading.get_ident()
        self._copiers = [Copier()]
        self._clones = WeakIdKeyDictionary()
        self._swapped: set[int] = set()
        self._depth = 0
        self._stack = ExitStack()

    def __enter__(self) -> Sandbox:
        if not _one_at_a_time.acquire(timeout=self._patience):
            raise NotCopied("another thread is running a model again")
        with self._stack:
            self._stack.callback(_one_at_a_time.release)
            modules = list(self._model.modules())
            compat.reshard(modules)
            for context in (
                forked_randomness(self._model),
                process_hooks.muted(),
                compat.eager_only(),
                torch.inference_mode(False),
                torch.enable_grad(),
                process_hooks.patched(parametrize, compat.PARAMETRIZATION_CACHE, {}),
                process_hooks.patched(nn.Module, compat.CALL_OVERRIDE, _InterceptedCall(self._call)),
            ):
                self._stack.enter_context(context)
            if self._snapshot is not None:
                self.load(self._snapshot)
            self._take_in(self._model)
            self._stack.callback(compat.reshard, modules)
            for shard in filter(is_sharded, self._model.parameters()):
                _set_gradient_aside(shard, self._stack)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stack.close()
        self._copiers.clear()
        self._clones.clear()

    def load(self, snapshot: Snapshot) -> list[nn.Module]:
        """Give the snapshot's modules the state that they had then, and return them."""
        self._copiers.append(snapshot.copier)
        for module, state in snapshot.copier.states.items():
            self._swap(module, dict(state))
        return list(snapshot.copier.states)

    def backward(self, roots: Sequence[Tensor], gradients: Sequence[Tensor] | None = None) -> set[int]:
        """A backward pass that gives gradients to the copies alone. Returns the ids of their originals."""
        reached = [(leaf, self._original_of(leaf)) for leaf in leaves(roots)]
        foreign = [leaf for leaf, original in reached if original is None]
        with ExitStack() as stack:
            is_gathered = any(map(compat.is_fully_sharded, self._model.modules()))
            for leaf in foreign if not is_gathered else ():
                _set_gradient_aside(leaf, stack)
            # What leads to a foreign tensor may be part of a graph that the user still needs.
            torch.autograd.backward(roots, gradients, retain_graph=bool(foreign) and not is_gathered)
        return {id(leaf if original is None else original) for leaf, original in reached}

    def _original_of(self, tensor: Tensor) -> Tensor | None:
        return next((c.originals[id(tensor)] for c in reversed(self._copiers) if id(tensor) in c.originals), None)

    def _take_in(self, module: nn.Module) -> None:
        copier = self._copiers[0]
        copier.copy_with_modules(module, except_for=self._swapped)
        while copier.states:
            self._swap(*copier.states.popitem())

    def _swap(self, module: nn.Module, state: dict[str, Any]) -> None:
        if isinstance(module, DistributedDataParallel):
            state.update(compat.without_reduction(module))
        if hasattr(type(module), "log_dict"):  # a LightningModule logs into its Trainer
            state.update(log=do_nothing, log_dict=do_nothing)
        if id(module) not in self._swapped:
            self._swapped.add(id(module))
            self._stack.callback(object.__setattr__, module, "__dict__", vars(module))
        object.__setattr__(module, "__dict__", state)

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Any module's call. The user's function may call modules of its own, and pass on tensors of its own."""
        if threading.get_ident() != self._thread:
            return compat.plain_call(module)(*args, **kwargs)
        if id(module) not in self._swapped:
            self._take_in(module)
        if not self._depth and compat.backward_id() == -1:
            lend = partial(self._lend, Copier(self._clone))
            args, kwargs = tuple(map(lend, args)), {name: lend(item) for name, item in kwargs.items()}
        self._depth += 1
        try:
            return compat.plain_call(module)(*args, **kwargs)
        finally:
            self._depth -= 1

    def _lend(self, copier: Copier, argument: Any) -> Any:
        """A batch or a cache stays the same object and holds copies, as the caller may read what the model puts in."""
        if id(argument) in self._swapped:
            return argument
        result = copier.copy(argument)
        if type(argument) in (dict, list):
            container, contents = argument, result
        elif type(result) is type(argument) and _holds_only_attributes(argument) and result is not argument:
            container, contents = vars(argument), vars(result)
        else:
            return result
        self._swapped.add(id(argument))
        self._stack.callback(lambda original, held: _refill(container, original), container.copy(), argument)
        _refill(container, contents)
        return argument

    def _clone(self, tensor: Tensor) -> Tensor:
        """In sight of the tracer. One that needs a gradient stays, as the caller may differentiate by it."""
        if tensor.requires_grad:
            return tensor
        version = 0 if tensor.is_inference() else compat.version(tensor)
        if self._clones.get(tensor, (None,))[0] != version:
            self._clones[tensor] = version, tensor.clone()
        return self._clones[tensor][1]


class _InterceptedCall:
    """As an attribute of `nn.Module` itself, it takes the call of each module that has no override of its own."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __get__(self, module: nn.Module | None, kind: type | None = None) -> Any:
        return self if module is None else partial(self._call, module)


def _holds_only_attributes(value: Any) -> bool:
    return hasattr(value, "__dict__") and not (isinstance(value, Tensor | dict | list | tuple) or callable(value))


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


def _set_gradient_aside(tensor: Tensor, stack: ExitStack) -> None:
    """With the hooks that would update it, until `stack` unwinds."""
    stack.callback(setattr, tensor, "grad", tensor.grad)
    tensor.grad = None
    if hooks := compat.accumulation_hooks(tensor):
        stack.callback(hooks.update, dict(hooks))
        hooks.clear()
