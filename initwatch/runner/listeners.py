"""Tells the runner of what the program builds and calls, without touching any of the program's objects."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from initwatch.capture import compat
from initwatch.capture.compat import CALL_OVERRIDE
from initwatch.runner.imports import after_import
from initwatch.runner.networks import MODULE_CALL


class FirstCalls:
    """Reports each module that is about to be called with gradients, until it is marked as `seen`.

    It stands on `nn.Module` in place of the attribute that every call looks up first. So a watcher that the listener
    attaches takes part in that very call, and no frame is added to the call's stack. It is never taken off again, as
    that would make torch.compile compile anew.
    """

    def __init__(self, listener: Callable[[nn.Module], None]) -> None:
        self._listener = listener
        self._seen: dict[int, weakref.ref[nn.Module]] = {}
        setattr(nn.Module, CALL_OVERRIDE, self)
        after_import(compat.COMPILER, self._hide_from_compiler)

    def mark_seen(self, root: nn.Module) -> None:
        for module in root.modules():
            self._seen[id(module)] = weakref.ref(module, partial(self._seen.pop, id(module)))

    def forget(self) -> None:
        self._seen.clear()

    def __get__(self, module: nn.Module | None, kind: type | None = None) -> Any:
        if module is None:
            return None
        is_new = not is_dynamo_compiling() and id(module) not in self._seen
        # A reentrant checkpoint makes its first call without gradients.
        may_train = is_new and (torch.is_grad_enabled() or compat.inside_custom_function())
        if may_train and sys._getframe(1).f_code is MODULE_CALL:
            self._listener(module)
        return module.__dict__.get(CALL_OVERRIDE)

    def __set__(self, module: nn.Module, value: Any) -> None:
        module.__dict__[CALL_OVERRIDE] = value

    def _hide_from_compiler(self) -> None:
        compat.never_compile_frames_of(FirstCalls.__get__)
        compat.never_compile_frames_of(compat.inside_custom_function)
        self._listener = torch.compiler.disable(self._listener)


def on_new_parameter_group(listener: Callable[[Optimizer], None]) -> None:
    """Report an optimizer whenever it is given parameters, as it is when it is made."""
    add = Optimizer.add_param_group

    @wraps(add)
    def add_param_group(self: Optimizer, param_group: dict[str, Any]) -> None:
        add(self, param_group)
        listener(self)

    Optimizer.add_param_group = add_param_group  # type: ignore[method-assign]
