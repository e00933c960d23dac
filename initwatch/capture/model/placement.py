"""Where the taps go: on every layer while a step is measured, else only on the modules called from outside."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from inspect import isfunction, ismethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from initwatch.capture import compat
from initwatch.capture.autograd_graph import nodes_above
from initwatch.capture.loop.passes import Passes
from initwatch.capture.model.index import ModelIndex, ModuleInfo, unwrap
from initwatch.capture.model.taps import TapSet, compiled_in_place
from initwatch.capture.model.unsupported import Unmeasurable
from initwatch.capture.replay.calls import Call
from initwatch.capture.tensors import is_sharded

FSDP1 = "FullyShardedDataParallel"
"""By name, as importing it takes a second."""


class Placement:
    def __init__(self, model_index: ModelIndex, passes: Passes, on_change: Callable[[], None]) -> None:
        self.entries: set[ModuleInfo] = {model_index.root}
        self.compiled = False
        self._model_index, self._passes, self._on_change = model_index, passes, on_change
        self._taps = TapSet(self._changed)
        self._wrappers = {
            w: model_index.by_module[id(unwrap(w))] for w in (*model_index.wrappers, *_wrappers_elsewhere(model_index))
        }
        self._compiled_modules: set[ModuleInfo] = set()
        self._called: set[nn.Module] = set()
        self._placed: tuple[Any, ...] | None = None
        passes.after_traced_call = self._notice_compiled_function
        self._registration = register_module_module_registration_hook(self._on_registration)

    def place(self, *, layers: bool, everything: bool) -> None:
        """`everything` adds containers and unselected modules, to trace them or to learn which are entries."""
        layout = (layers, everything, len(self.entries))
        if layout == self._placed:
            return
        if self._placed is None:
            self._look_at_wrappers()
        self._placed = layout
        self._taps.clear()
        if self.compiled:
            for wrapper, info in self._wrappers.items():
                if compat.is_compiled_wrapper_type(type(wrapper)):
                    self._taps.add(wrapper, (wrapper, info), self._on_compiled_call)
        for info in self._model_index.modules.values() if layers or everything else self.entries:
            if self.compiled:
                # Between recorded steps, a model that is only ever called through its wrapper needs no tap of its own.
                is_wanted = info in self.entries and (layers or info.module in self._called or not self._called)
                if (everything or is_wanted) and not self._is_inside_compiled(info):
                    self._taps.add(info.module, (info.module, info), self._on_compiled_call)
            elif everything or info in self.entries or (info.is_layer and info.selected):
                self._taps.add(info.module, info, self._passes.on_call)

    def notice_compilation(self) -> None:
        """Nothing tells us when an untapped module is compiled in place, so look before a step is measured."""
        known = self._compiled_modules
        if any(compiled_in_place(info.module) and info not in known for info in self._model_index.modules.values()):
            self._changed()

    def track(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Treat a compiled function that calls the model as the way into it."""
        if not self.compiled:
            self.compiled = True
            self._changed()

        @wraps(function, updated=())
        def tracked(*args: Any, **kwargs: Any) -> Any:
            return self._taps.lifted(None, self._passes.outermost, None, function, function, args, kwargs)

        return tracked

    def remove(self) -> None:
        self._registration.remove()
        self._taps.clear()

    def _on_compiled_call(self, subject: tuple[nn.Module, ModuleInfo], forward: Any, args: Any, kwargs: Any) -> Any:
        tapped, info = subject
        coast = self._passes.coast
        if coast is not None and len(self._taps) == 1:
            return coast.call(info.module, forward, args, kwargs)
        self._called.add(tapped)
        return self._taps.lifted(tapped, self._passes.outermost, info, info.module, forward, args, kwargs)

    def _notice_compiled_function(self, call: Call, outputs: list[Tensor]) -> None:
        """A compiled function that calls layers shows only in the graph, as one node that holds their weights."""
        if not isinstance(call.function, nn.Module) or not _has_children(call.function):
            return
        compiled = filter(compat.is_compiled_node, nodes_above(output.grad_fn for output in outputs))
        held = {id(getattr(above, "variable", None)) for node in compiled for above, _ in node.next_functions}
        unseen = set(self._model_index.selected) - {reading.info for reading in call.readings} if held else ()
        if any(id(weight) in held for info in unseen for weight in info.weights()):
            self.compiled = True
            self._changed()

    def _is_inside_compiled(self, info: ModuleInfo) -> bool:
        return any(above in self._compiled_modules for above in info.lineage() if above is not info)

    def _look_at_wrappers(self) -> None:
        infos = self._model_index.modules.values()
        if any(map(_is_tensor_parallel, infos)):
            raise Unmeasurable("tensor parallelism")
        self._compiled_modules = {info for info in infos if compiled_in_place(info.module)}
        self.compiled |= _has_compiled_method(info.module for info in infos)
        for wrapper, info in self._wrappers.items():
            kind = type(wrapper).__name__
            spreads = isinstance(wrapper, nn.DataParallel) and torch.cuda.device_count() > 1
            if spreads or kind == FSDP1:
                raise Unmeasurable(kind)
            if compat.is_compiled_wrapper_type(type(wrapper)):
                self._compiled_modules.add(info)
        self.compiled |= bool(self._compiled_modules)

    def _on_registration(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        """The model, or a part of it, is being wrapped after we attached."""
        if _is_wrapper_type(type(parent)) and child is not None and id(unwrap(child)) in self._model_index.by_module:
            self._wrappers[parent] = self._model_index.by_module[id(unwrap(child))]
            self._changed()

    def _changed(self) -> None:
        self._placed = None
        self._on_change()


def _is_tensor_parallel(info: ModuleInfo) -> bool:
    """`fully_shard` splits a weight along the last axis of its mesh, and at most copies it along the others."""
    sharded: list[Any] = list(filter(is_sharded, info.parameters()))
    split_otherwise = any(not placement.is_replicate() for weight in sharded for placement in weight.placements[:-1])
    return bool(sharded) and (split_otherwise or not compat.is_fully_sharded(info.module))


def _has_children(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _has_compiled_method(modules: Iterable[nn.Module]) -> bool:
    """One that may call layers, which no tap would then see. A leaf's is just part of that layer's work."""
    parents = list(filter(_has_children, modules))
    kinds = {kind for own in set(map(type, parents)) for kind in own.__mro__}
    declared = (value for kind in kinds for value in vars(kind).values() if isfunction(value))
    assigned = (
        v for m in parents for v in vars(m).values() if isfunction(v) and ismethod(getattr(v, "__wrapped__", 0))
    )
    return any(map(compat.is_compiled_function, (*declared, *assigned)))


def _is_wrapper_type(kind: type) -> bool:
    return compat.is_compiled_wrapper_type(kind) or issubclass(kind, nn.DataParallel) or kind.__name__ == FSDP1


def _descendants(kind: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(kind)
    for child in children:
        yield child
        yield from _descendants(child)


def _wrappers_elsewhere(model_index: ModelIndex) -> list[nn.Module]:
    """Users often hand us the model and call `torch.compile(model)`, which the model knows nothing about."""
    kinds = set(filter(_is_wrapper_type, _descendants(nn.Module)))
    wrappers = (o for o in gc.get_referrers(*kinds) if type(o) in kinds)  # an instance refers to its class
    return [w for w in wrappers if id(unwrap(w)) in model_index.by_module]
