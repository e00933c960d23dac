"""Hooks around a module's whole call.

They take the slot that `Module.compile()` uses, not the forward-hook tables. So they cost nothing once removed, stay
out of copies and saved models, and leave on the fused paths that torch turns off for a module with hooks.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from initwatch.capture import compat
from initwatch.capture.compat import CALL_OVERRIDE
from initwatch.capture.guard import Guard

Leave = Callable[[Any], None]
"""Takes the call's result, or `RAISED`. It runs even if the guard has tripped meanwhile, so it can clean up."""
Enter = Callable[[Any, tuple[Any, ...], dict[str, Any]], Leave | None]
"""Takes the tap's subject and the call's arguments."""

RAISED = object()


def call_between(guard: Guard, enter: Enter, subject: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Make the user's call, which is never guarded, between a hook's two halves, which always are."""
    leave = guard.run(enter, subject, args, kwargs)
    if leave is None:
        return call(*args, **kwargs)
    output = RAISED
    try:
        output = call(*args, **kwargs)
    finally:
        try:
            leave(output)
        except Exception as error:
            guard.fail(error)
    return output


class Tap:
    """Sits in a module's call slot, above whatever was there."""

    __slots__ = ("__weakref__", "attributes", "below", "enter", "guard", "module", "subject")

    def __init__(self, module: nn.Module, guard: Guard, enter: Enter, subject: Any) -> None:
        self.module, self.guard, self.enter, self.subject = module, guard, enter, subject
        self.attributes = module.__dict__
        """A sandbox gives the module others for a while."""
        self.below: Any = None

    def attach(self) -> None:
        above = top = self.attributes.get(CALL_OVERRIDE)
        while isinstance(above, Tap):
            if above is self:  # another thread has put it back already
                return
            above = above.below
        self.below, self.attributes[CALL_OVERRIDE] = top, self

    def detach(self) -> None:
        above = self.attributes.get(CALL_OVERRIDE)
        if above is self:
            if self.below is None:
                self.attributes.pop(CALL_OVERRIDE, None)
            else:
                self.attributes[CALL_OVERRIDE] = self.below
            return
        while isinstance(above, Tap) and above.below is not self:
            above = above.below
        if isinstance(above, Tap):
            above.below = self.below

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if torch.compiler.is_compiling():
            return (self.below or compat.plain_call(module))(*args, **kwargs)
        if (caller := compat.called_module()) not in (None, module):  # a replica, with a copy of the attributes
            return compat.plain_call(caller)(*args, **kwargs)
        inherited = getattr(type(module), CALL_OVERRIDE)
        call = self.below or (compat.plain_call(module) if inherited is None else inherited.__get__(module))
        if "forward" in self.attributes and compat.is_lightning_redirection(self.attributes["forward"]):
            return call(*args, **kwargs)  # a whole `training_step`, updates and all, which must never be replayed
        return call_between(self.guard, self.enter, self.subject, call, args, kwargs)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Most modules drop the slot when they are copied or saved. Recurrent and parametrised ones get None."""
        return type(None), ()


class TapSet:
    """Taps that come off together. `on_displaced` runs if `Module.compile()` overwrites one."""

    def __init__(self, guard: Guard, on_displaced: Callable[[], None] = lambda: None) -> None:
        self._guard, self._on_displaced = guard, on_displaced
        self._taps: list[weakref.ref[Tap]] = []

    def add(self, module: nn.Module, enter: Enter, subject: Any) -> None:
        tap = Tap(module, self._guard, enter, subject)
        tap.attach()
        self._taps.append(weakref.ref(tap, self._displaced))

    def __len__(self) -> int:
        return len(self._taps)

    def clear(self) -> None:
        references, self._taps = self._taps, []
        taps = list(_alive(references))
        references.clear()
        for tap in taps:
            tap.detach()

    def lift(self, keep: nn.Module | None) -> Callable[[], None]:
        """Take all taps off but the one on `keep`, so that a compiler sees none. Returns what puts them back."""
        references = self._taps
        taps = [tap for tap in _alive(references) if tap.module is not keep]
        for tap in taps:
            tap.detach()

        def put_back() -> None:
            for tap in taps if self._taps is references else ():
                tap.attach()

        return put_back

    def _displaced(self, _: object) -> None:
        self._guard.run(self._on_displaced)


def _alive(references: Iterable[weakref.ref[Tap]]) -> Iterable[Tap]:
    return (tap for reference in references if (tap := reference()) is not None)


def compiled_in_place(module: nn.Module) -> bool:
    """Whether `module.compile()` was called, or its `forward` replaced by a compiled one."""
    attributes = module.__dict__
    call = attributes.get(CALL_OVERRIDE)
    while isinstance(call, Tap):
        call = call.below
    return call is not None or ("forward" in attributes and compat.is_compiled_function(attributes["forward"]))
