"""Notes calls that no hook tells of, such as the lines from which gradients are clipped and schedulers are stepped."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import torch
from torch.nn import utils
from torch.optim import Optimizer, lr_scheduler

from initwatch.capture import compat
from initwatch.capture.source import user_line

scheduler_lines: weakref.WeakKeyDictionary[Optimizer, str | None] = weakref.WeakKeyDictionary()
clipping_line: str | None = None
"""Of the latest call in the process."""


def patches() -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Each is an owner, the name of one of its functions, and what to put in its place."""
    for kind in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
        yield kind, "step", _noting(_note_scheduler, kind.step)
    for owner, name in ((utils.clip_grad, compat.CLIP_BY_NORM), (utils, "clip_grad_value_")):
        yield owner, name, _noting(_note_clipping, getattr(owner, name))
    if not compat.SHOWS_UNPACK_HOOKS:
        block = torch.autograd.graph.saved_tensors_hooks
        yield block, "__exit__", _noting(compat.note_end_of_saved_tensor_hooks, block.__exit__)


def _noting(note: Callable[[Any], None], function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def noted(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            note(args)
        return function(*args, **kwargs)

    return noted


def _note_scheduler(args: Any) -> None:
    if args and isinstance(optimizer := getattr(args[0], "optimizer", None), Optimizer):
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):  # a trainer's wrapper
            optimizer = inner
        scheduler_lines[optimizer] = user_line()


def _note_clipping(args: Any) -> None:
    global clipping_line
    clipping_line = user_line()
