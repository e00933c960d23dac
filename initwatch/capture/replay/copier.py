"""Copies all that can be reached from a model or its inputs, so that a second run cannot touch the originals."""

from __future__ import annotations

import copy
import logging
import queue
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container
from enum import Enum
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from initwatch.capture import compat
from initwatch.capture.tensors import is_sharded

IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range, object, CodeType, property})
SHARED = (type, ModuleType, Enum, logging.Logger, np.generic, np.dtype)
LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
THREAD_BOUND = (threading.Thread, threading.Condition, queue.Queue)
"""A copy would wait for a thread that works on the original."""
TRAINERS = frozenset({"Trainer", "Accelerator"})
"""By class name. They lead to the data sets and to every callback, so they are read attribute by attribute."""
LOGGERS = frozenset({"SummaryWriter", "Logger"})
"""By class name. What a second run writes to them is dropped."""
MOST_ITEMS = 100_000
"""A container with more that are mutable is a data set, and is read item by item."""
SMALL_BYTES = 1 << 20
"""Up to here, copying memory is quicker than arranging to copy it on a write."""


class NotCopied(Exception):
    """A second run needed something of which there is no copy."""


class Copier:
    """Copies values, keeping what they share. Modules stay themselves, and `states` gets copies of their attributes.

    So a reference that a copy cannot follow, such as a global `model`, still finds the copies once they are swapped in.
    """

    def __init__(self, copy_tensor: Callable[[Tensor], Tensor] | None = None) -> None:
        self.states: dict[nn.Module, dict[str, Any]] = {}
        self.originals: dict[int, Tensor] = {}
        """By the id of their copy."""
        self._other_way = copy_tensor
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._waiting: list[nn.Module] = []

    def copy_with_modules(self, value: Any, except_for: Container[int] = ()) -> Any:
        """Also makes `states` for the modules that `value` leads to, unless their id is in `except_for`."""
        with compat.unobserved(), torch.inference_mode(False), torch.enable_grad():
            result = self.copy(value)
            while self._waiting:  # not by recursion, as models can be deep
                module = self._waiting.pop()
                is_lazy_yet = isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()
                if not (module in self.states or id(module) in except_for or is_lazy_yet):
                    self._copy_module(module)
        return result

    def copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in IMMUTABLE:
            return value
        if (known := self._copies.get(id(value))) is not None:
            return known[1]
        if kind in (dict, OrderedDict, list, set) and not value:
            return self._keep(value, kind())
        if isinstance(value, Tensor):
            return self._keep(value, (self._other_way or self._copy_tensor)(value))
        if isinstance(value, nn.Module):
            self._waiting.append(value)
            return self._keep(value, value)
        try:
            return self._keep(value, self._copy_object(value))
        except Exception:
            return self._keep(value, StandIn(value, self.copy))

    def _keep(self, original: Any, result: Any) -> Any:
        """The original is held too, so that its id stays its own. A copy is not copied again."""
        self._copies[id(original)] = self._copies[id(result)] = original, result
        return result

    def _copy_module(self, module: nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule):  # its state is in C++, with that of its children
            for own, twin in zip(module.modules(), copy.deepcopy(module).modules(), strict=True):
                for name, parameter in compat.own_parameters(own).items():
                    compat.own_parameters(twin)[name] = self.copy(parameter)
                self.states[own] = vars(twin)
        else:
            attributes = list(vars(module).items())
            self.states[module] = {key: self.copy(value) for key, value in attributes if key != compat.CALL_OVERRIDE}

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        if is_lazy(tensor) or is_sharded(tensor):  # FSDP gathers from its own shards, whatever a module holds
            return tensor
        values, kind = self._copy_values(tensor.detach()), type(tensor)
        if kind is not Tensor and not compat.is_wrapper_subclass(tensor):
            values = compat.as_subclass(kind, values, False)
        values.requires_grad_(tensor.requires_grad)
        result = self._keep(tensor, values if tensor.is_leaf else values.clone())  # a leaf refuses changes in place
        self.originals[id(result)] = tensor
        vars(result).update({key: self.copy(value) for key, value in vars(tensor).items() if key not in vars(result)})
        return result

    def _copy_values(self, tensor: Tensor) -> Tensor:
        """Tensors that share memory get copies that do."""
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
        if not is_plain or tensor.is_quantized or tensor.is_meta or tensor.is_conj() or tensor.is_neg():
            return tensor.clone()
        storage = tensor.untyped_storage()
        if id(storage) not in self._copies:
            if storage.nbytes() <= SMALL_BYTES:
                self._keep(storage, storage.clone())
            elif 2 * tensor.nbytes > storage.nbytes() and _may_move(storage):
                self._keep(storage, compat.copy_on_write(tensor).untyped_storage())
            else:
                return tensor.clone()
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(self._copies[id(storage)][1], tensor.storage_offset(), tensor.shape, tensor.stride())

    def _copy_object(self, value: Any) -> Any:
        kind = type(value)
        if kind in (dict, OrderedDict, list, tuple):
            return self._copy_container(value)
        if isinstance(value, SHARED) or compat.is_torch_machinery(kind):
            return value
        if kind is BuiltinFunctionType and type(value.__self__).__name__ == "PyCapsule":  # of a C++ extension
            return value
        if kind is FunctionType:
            return self._copy_function(value)
        if kind is MethodType:
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if kind is np.ndarray and not value.dtype.hasobject:
            return value.copy("K") if value.nbytes <= 64 * SMALL_BYTES else np.broadcast_to(value, value.shape)
        if kind is weakref.ref:
            return value if value() is None else weakref.ref(self.copy(value()))
        if kind in LOCKS:
            return LOCKS[kind]()
        # The destructor of a copy would release what the original holds.
        if isinstance(value, THREAD_BOUND) or hasattr(kind, "__del__") or _is_one_of(value, TRAINERS | LOGGERS):
            return StandIn(value, self.copy)
        return self._rebuild(value)

    def _copy_container(self, value: Any) -> Any:
        is_mapping = isinstance(value, dict)
        if len(value) > MOST_ITEMS:
            is_flat = IMMUTABLE.issuperset(map(type, value.values() if is_mapping else value))
            return copy.copy(value) if is_flat else StandIn(value, self.copy)
        if type(value) is tuple:
            return tuple(map(self.copy, value))
        result = self._keep(value, type(value)())
        if is_mapping:
            result.update([(self.copy(key), self.copy(item)) for key, item in list(value.items())])
        else:
            result.extend(map(self.copy, value))
        return result

    def _copy_function(self, function: FunctionType) -> Any:
        """With copies of the variables that it closes over, and of its defaults. Its globals stay."""
        if not (function.__closure__ or function.__defaults__ or function.__kwdefaults__):
            return function
        cells = [self._copies.setdefault(id(cell), (cell, CellType())) for cell in function.__closure__ or ()]
        closure = tuple(twin for _, twin in cells)
        result = self._keep(function, FunctionType(function.__code__, function.__globals__, None, None, closure))
        for name in ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__"):
            setattr(result, name, self.copy(getattr(function, name)))
        for cell, twin in cells:
            if cell != CellType():  # it has been assigned
                twin.cell_contents = self.copy(cell.cell_contents)
        return result

    def _rebuild(self, value: Any) -> Any:
        """From the recipe that pickle would use."""
        recipe = value.__reduce_ex__(4)
        if isinstance(recipe, str):  # a global
            return value
        (make, arguments), (state, items, pairs) = recipe[:2], [*recipe[2:], None, None, None][:3]
        result = self._keep(value, make(*map(self.copy, arguments)))
        if state is not None and hasattr(type(result), "__setstate__"):
            result.__setstate__(self.copy(state))
        elif state is not None:
            attributes, slots = state if isinstance(state, tuple) else (state, {})
            for name, item in {**(attributes or {}), **slots}.items():
                object.__setattr__(result, name, self.copy(item))
        for item in items or ():
            result.append(self.copy(item))
        for key, item in pairs or ():
            result[self.copy(key)] = self.copy(item)
        return result


class StandIn:
    """Takes the place of an object that is not copied. Reading from it gives copies, and any other use raises."""

    def __init__(self, original: Any, copy: Callable[[Any], Any]) -> None:
        self.__original, self.__copy = original, copy

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__original, name)
        if callable(value) and not isinstance(value, nn.Module | type):
            return do_nothing if _is_one_of(self.__original, LOGGERS) else self.__call__
        return self.__copy(value)

    def __getitem__(self, key: Any) -> Any:
        return self.__copy(self.__original[key]) if isinstance(self.__original, dict | list | tuple) else self()

    def __len__(self) -> int:
        return len(self.__original)

    def __bool__(self) -> bool:
        return bool(self.__original)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotCopied(f"it uses a {type(self.__original).__name__} object, which cannot be copied")

    __iter__ = __next__ = __enter__ = __exit__ = __setitem__ = __call__


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _is_one_of(value: object, class_names: frozenset[str]) -> bool:
    return any(kind.__name__ in class_names for kind in type(value).__mro__)


def _may_move(storage: torch.UntypedStorage) -> bool:
    """Whichever side writes first gets new memory. NumPy, other processes and CUDA graphs would not follow."""
    is_own = storage.resizable() and (storage.is_cuda or (storage.device.type == "cpu" and not storage.is_shared()))
    return is_own and not compat.uses_cuda_graphs() and not (torch.cuda.is_initialized() and storage.is_pinned())
