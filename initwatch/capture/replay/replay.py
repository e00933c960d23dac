"""Makes kept calls again in a sandbox, each with the state, random stream and autocast that it had."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from initwatch.capture import compat, distributed
from initwatch.capture.guard import Guard
from initwatch.capture.model.index import ModelIndex, ModuleInfo
from initwatch.capture.model.taps import Enter, TapSet
from initwatch.capture.replay.calls import Call, differentiable
from initwatch.capture.replay.copier import NotCopied
from initwatch.capture.replay.sandbox import Sandbox, Snapshot

PROJECTION_SEED = 0
PATIENCE = 5.0
"""Seconds for which a training run waits while another thread runs a model again."""


class Replay:
    """The calls that can be made inside `replaying`."""

    def __init__(self, model_index: ModelIndex, sandbox: Sandbox, loaded: Snapshot | None) -> None:
        self.sandbox, self.guard = sandbox, Guard()
        self._model_index, self._loaded = model_index, loaded
        self._taps = TapSet(self.guard)
        self._choose_tap: Callable[[ModuleInfo], Enter | None] = lambda info: None

    def tap(self, choose: Callable[[ModuleInfo], Enter | None]) -> None:
        """Hook the modules for which `choose` gives a function. The taps go with the copies that they are on."""
        self._choose_tap = choose
        self._add_taps(info.module for info in self._model_index.modules.values())

    @contextmanager
    def prepared(self, call: Call) -> Iterator[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]]:
        """The function to call, with copies of its arguments."""
        if call.function is None:
            raise NotCopied("its inputs were too large to keep")
        function, args, kwargs = call.function, call.args, call.kwargs
        if call.snapshot is not None:
            _, function, args, kwargs = call.snapshot.value
            if call.snapshot is not self._loaded:
                self._add_taps(self.sandbox.load(call.snapshot))
        args, kwargs = Snapshot((args, kwargs)).value
        args = tuple(a.clone() if isinstance(a, Tensor) and a.requires_grad else a for a in args)  # free to change
        assert call.random_state is not None  # it goes with the inputs
        call.random_state.restore()
        with nullcontext() if call.autocast is None else torch.autocast(call.device_type, call.autocast):
            yield function, args, kwargs

    def backward(self, outputs: Sequence[tuple[Call, Any]]) -> set[int]:
        """One backward pass from all the calls' outputs. Returns the ids of the tensors that it reached.

        Calls that kept their output gradients get those; a scalar output is the loss; any other is projected at random.
        """
        pairs: list[tuple[Tensor, Tensor]] = []
        for call, output in outputs:
            tensors = differentiable(output)
            if call.output_gradients is not None:
                pairs += [(tensors[position], gradient) for position, gradient in call.output_gradients.items()]
            elif isinstance(output, Tensor) and output.numel() == 1 and tensors:
                pairs.append((output, torch.ones_like(output)))
            else:
                pairs += zip(tensors, _random_gradients(tensors), strict=True)
        return self.sandbox.backward([root for root, _ in pairs], [g for _, g in pairs]) if pairs else set()

    def _add_taps(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            info = self._model_index.by_module.get(id(module))
            if info is not None and (enter := self._choose_tap(info)) is not None:
                self._taps.add(module, enter, info)


@contextmanager
def replaying(model_index: ModelIndex, first: Call, *, in_training: bool) -> Iterator[Replay]:
    """`in_training` means that the user has not asked for this, so other ranks and threads know nothing of it."""
    if in_training and model_index.is_sharded():
        raise NotCopied("its weights are sharded")
    with ExitStack() as stack:
        sandbox = Sandbox(model_index.model, first.snapshot, patience=PATIENCE if in_training else -1)
        stack.enter_context(sandbox)
        if in_training and distributed.is_distributed():
            stack.enter_context(_NoCollectives())
        replay = Replay(model_index, sandbox, first.snapshot)
        stack.callback(replay._taps.clear)
        yield replay


class _NoCollectives(compat.TorchDispatchMode):
    """The other ranks might never join one."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if compat.is_collective(func):
            raise NotCopied(f"its forward pass communicates between processes ({func})")
        return func(*args, **(kwargs or {}))


def _random_gradients(outputs: Iterable[Tensor]) -> list[Tensor]:
    """The gradients of a fixed random projection of the outputs."""
    generator = torch.Generator().manual_seed(PROJECTION_SEED)
    draws = ((output, torch.randn(output.shape, generator=generator, device="cpu")) for output in outputs)
    return [(draw / max(output.numel(), 1) ** 0.5).to(output) for output, draw in draws]
