"""Where the taps go: on every layer while a step is measured, else only on the modules called from outside."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from inspect import isfunction, ismethod
from typing import Any

import torch
from torch import Tensor, nn

from initwatch.capture import compat
from initwatch.capture.autograd_graph import nodes_above
from initwatch.capture.guard import Guard
from initwatch.capture.model.index import ModelIndex, ModuleInfo, unwrap
from initwatch.capture.model.taps import Enter, Leave, TapSet, compiled_in_place
from initwatch.capture.model.unsupported import Unmeasurable
from initwatch.capture.tensors import is_sharded

FSDP1 = "FullyShardedDataParallel"
"""By name, as importing it takes a second."""


class Placement:
    """Keeps the taps where a step needs them, and out of a compiler's sight. `on_change` asks for `place` again."""

    def __init__(self, model_index: ModelIndex, guard: Guard, enter: Enter, on_change: Callable[[], None]) -> None:
        self.entries: set[ModuleInfo] = {model_index.root}
        """The modules that are called from outside the model."""
        self.is_compiled = False
        self._model_index, self._enter, self._on_change = model_index, enter, on_change
        self._taps = TapSet(guard, self.invalidate)
        self._wrappers: weakref.WeakKeyDictionary[nn.Module, ModuleInfo] = weakref.WeakKeyDictionary()
        for wrapper in (*model_index.wrappers, *_wrappers_elsewhere(model_index)):
            self._wrappers[wrapper] = model_index.by_module[id(unwrap(wrapper))]
        self._compiled_modules: set[ModuleInfo] = set()
        self._called: set[int] = set()
        self._placed: tuple[Any, ...] | None = None

    def place(self, *, layers: bool, everything: bool) -> None:
        """`everything` adds containers and unselected modules, to trace them or to learn which are entries."""
        layout = (layers, everything, len(self.entries))
        if layout == self._placed:
            return
        if self._placed is None:
            self._look_at_wrappers()
        self._placed = layout
        self._taps.clear()
        for wrapper, info in list(self._wrappers.items()) if self.is_compiled else ():
            if compat.is_compiled_wrapper_type(type(wrapper)):
                self._taps.add(wrapper, self.enter_compiled, (wrapper, info))
        for info in self._model_index.modules.values() if layers or everything else self.entries:
            if self.is_compiled:
                # Between recorded steps, a model that is only ever called through its wrapper needs no tap of its own.
                is_wanted = info in self.entries and (layers or id(info.module) in self._called or not self._called)
                if (everything or is_wanted) and not self._is_inside_compiled(info):
                    self._taps.add(info.module, self.enter_compiled, (info.module, info))
            elif everything or info in self.entries or info.is_measured:
                self._taps.add(info.module, self._enter, info)

    def enter_compiled(self, subject: tuple[nn.Module | None, Any], args: Any, kwargs: Any) -> Leave | None:
        """Like the given `enter`, with every other tap lifted until the call returns."""
        tapped, target = subject
        self._called.add(id(tapped))
        leave = self._enter(target, args, kwargs)
        if len(self._taps) == 1 and tapped is not None:
            return leave
        put_back = self._taps.lift(tapped)

        def leave_and_put_back(output: Any) -> None:
            put_back()
            if leave is not None:
                leave(output)

        return leave_and_put_back

    def notice_changes(self) -> None:
        """Nothing tells of a module that is inserted or compiled in place, so look before a step is measured."""
        unknown = (info for info in self._model_index.modules.values() if info not in self._compiled_modules)
        if self._model_index.refresh() or any(compiled_in_place(info.module) for info in unknown):
            self.invalidate()

    def notice_wrapper(self, parent: nn.Module, child: nn.Module) -> None:
        """The model, or a part of it, may be being wrapped after we attached."""
        if _is_wrapper_type(type(parent)) and id(unwrap(child)) in self._model_index.by_module:
            self._wrappers[parent] = self._model_index.by_module[id(unwrap(child))]
            self.invalidate()

    def notice_compiled_function(self, outputs: list[Tensor], measured: set[str]) -> None:
        """A compiled function that calls layers shows only in the graph, as one node that holds their weights."""
        compiled = filter(compat.is_compiled_node, nodes_above(output.grad_fn for output in outputs))
        held = {id(getattr(above, "variable", None)) for node in compiled for above, _ in node.next_functions}
        unseen = (info for info in self._model_index.weighted if info.name not in measured)
        if held and any(id(weight) in held for info in unseen for weight in info.weights()):
            self.assume_compiled()

    def assume_compiled(self) -> None:
        if not self.is_compiled:
            self.is_compiled = True
            self.invalidate()

    def invalidate(self) -> None:
        self._placed = None
        self._on_change()

    def remove(self) -> None:
        self._taps.clear()

    def _is_inside_compiled(self, info: ModuleInfo) -> bool:
        return any(above in self._compiled_modules for above in info.lineage() if above is not info)

    def _look_at_wrappers(self) -> None:
        infos = self._model_index.modules.values()
        if any(map(_is_tensor_parallel, infos)):
            raise Unmeasurable("tensor parallelism")
        self._compiled_modules = {info for info in infos if compiled_in_place(info.module)}
        self.is_compiled |= _has_compiled_method(info.module for info in infos)
        for wrapper, info in list(self._wrappers.items()):
            kind = type(wrapper).__name__
            spreads = isinstance(wrapper, nn.DataParallel) and torch.cuda.device_count() > 1
            if spreads or kind == FSDP1:
                raise Unmeasurable(kind)
            if compat.is_compiled_wrapper_type(type(wrapper)):
                self._compiled_modules.add(info)
        self.is_compiled |= bool(self._compiled_modules)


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
    has_process_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    # DataParallel starts CUDA. Before that, counting the devices can start the driver, which breaks a later fork.
    has_several_gpus = torch.cuda.is_initialized() and torch.cuda.device_count() > 1
    if not (compat.may_have_compiled() or has_process_group or has_several_gpus):
        return []  # no wrapper can matter, and the search takes longer the more objects the program has
    kinds = set(filter(_is_wrapper_type, _descendants(nn.Module)))
    wrappers = (o for o in gc.get_referrers(*kinds) if type(o) in kinds)  # an instance refers to its class
    return [w for w in wrappers if id(unwrap(w)) in model_index.by_module]
