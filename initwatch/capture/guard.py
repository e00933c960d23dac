"""Keeps a fault of initwatch's own from reaching the training run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Deliberate(Exception):
    """An exception that is meant to reach the user's loop."""


class Guard:
    """Every hook runs through one. The first fault trips it, and from then on it runs nothing.

    Each way of registering a hook takes a guard, so that no hook can be without: `TapSet`, `on_gradient` and
    `process_hooks.subscribe`. With no `on_fault`, faults are raised, as they should be from `check()`.
    """

    def __init__(self, on_fault: Callable[[Exception], None] | None = None) -> None:
        self.is_open = True
        self._on_fault = on_fault

    def run(self, function: Callable[..., T], *args: Any) -> T | None:
        """The function's result; None if it failed or was not run."""
        try:
            return function(*args) if self.is_open else None
        except Exception as error:
            self.fail(error)
            return None

    def fail(self, error: Exception) -> None:
        if self._on_fault is None or isinstance(error, Deliberate):
            raise error
        if self.is_open:
            self.is_open = False
            self._on_fault(error)
