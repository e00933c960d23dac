"""Tells subscribers of every backward pass, optimizer step and module registration in the process.

These hooks are global, as the loss, a gradient scaler or a new optimizer cannot be reached from a model. They are
there only while somebody subscribes, and they keep no subscriber alive.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from initwatch.capture import call_sites, compat
from initwatch.capture.autograd_graph import nodes_above
from initwatch.capture.guard import Deliberate, Guard
from initwatch.capture.tensors import tensors_in

SCALE_KEY = "initwatch.scale"
SCALE_SEARCH = 6
"""Nodes. Scaled losses may still be divided or added up before the backward pass."""


class Backward:
    """One call of `backward()` or `autograd.grad()`."""

    __slots__ = ("accumulates", "keeps_graph", "roots", "trains")

    def __init__(self, roots: Sequence[Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        _, self.keeps_graph, creates_graph, inputs = arguments[:4]
        self.roots = [root for root in roots if isinstance(root, Tensor)]
        self.accumulates = bool(keywords.get("accumulate_grad"))
        """It adds to `.grad`, unlike `autograd.grad`."""
        is_for_weights = not inputs or any(isinstance(tensor, nn.Parameter) for tensor in inputs)
        self.trains = is_for_weights and (self.accumulates or not creates_graph)
        """Unlike the inner pass of a gradient penalty."""

    def scale(self) -> Tensor | None:
        """What a gradient scaler has multiplied the loss by."""
        if not _hooks.has_seen_scaler:
            return None
        nodes = islice(nodes_above(root.grad_fn for root in self.roots), SCALE_SEARCH)
        return next((node.metadata[SCALE_KEY] for node in nodes if SCALE_KEY in node.metadata), None)


class Subscriber:
    """What can be heard. Each method runs through the subscriber's guard, on the thread where it happened."""

    guard: Guard

    def backward_starts(self, backward: Backward) -> None: ...

    def backward_ends(self, backward: Backward) -> None:
        """Unless it raised. DDP and FSDP have reduced the gradients by now."""

    def optimizer_starts(self, optimizer: Optimizer) -> None:
        """Its gradients are ready, so a closure has been evaluated once, and its weights are still unchanged."""

    def optimizer_ends(self, optimizer: Optimizer) -> None: ...

    def optimizer_skipped(self, optimizer: Optimizer) -> None:
        """A gradient scaler has found non-finite gradients, and left the step out."""

    def module_registered(self, parent: nn.Module, child: nn.Module) -> None: ...


class _Thread(threading.local):
    mutes = 0
    optimizer_depth = 0
    """Steps under way, one inside the other: an optimizer may call its base class's, or one that it wraps."""
    is_unannounced = False
    has_stepped = False


class _Hooks:
    """The subscribers, and the way to take the hooks off again."""

    def __init__(self) -> None:
        self.subscribers: tuple[weakref.ref[Subscriber], ...] = ()
        self.installed: ExitStack | None = None
        self.has_seen_scaler = False
        self.lock = threading.RLock()


_thread, _hooks = _Thread(), _Hooks()


def subscribe(subscriber: Subscriber) -> None:
    with _hooks.lock:
        _hooks.subscribers = (*_hooks.subscribers, weakref.ref(subscriber))
        if _hooks.installed is None:
            _hooks.installed = _install()


def unsubscribe(subscriber: Subscriber | None) -> None:
    """Also forgets the subscribers that have been freed."""
    with _hooks.lock:
        _hooks.subscribers = tuple(ref for ref in _hooks.subscribers if ref() not in (None, subscriber))
        # During a step, torch is walking its table of hooks. They then stay, idle, until the next time.
        if not _hooks.subscribers and _hooks.installed is not None and not compat.optimizer_steps_running():
            installed, _hooks.installed = _hooks.installed, None
            installed.close()


@contextmanager
def muted() -> Iterator[None]:
    """Nobody hears of what this thread does meanwhile."""
    _thread.mutes += 1
    try:
        yield
    finally:
        _thread.mutes -= 1


def is_muted() -> bool:
    """Also inside an optimizer's update, where a line search may run the model at other weights."""
    if _thread.optimizer_depth and not compat.optimizer_steps_running():  # the step raised
        _thread.optimizer_depth = 0
    return bool(_thread.mutes or _thread.optimizer_depth)


@contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Set an attribute. If somebody has wrapped it since, it is left in their wrapper."""
    original = vars(owner)[name]  # itself, if it is a descriptor
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if vars(owner)[name] is replacement:
            setattr(owner, name, original)


def _install() -> ExitStack:
    with ExitStack() as stack:
        for owner, name, hook in (
            (torch.autograd, compat.RUN_BACKWARD, _run_backward),
            (GradScaler, "scale", _scale),
            (GradScaler, "step", _scaler_step),
        ):
            original = getattr(owner, name)
            stack.enter_context(patched(owner, name, wraps(original)(_never_compiled(hook, original))))
        for patch in call_sites.patches():
            stack.enter_context(patched(*patch))
        stack.enter_context(register_optimizer_step_pre_hook(_never_compiled(_before_step)))
        stack.enter_context(register_optimizer_step_post_hook(_never_compiled(_after_step)))
        stack.enter_context(register_module_module_registration_hook(_on_registration))
        return stack.pop_all()


def _never_compiled(hook: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """For a compiled training step. An eager one skips the wrapper, which costs more than the hook."""
    opaque = compat.not_compiled(hook)
    return lambda *args, **kwargs: (opaque if torch.compiler.is_compiling() else hook)(*first, *args, **kwargs)


def _tell(event: str, *args: Any) -> None:
    stop = None
    for reference in _hooks.subscribers:
        if (subscriber := reference()) is not None:
            try:
                subscriber.guard.run(getattr(subscriber, event), *args)
            except Deliberate as error:
                stop = error
    if stop is not None:
        raise stop


def _fail_all(error: Exception) -> None:
    for reference in _hooks.subscribers:
        if (subscriber := reference()) is not None:
            subscriber.guard.fail(error)


def _run_backward(run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        is_heard = not is_muted() and compat.backward_id() == -1 and not compat.inside_transform()
        backward = Backward(roots, args, kwargs) if is_heard else None
    except Exception as error:
        backward = None
        _fail_all(error)
    if backward is None:
        return run(roots, *args, **kwargs)
    _tell("backward_starts", backward)
    result = run(roots, *args, **kwargs)
    _tell("backward_ends", backward)
    return result


def _scale(scale: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
    scaled = scale(scaler, outputs)
    try:
        for tensor in tensors_in(scaled) if scaler.is_enabled() else ():
            node: Any = tensor.grad_fn
            if node is not None:
                node.metadata[SCALE_KEY], _hooks.has_seen_scaler = compat.loss_scale(scaler), True
    except Exception as error:
        _fail_all(error)
    return scaled


def _scaler_step(step: Callable[..., Any], scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    _thread.has_stepped = False
    result = step(scaler, optimizer, *args, **kwargs)
    if not _thread.has_stepped and scaler.is_enabled() and not is_muted():
        _tell("optimizer_skipped", optimizer)
    return result


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    thread = _thread
    is_inner = thread.optimizer_depth > 0 and compat.optimizer_steps_running() > 1
    thread.optimizer_depth = thread.optimizer_depth + 1 if is_inner else 1
    if is_inner or thread.mutes:
        return None
    thread.has_stepped = thread.is_unannounced = not compat.fused_step_overflowed(optimizer)
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        _announce(optimizer)
        return None

    def evaluate(*closure_args: Any, **closure_kwargs: Any) -> Any:
        """Only the first evaluation is at the step's own weights."""
        if not thread.is_unannounced:
            return closure(*closure_args, **closure_kwargs)
        depth, thread.optimizer_depth = thread.optimizer_depth, 0
        loss = closure(*closure_args, **closure_kwargs)
        thread.optimizer_depth, thread.has_stepped, thread.is_unannounced = depth, True, True
        _announce(optimizer)
        return loss

    if "closure" in kwargs:
        return args, {**kwargs, "closure": evaluate}
    return (args[0], evaluate, *args[2:]), kwargs


def _announce(optimizer: Optimizer) -> None:
    if _thread.is_unannounced:
        _thread.is_unannounced = False
        _tell("optimizer_starts", optimizer)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    thread = _thread
    thread.optimizer_depth = max(thread.optimizer_depth - 1, 0)
    if not thread.optimizer_depth and not thread.mutes and thread.has_stepped:
        _announce(optimizer)  # it never evaluated its closure
        _tell("optimizer_ends", optimizer)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None and not torch.compiler.is_compiling() and not _thread.mutes:
        _tell("module_registered", parent, child)
