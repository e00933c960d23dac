"""Every private name of torch and Lightning that initwatch uses. tests/capture/test_compat.py pins each one.

None is needed in order to import this file, so a torch that has dropped one stops the watcher and not the program.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


def _private(module: str, name: str) -> Any:
    """The object of that name, or else a class that raises when it is called."""
    try:
        return attrgetter(name)(import_module(module))
    except (AttributeError, ImportError):

        def refuse(*args: Any, **kwargs: Any) -> None:
            raise AttributeError(f"torch {torch.__version__} has no {module}.{name}")

        return type("Missing", (), {"__new__": refuse})


CALL_OVERRIDE = "_compiled_call_impl"
"""`Module.__call__` runs this attribute, when it is set, in place of `plain_call`."""
WRAPPED_ATTRIBUTES = ("_orig_mod", "_forward_module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""Where torch.compile, Fabric, checkpoint_wrapper and FSDP1 keep the module that they wrap."""
RUN_BACKWARD = "_engine_run_backward"
"""The function of torch.autograd that both `backward` and `grad` end in."""
COMPILER = "torch._dynamo"
"""The module that torch imports, which takes a second, before it compiles anything."""
PARAMETRIZATION_CACHE = "_cache"
"""Where torch.nn.utils.parametrize keeps weights inside `cached()`."""
CLIP_BY_NORM = "_clip_grads_with_norm_"
"""The function of torch.nn.utils.clip_grad that `clip_grad_norm_` ends in, however that was imported."""

BatchNorm: Any = _private("torch.nn.modules.batchnorm", "_BatchNorm")
Dropout: Any = _private("torch.nn.modules.dropout", "_DropoutNd")
TorchDispatchMode: Any = _private("torch.utils._python_dispatch", "TorchDispatchMode")
tree_map_only: Callable[..., Any] = _private("torch.utils._pytree", "tree_map_only")
without_function_modes: Callable[[], Any] = _private("torch._C", "DisableTorchFunction")
backward_id: Callable[[], int] = _private("torch._C", "_current_graph_task_id")
"""Tells one backward pass from another; -1 outside any."""
running_backward_node: Callable[[], Any] = _private("torch._C", "_current_autograd_node")
next_sequence_number: Callable[[], int] = _private("torch._C", "_autograd._get_sequence_nr")
"""Of the next autograd node that this thread will make."""
inside_transform: Callable[[], bool] = _private("torch._C", "_are_functorch_transforms_active")
is_transformed: Callable[[Tensor], bool] = _private("torch._C", "_functorch.is_functorch_wrapped_tensor")
"""Inside `vmap` or `torch.func.grad`, where a tensor has no values of its own to read."""
copy_on_write: Callable[[Tensor], Tensor] = _private("torch", "_lazy_clone")
as_subclass: Callable[[type, Tensor, bool], Tensor] = _private("torch", "Tensor._make_subclass")
"""A leaf of the given class over the same memory, which needs a gradient or not."""
not_compiled: Callable[[Callable[..., Any]], Callable[..., Any]] = _private("torch._compile", "_disable_dynamo")
"""`torch.compiler.disable`, without the second that importing the compiler takes."""

version: Callable[[Tensor], int] = attrgetter("_version")
"""Rises with every change in place."""
base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
"""The tensor that a view looks into."""
accumulation_hooks: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_post_accumulate_grad_hooks")
loss_scale: Callable[[Any], Tensor] = attrgetter("_scale")
"""Of a `GradScaler` that has been used."""
own_parameters: Callable[[nn.Module], MutableMapping[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], MutableMapping[str, Any]] = attrgetter("_buffers")
own_children: Callable[[nn.Module], MutableMapping[str, Any]] = attrgetter("_modules")
plain_call: Callable[[nn.Module], Callable[..., Any]] = attrgetter("_call_impl")


def called_module() -> Any:
    """From a call override: the module that was called, or None if another override called this one."""
    frame = sys._getframe(2)
    return frame.f_locals["self"] if frame.f_code is _MODULE_CALL else None


_MODULE_CALL = nn.Module.__call__.__code__


def inside_custom_function() -> bool:
    """In the `forward` of an `autograd.Function`, such as a reentrant checkpoint, which looks like `no_grad`."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


SHOWS_UNPACK_HOOKS = hasattr(_private("torch._C", "_autograd.SavedTensor"), "unpack_hook")
"""From torch 2.8 on."""
_hooked_until = 0
"""Nodes from this sequence number on were made after the last `saved_tensors_hooks` block had ended."""


def note_end_of_saved_tensor_hooks(_: object) -> None:
    global _hooked_until
    _hooked_until = max(_hooked_until, next_sequence_number())


def saved(node: Any, name: str) -> Any:
    """What an autograd node has kept under `name`; None if nothing, or if reading it might run a user's hook.

    A checkpoint's hook would run its part again, and one that offloads may give each tensor back only once.
    """
    try:
        kept = getattr(node, f"_raw_saved_{name}", None)
        if kept is None or SHOWS_UNPACK_HOOKS:
            is_plain = kept is None or getattr(kept, "unpack_hook", True) is None
            return getattr(node, f"_saved_{name}", None) if is_plain else None
        with torch.autograd.graph.disable_saved_tensors_hooks(""):  # it raises inside a block that is still open
            return getattr(node, f"_saved_{name}") if sequence_number(node) >= _hooked_until else None
    except RuntimeError:  # also if it was freed, or changed in place, which the user's own backward pass will say
        return None


def is_collective(operation: Any) -> bool:
    return operation.namespace in ("c10d", "_c10d_functional")


def is_wrapper_subclass(tensor: Tensor) -> bool:
    """A DTensor, a fake tensor or the like."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each tensor's norm, from one kernel."""
    return torch._foreach_norm(list(tensors), 2, dtype=torch.float32)


def is_compiled_wrapper_type(kind: type) -> bool:
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo is not None and issubclass(kind, dynamo.OptimizedModule)


def may_have_compiled() -> bool:
    """False until `torch.compile` is first called, which imports a part of the compiler that nothing else does."""
    is_still_there = Path(torch.__file__).with_name("_dynamo").joinpath("repro", "after_dynamo.py").exists()
    return "torch._dynamo.repro.after_dynamo" in sys.modules or not is_still_there


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(function, "_torchdynamo_disable", False)


def is_compiled_node(node: Any) -> bool:
    """Whether an autograd node is the backward pass of a whole compiled graph."""
    return node.name() == "CompiledFunctionBackward"


def uses_cuda_graphs() -> bool:
    """Whether the compiler may have recorded the addresses of tensors."""
    return "torch._inductor.cudagraph_trees" in sys.modules


def is_built(module: nn.Module) -> bool:
    """Whether `Module.__init__` has run, without which it cannot list its parameters."""
    return "_modules" in vars(module)


def never_compile_frames_of(function: Callable[..., Any]) -> None:
    """Unlike `not_compiled`, it puts no wrapper around the function, and so costs nothing. It imports the compiler."""
    _private("torch._dynamo.eval_frame", "skip_code")(function.__code__)


def eager_only() -> AbstractContextManager[Any]:
    """Nothing is compiled until dynamo is imported, and importing it takes a second."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def is_torch_machinery(kind: type) -> bool:
    """Compilers, operators, streams and process groups: they are no state of a model, and cannot be copied."""
    packages = ("torch._", "torch.distributed", "torch.cuda", "torch.fx", "torch.jit", "triton")
    return kind is not torch.Generator and (kind.__module__ == "torch" or kind.__module__.startswith(packages))


def without_reduction(parallel: nn.parallel.DistributedDataParallel) -> dict[str, Callable[..., Any]]:
    """Attributes with which DDP only calls its module, and leaves its reducer alone."""
    return {"_pre_forward": lambda *args, **kwargs: _on_device(parallel, args, kwargs), "_post_forward": lambda x: x}


def _on_device(parallel: Any, *arguments: Any) -> Any:
    devices = parallel.device_ids
    move = (lambda tensor: tensor.to(torch.device(parallel.device_type, devices[0]))) if devices else lambda t: t
    return tree_map_only(Tensor, move, arguments)


def fused_step_overflowed(optimizer: torch.optim.Optimizer) -> bool:
    """A gradient scaler hands this flag to a fused optimizer, which then skips the step by itself."""
    return bool(getattr(optimizer, "found_inf", False))


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """False for wrappers that never call `Optimizer.__init__`, and leave the stepping to another."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def optimizer_steps_running() -> int:
    """How many optimizers' steps are on this thread's stack."""
    return sum(frame.f_code is _STEP_WRAPPER for frame in _frames())


_STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def is_running(function: Any) -> bool:
    """Whether a call of `function` is on this thread's stack."""
    return any(frame.f_code is function.__code__ for frame in _frames())


def _frames() -> Iterator[Any]:
    frame: Any = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to it, or to a module above it."""
    return getattr(module, "_is_fsdp_managed_module", False)


def reshard(modules: Iterable[Any]) -> None:
    """Have FSDP2 put its shards back: after a forward pass with no backward pass, the root stays gathered."""
    for module in modules:
        if hasattr(type(module), "_get_fsdp_state"):
            module.reshard()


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


def without_modes() -> AbstractContextManager[Any]:
    """Quick, but for plain tensors only: it also turns off what makes a DTensor work."""
    return _without_either_kind() if torch._C._len_torch_dispatch_stack() else without_function_modes()


@contextmanager
def _without_either_kind() -> Iterator[None]:
    with without_function_modes(), torch._C._DisableTorchDispatch():
        yield


class unobserved:
    """Compute without autograd, the tracer or selective checkpointing's bookkeeping seeing it.

    A class, as a generator around `no_grad` costs more than measuring a small layer does.
    """

    __slots__ = ("_dispatch_modes_off", "_function_modes_off", "_had_gradients")

    def __enter__(self) -> None:
        has_modes = torch._C._len_torch_dispatch_stack()
        self._dispatch_modes_off = torch.utils._python_dispatch._disable_current_modes() if has_modes else None
        self._function_modes_off, self._had_gradients = without_function_modes(), torch.is_grad_enabled()
        set_gradients = torch._C._set_grad_enabled  # looked up while a missing name leaves nothing to undo
        if self._dispatch_modes_off is not None:
            self._dispatch_modes_off.__enter__()
        self._function_modes_off.__enter__()
        set_gradients(False)

    def __exit__(self, *error: Any) -> None:
        torch._C._set_grad_enabled(self._had_gradients)
        self._function_modes_off.__exit__(None, None, None)
        if self._dispatch_modes_off is not None:
            self._dispatch_modes_off.__exit__(None, None, None)


def creation_order(node: Any) -> int:
    """An autograd node comes after all that feed it."""
    return node._sequence_nr()


def put_mode_beneath(mode: torch.overrides.TorchFunctionMode) -> None:
    """Add a function mode that outlasts the `with` blocks now open. A default device has to stay at the bottom."""
    modes = _take_function_modes()
    devices = sum(hasattr(other, "old_device") for other in modes[:1])  # `with torch.device()` does not set this
    for other in (*modes[:devices], mode, *modes[devices:]):
        torch.overrides._push_mode(other)


def remove_mode(mode: torch.overrides.TorchFunctionMode) -> bool:
    """Take a function mode from wherever it is on this thread's stack. It is not there while it handles a call."""
    modes = _take_function_modes()
    for other in modes:
        if other is not mode:
            torch.overrides._push_mode(other)
    return any(other is mode for other in modes)


def _take_function_modes() -> list[Any]:
    return [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]


def starts_compiled_call(code: Any) -> bool:
    """Whether this is the code of the wrapper that `torch.compile` puts around a function."""
    if not code.co_filename.endswith("eval_frame.py"):
        return False
    context = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_TorchDynamoContext", None)  # it may be loading
    return context is not None and code in context.__call__.__code__.co_consts


def inside_compiled_call() -> bool:
    return any(starts_compiled_call(frame.f_code) for frame in _frames())
