"""Every private name of torch and Lightning that initwatch uses. tests/test_compat.py pins each one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only as tree_map_only

CALL_OVERRIDE = "_compiled_call_impl"
"""`Module.__call__` runs this attribute, when it is set, in place of `plain_call`."""

WRAPPED_ATTRIBUTES = ("_orig_mod", "_forward_module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""Where torch.compile, Fabric, checkpoint_wrapper and FSDP1 keep the module that they wrap."""

MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))
"""The attributes that torch gives every module: its tables of tensors, children and hooks."""

without_function_modes = torch._C.DisableTorchFunction
without_dispatch_modes = torch._C._DisableTorchDispatch
"""Quick, but for plain tensors only: it also turns off what makes a DTensor work."""
backward_id: Callable[[], int] = torch._C._current_graph_task_id
"""Tells one backward pass from another; -1 outside any."""

_engine = torch.autograd.Variable._execution_engine
is_transformed: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
"""Inside `vmap` or `torch.func.grad`, where a tensor has no values of its own to read."""
version: Callable[[Tensor], int] = attrgetter("_version")
"""Rises with every change in place."""
base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
"""The tensor that a view looks into."""
own_parameters: Callable[[nn.Module], MutableMapping[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], MutableMapping[str, Any]] = attrgetter("_buffers")
plain_call: Callable[[nn.Module], Callable[..., Any]] = attrgetter("_call_impl")


def inside_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def inside_custom_function() -> bool:
    """In the `forward` of an `autograd.Function`, such as a reentrant checkpoint, which looks like `no_grad`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_collective(operation: Any) -> bool:
    return operation.namespace in ("c10d", "_c10d_functional")


def is_wrapper_subclass(tensor: Tensor) -> bool:
    """A DTensor, a fake tensor or the like."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each tensor's norm, from one kernel."""
    return torch._foreach_norm(list(tensors), 2, dtype=torch.float32)


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, run `callback` at its end.

    It is queued from a queued callback, so that it comes after DDP's and FSDP's own and sees reduced gradients.
    """
    _engine.queue_callback(lambda: _engine.queue_callback(callback))


def backward_trains(parameters: Callable[[], Sequence[Tensor]]) -> bool:
    """Whether the running backward pass is for the weights, unlike `autograd.grad(output, input)`."""
    if torch.autograd._is_checkpoint_valid():
        return True
    try:
        edges = map(torch.autograd.graph.get_gradient_edge, parameters())
        return any(torch._C._will_engine_execute_node(edge.node) for edge in edges)
    except RuntimeError:  # raised for a weight that is an input of `autograd.grad`
        return not torch.is_grad_enabled()


def running_backward_node() -> Any:
    return torch._C._current_autograd_node()


def is_compiled_wrapper_type(kind: type) -> bool:
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo is not None and issubclass(kind, dynamo.OptimizedModule)


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(function, "_torchdynamo_disable", False)


def is_compiled_node(node: Any) -> bool:
    """Whether an autograd node is the backward pass of a whole compiled graph."""
    return node.name() == "CompiledFunctionBackward"


def eager_only() -> AbstractContextManager[Any]:
    """Nothing is compiled until dynamo is imported, and importing it takes a second."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def fused_step_overflowed(optimizer: torch.optim.Optimizer) -> Tensor | None:
    """A gradient scaler hands this flag to a fused optimizer, which then skips the step by itself."""
    return getattr(optimizer, "found_inf", None)


def remove_step_hooks(optimizer: Any, handles: Sequence[Any]) -> None:
    """Works from inside one of the hooks, where `handle.remove()` would change the table that torch is walking."""
    ours = {handle.id for handle in handles}
    walking = any(caller is optimizer for caller in callers(64))
    for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
        table = getattr(optimizer, name)
        if walking:
            table = table.copy()
            setattr(optimizer, name, table)
        for key in ours.intersection(table):
            del table[key]


def callers(depth: int) -> Iterator[object]:
    """The objects whose methods are on the stack, innermost first."""
    frame: Any = sys._getframe(1)
    while frame is not None and depth:
        if "self" in frame.f_code.co_varnames:
            yield frame.f_locals.get("self")
        frame, depth = frame.f_back, depth - 1


def is_running(function: Any) -> bool:
    """Whether a call of `function` is on this thread's stack."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame is not None


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to it, or to a module above it."""
    return getattr(module, "_is_fsdp_managed_module", False)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def lightning_step(trainer: Any) -> int:
    """The step axis of Lightning's loggers. `global_step` counts each optimizer's steps apart."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def is_lightning_redirection(forward: object) -> bool:
    """To get through DDP, Lightning calls a module whose `forward` it has briefly pointed at `training_step`."""
    return getattr(forward, "__name__", None) == "wrapped_forward" and "lightning" in forward.__module__


def send_to_launching_process(trainer: Any, value: object) -> None:
    """Have `value` pickled, with a spawned fit's results, to the process that called `fit`."""
    launcher = trainer.strategy.launcher
    if (results := getattr(launcher, "get_extra_results", None)) is not None:
        launcher.get_extra_results = lambda trainer: {**results(trainer), f"initwatch/{id(value)}": value}


@contextmanager
def unobserved() -> Iterator[None]:
    """Compute without autograd, the tracer or selective checkpointing's bookkeeping seeing it."""
    dispatch_modes_off = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
    with without_function_modes(), dispatch_modes_off, torch.no_grad():
        yield
