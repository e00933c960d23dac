"""Hooks around the optimizers' steps, whether the gradients are made before the step or by its closure."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from initwatch.capture import compat


class StepHooks:
    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        gradients_ready: Callable[[Optimizer], None],
        closure_evaluated: Callable[[], None],
        stepped: Callable[[Optimizer], None],
    ) -> None:
        self._gradients_ready, self._closure_evaluated, self._stepped = gradients_ready, closure_evaluated, stepped
        before, after = _never_compiled(self._before), _never_compiled(self._after)
        self._handles = {
            optimizer: (optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after))
            for optimizer in optimizers
        }

    def remove(self) -> None:
        while self._handles:
            compat.remove_step_hooks(*self._handles.popitem())

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._gradients_ready(optimizer)
            return None
        pending = [optimizer]

        def evaluate(*closure_args: Any, **closure_kwargs: Any) -> Any:
            """Only the first evaluation is at the step's own weights; a line search makes more."""
            loss = closure(*closure_args, **closure_kwargs)
            if pending:
                self._gradients_ready(pending.pop())
                self._closure_evaluated()
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": evaluate}
        return (args[0], evaluate, *args[2:]), kwargs

    def _after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._stepped(optimizer)


def _never_compiled(hook: Callable[..., Any]) -> Callable[..., Any]:
    """For a compiled `optimizer.step`. An eager one skips the wrapper, which costs more than a quiet step's work."""
    opaque = torch.compiler.disable(hook)
    return lambda *args: opaque(*args) if torch.compiler.is_compiling() else hook(*args)
