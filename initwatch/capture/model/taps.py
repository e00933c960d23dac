"""Hooks around a module's whole call.

They take the slot that `Module.compile()` uses, not the forward-hook tables. So they cost nothing once removed, stay
out of copies and saved models, and leave on the fused paths that torch turns off for a module with hooks.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from initwatch.capture import compat
from initwatch.capture.compat import CALL_OVERRIDE

Listener = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes the tap's subject, the call to make, and its arguments; returns the call's result."""

_scope = 0


@contextmanager
def new_scope() -> Iterator[None]:
    """Silence the taps that exist now, so that no watcher takes a trial pass for training."""
    global _scope
    _scope += 1
    try:
        yield
    finally:
        _scope -= 1


class Tap:
    __slots__ = ("__weakref__", "below", "listener", "module", "scope", "subject")

    def __init__(self, module: nn.Module, subject: Any, listener: Listener) -> None:
        self.module, self.subject, self.listener, self.scope = module, subject, listener, _scope
        self.below: Any = None

    def attach(self) -> None:
        attributes = self.module.__dict__
        self.below = attributes.get(CALL_OVERRIDE)
        attributes[CALL_OVERRIDE] = self

    def detach(self) -> None:
        attributes = self.module.__dict__
        above = attributes.get(CALL_OVERRIDE)
        if above is self:
            if self.below is None:
                del attributes[CALL_OVERRIDE]
            else:
                attributes[CALL_OVERRIDE] = self.below
            return
        while isinstance(above, Tap) and above.below is not self:
            above = above.below
        if isinstance(above, Tap):
            above.below = self.below

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self.below or compat.plain_call(self.module)
        if torch.compiler.is_compiling() or self.scope != _scope:
            return call(*args, **kwargs)
        attributes = self.module.__dict__
        if "forward" in attributes and compat.is_lightning_redirection(attributes["forward"]):
            return call(*args, **kwargs)  # a whole `training_step`, updates and all, which must never be replayed
        return self.listener(self.subject, call, args, kwargs)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Most modules drop the slot when they are copied or saved. Recurrent and parametrised ones get None."""
        return type(None), ()


class TapSet:
    """Taps that come off together. `on_displaced` runs if `Module.compile()` overwrites one."""

    def __init__(self, on_displaced: Callable[[], None]) -> None:
        self._on_displaced = on_displaced
        self._taps: list[weakref.ref[Tap]] = []

    def add(self, module: nn.Module, subject: Any, listener: Listener) -> None:
        tap = Tap(module, subject, listener)
        tap.attach()
        self._taps.append(weakref.ref(tap, self._displaced))

    def __len__(self) -> int:
        return len(self._taps)

    def clear(self) -> None:
        for tap in self._take():
            tap.detach()

    def lifted(self, keep: nn.Module | None, function: Callable[..., Any], *args: Any) -> Any:
        """Call with all taps off but the one on `keep`, so that a compiler sees the model as if it were not watched."""
        references = self._taps
        taps = [tap for reference in references if (tap := reference()) is not None and tap.module is not keep]
        for tap in taps:
            tap.detach()
        try:
            return function(*args)
        finally:
            if self._taps is references:
                for tap in taps:
                    tap.attach()

    def _take(self) -> list[Tap]:
        references, self._taps = self._taps, []
        taps = [tap for reference in references if (tap := reference()) is not None]
        references.clear()
        return taps

    def _displaced(self, _: object) -> None:
        self._on_displaced()


def compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` was called, or its `forward` replaced by a compiled one."""
    attributes = module.__dict__
    call = attributes.get(CALL_OVERRIDE)
    while isinstance(call, Tap):
        call = call.below
    return call is not None or ("forward" in attributes and compat.is_compiled_function(attributes["forward"]))
