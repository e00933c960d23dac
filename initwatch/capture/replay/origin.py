"""Find the operation that first made a non-finite value, by making a step's calls again under a dispatch mode."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.model.index import ModelIndex, ModuleInfo
from initwatch.capture.model.taps import Leave
from initwatch.capture.replay.calls import Call
from initwatch.capture.replay.replay import replaying
from initwatch.capture.source import user_line
from initwatch.capture.tensors import has_non_finite, is_readable, largest_finite, local_values, overflows, tensors_in
from initwatch.records import Origin

FEEDS = "the code that feeds"
"""Stands for an operation between two calls into the model, which no replay covers."""


class _Taint(NamedTuple):
    origin: Origin
    is_mask: bool
    """Minus infinity that someone put there. It is harmless until an operation turns it into NaN."""


class _Detective(compat.TorchDispatchMode):
    """Marks each non-finite tensor with where its values came from."""

    def __init__(self, model_index: ModelIndex) -> None:
        super().__init__()
        self._stack: list[str] = []
        self._taints: dict[int, _Taint] = {}
        self._places: dict[int, tuple[str | None, str | None]] = {}
        """The layer and the line that made each autograd node, by its sequence number."""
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

    def enter(self, info: ModuleInfo, args: Any, kwargs: Any) -> Leave:
        with compat.unobserved():
            for tensor in tensors_in((args, kwargs)) if not self._stack else ():
                taint = self.taint_of([tensor])
                if taint is not None and taint.origin.place == "batch":
                    self._mark_given(tensor, Origin("input", info.name))
        self._stack.append(info.name)
        return self._leave

    def _leave(self, output: Any) -> None:
        self._stack.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.strip("_")
        if compat.running_backward_node() is None:  # autograd has made the operation's node just before
            place = self._stack[-1] if self._stack else None, user_line()
            self._places.setdefault(compat.next_sequence_number() - 1, place)
        if func.is_view or "empty" in name:
            return func(*args, **(kwargs or {}))
        operands = [tensor for tensor in tensors_in((args, kwargs)) if is_readable(tensor)]
        overwrites = name in ("copy", "fill", "zero", "normal", "uniform", "bernoulli")
        inherited = self.taint_of(operands[overwrites:])
        largest = max(map(largest_finite, operands[overwrites:]), default=0.0)
        result = func(*args, **(kwargs or {}))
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
        origin = Origin("forward", operation=name, largest_operand=largest, overflow=overflows(largest, dtype))
        node = compat.running_backward_node()
        if node is None or self._stack:
            return replace(origin, layer=self._stack[-1] if self._stack else None, source=user_line())
        layer, source = self._places.get(compat.sequence_number(node), (None, None))
        operation = node.name().partition("Backward")[0].lower()
        return replace(origin, place="backward", layer=layer, operation=operation, source=source)

    def _mark_given(self, tensor: Tensor, origin: Origin) -> None:
        if has_non_finite(tensor):
            self._taints[_address(tensor)] = _Taint(origin, _is_mask(tensor))


def investigate(model_index: ModelIndex, calls: Sequence[Call], *, in_training: bool, backward: bool) -> Origin:
    """The place is the loss if the calls are finite, and with `backward` a backward pass from each is too."""
    largest_output = None
    with replaying(model_index, calls[0], in_training=in_training) as replay:
        detective = _Detective(model_index)
        replay.tap(lambda info: detective.enter)
        for call in calls:
            with replay.prepared(call) as (function, args, kwargs), detective:
                output = function(*args, **kwargs)
            taint = detective.taint_of(tensors_in(output))
            if backward and (taint is None or taint.is_mask):
                with detective:
                    replay.backward([(call, output)])
                taint = detective.taint_of(p.grad for p in model_index.model.parameters() if p.grad is not None)
            if taint is not None and not taint.is_mask:
                if largest_output is not None and (fed := _non_finite_inputs(call)) and not _has_bad_data(call):
                    return _between_calls(taint.origin.layer, largest_output, fed[0].dtype)
                return taint.origin
            largest_output = max(map(largest_finite, filter(is_readable, tensors_in(output))), default=0.0)
    return Origin("loss", largest_operand=largest_output, overflow=overflows(largest_output or 0.0, torch.float32))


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


def _spoils(name: str, mask: _Taint, output: Tensor) -> bool:
    """A row masked out whole, or a mask times zero, is the operation's fault. Infinite data stays the data's."""
    uses_masks = mask.origin.place in ("forward", "backward") or "softmax" in name or "attention" in name
    return uses_masks and bool(output.isnan().any())


def _is_mask(tensor: Tensor) -> bool:
    values = local_values(tensor)
    return not values.is_complex() and bool((values.isfinite() | values.isneginf()).all())


def _address(tensor: Tensor) -> int:
    return local_values(tensor).untyped_storage().data_ptr()
