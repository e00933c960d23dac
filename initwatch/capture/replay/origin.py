"""Find the operation that first made a non-finite value, by making a step's calls again under a dispatch mode."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.model.index import ModelIndex, ModuleInfo
from initwatch.capture.model.taps import TapSet
from initwatch.capture.replay.calls import Call
from initwatch.capture.replay.run import backward_from
from initwatch.capture.replay.sandbox import sandboxed
from initwatch.capture.tensors import is_readable, local_values, tensors_in
from initwatch.records import Origin

LAYER_KEY = "initwatch.layer"
FEEDS = "the code that feeds"
"""Stands for an operation between two calls into the model, which no replay covers."""


class WouldCommunicate(Exception):
    """A replay reached a collective, in which other ranks might never join it."""


class NoCollectives(compat.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if compat.is_collective(func):
            raise WouldCommunicate(f"its forward pass communicates between processes ({func})")
        return func(*args, **(kwargs or {}))


class _Taint(NamedTuple):
    origin: Origin
    is_mask: bool
    """Minus infinity that someone put there. It is harmless until an operation turns it into NaN."""


class _Detective(NoCollectives):
    """Marks each non-finite tensor with where its values came from."""

    def __init__(self, model_index: ModelIndex) -> None:
        super().__init__()
        self._stack: list[str] = []
        self._taints: dict[int, _Taint] = {}
        for name, info, tensor in model_index.named_tensors():
            self._mark_given(tensor, Origin("parameter", info.name, name))

    def taint_of(self, tensors: Iterable[Tensor]) -> _Taint | None:
        """The worst among the tensors'. One that we never saw made came from the batch."""
        taints = [
            self._taints.get(_address(tensor)) or _Taint(Origin("batch"), _is_mask(tensor))
            for tensor in tensors
            if has_non_finite(tensor)
        ]
        return min(taints, key=lambda taint: taint.is_mask, default=None)

    def on_call(self, info: ModuleInfo, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        arguments = tensors_in((args, kwargs))
        with compat.unobserved():
            for tensor in arguments if not self._stack else ():
                taint = self.taint_of([tensor])
                if taint is not None and taint.origin.place == "batch":
                    self._mark_given(tensor, Origin("input", info.name))
        self._label(arguments)
        self._stack.append(info.name)
        try:
            output = forward(*args, **kwargs)
            self._label(tensors_in(output))
        finally:
            self._stack.pop()
        return output

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.strip("_")
        if func.is_view or "empty" in name:
            return func(*args, **(kwargs or {}))
        operands = [tensor for tensor in tensors_in((args, kwargs)) if is_readable(tensor)]
        overwrites = name in ("copy", "fill", "zero", "normal", "uniform", "bernoulli")
        inherited = self.taint_of(operands[overwrites:])
        largest = max(map(largest_finite, operands[overwrites:]), default=0.0)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        for output in filter(has_non_finite, tensors_in(result)):
            asked_for = any(isinstance(argument, float) and math.isinf(argument) for argument in args)
            taint = inherited
            if taint is None or (taint.is_mask and _spoils(name, taint, output)):
                origin = self._here(name, largest, output.dtype)
                taint = _Taint(origin, asked_for and not bool(output.isnan().any()))
            elif taint.is_mask and bool(output.isnan().any()):
                taint = _Taint(taint.origin, False)
            self._taints[_address(output)] = taint
        return result

    def _here(self, name: str, largest: float, dtype: torch.dtype) -> Origin:
        node = compat.running_backward_node()
        if node is None or self._stack:
            return Origin("forward", self._stack[-1] if self._stack else None, name, largest, overflows(largest, dtype))
        operation = node.name().partition("Backward")[0].lower()
        return Origin("backward", node.metadata.get(LAYER_KEY), operation, largest, overflows(largest, dtype))

    def _mark_given(self, tensor: Tensor, origin: Origin) -> None:
        if has_non_finite(tensor):
            self._taints[_address(tensor)] = _Taint(origin, _is_mask(tensor))

    def _label(self, tensors: Iterable[Tensor]) -> None:
        """Give the running layer's name to the autograd nodes that have none yet."""
        pending: list[Any] = [tensor.grad_fn for tensor in tensors]
        while pending:
            node = pending.pop()
            if node is not None and LAYER_KEY not in node.metadata:
                node.metadata[LAYER_KEY] = self._stack[-1] if self._stack else None
                pending += [above for above, _ in node.next_functions]


def investigate(
    model_index: ModelIndex, calls: Sequence[Call], note: Callable[[str], None], *, backward: bool = True
) -> Origin | None:
    """Without `backward` only the forward passes are judged, and None means that they are finite."""
    try:
        if not model_index.is_sharded():  # a replay would gather the shards
            return _replay(model_index, calls, backward=backward) or (Origin("unknown") if backward else None)
    except Exception as error:
        note(f"The step could not be run again to find its first non-finite value: {error}")
    found = origin_without_replay(calls)
    return found or (Origin("outside" if _loss_failed(calls) else "unknown") if backward else None)


def _loss_failed(calls: Sequence[Call]) -> bool:
    return not all(math.isfinite(float(total.abs())) for call in calls for total in call.gradient_sums)


def _replay(model_index: ModelIndex, calls: Sequence[Call], *, backward: bool) -> Origin | None:
    from_loss, largest_output = None, None
    for call in calls:
        taps = TapSet(lambda: None)
        with sandboxed(model_index, copy_weights=False), ExitStack() as stack:
            detective = _Detective(model_index)
            stack.callback(taps.clear)
            for info in model_index.modules.values():
                taps.add(info.module, info, detective.on_call)
            with call.again() as (args, kwargs), detective:
                output = call.function(*args, **kwargs)
            taint = detective.taint_of(tensors_in(output))
            if backward and (taint is None or taint.is_mask) and not _loss_failed([call]):
                with detective:
                    backward_from([(call, output)], stack, project=True)
                taint = detective.taint_of(p.grad for p in model_index.model.parameters() if p.grad is not None)
            if taint is not None and not taint.is_mask:
                if largest_output is not None and (fed := _non_finite_inputs(call)) and not _has_bad_data(call):
                    return _between_calls(taint.origin.layer, largest_output, fed[0].dtype)
                return taint.origin
            largest_output = _largest_in(output)
            if backward and _loss_failed([call]):
                from_loss = _from_loss(output)
    return from_loss


def origin_without_replay(calls: Sequence[Call]) -> Origin | None:
    is_given = any(map(_non_finite_inputs, calls[:1])) or any(map(_has_bad_data, calls[1:]))
    return Origin("input") if is_given else None


def _non_finite_inputs(call: Call) -> list[Tensor]:
    return [tensor for tensor in call.inputs() if has_non_finite(tensor) and not _is_mask(tensor)]


def _has_bad_data(call: Call) -> bool:
    """Where a loop calls the layers itself, an input that carries a gradient is an earlier layer's work."""
    return not all(tensor.requires_grad for tensor in _non_finite_inputs(call))


def _between_calls(layer: str | None, largest: float, dtype: torch.dtype) -> Origin:
    return Origin("forward", "", f"{FEEDS} {layer or 'it'}", largest, overflows(largest, dtype))


def with_batch(origin: Origin, batch: Any) -> Origin:
    """The batch settles whether a non-finite loss is the targets' fault."""
    is_outside_layers = origin.place in ("loss", "outside", "unknown") or (origin.operation or "").startswith(FEEDS)
    if batch is None or not is_outside_layers:
        return origin
    if any(has_non_finite(tensor) and not _is_mask(tensor) for tensor in tensors_in(batch)):
        return Origin("batch")
    return replace(origin, batch_is_finite=True)


def has_non_finite(tensor: Tensor) -> bool:
    values = local_values(tensor) if tensor.is_floating_point() else tensor
    return is_readable(values) and not bool(values.isfinite().all())


def largest_finite(tensor: Tensor) -> float:
    return float(tensor.detach().abs().nan_to_num(0.0, 0.0).max())


def overflows(largest: float, dtype: torch.dtype) -> bool:
    """Whether operands this large explain a non-finite result by themselves: a few multiplied reach the limit."""
    return largest > torch.finfo(dtype).max ** 0.25


def _largest_in(output: Any) -> float:
    return max(map(largest_finite, filter(is_readable, tensors_in(output))), default=0.0)


def _from_loss(output: Any) -> Origin:
    largest = _largest_in(output)
    return Origin("loss", largest_operand=largest, overflow=overflows(largest, torch.float32))


def _spoils(name: str, mask: _Taint, output: Tensor) -> bool:
    """A row masked out whole, or a mask times zero, is the operation's fault. Infinite data stays the data's."""
    uses_masks = mask.origin.place in ("forward", "backward") or "softmax" in name or "attention" in name
    return uses_masks and bool(output.isnan().any())


def _is_mask(tensor: Tensor) -> bool:
    values = local_values(tensor)
    return not values.is_complex() and bool((values.isfinite() | values.isneginf()).all())


def _address(tensor: Tensor) -> int:
    return local_values(tensor).untyped_storage().data_ptr()
