"""Count which way a gradient points, where that shows how rare a target is or how little of a sequence is read."""

from __future__ import annotations

from torch import Tensor

from initwatch.capture.autograd_graph import on_gradient
from initwatch.capture.guard import Guard
from initwatch.capture.stats.reducer import Number, StatReducer, read
from initwatch.capture.trace.operations import RECURRENT, Operation
from initwatch.dataflow import LOGISTIC, GradientSigns


class SignCounter:
    def __init__(self, reducer: StatReducer) -> None:
        self._reducer = reducer
        self._size = 0
        self._numbers: list[Number] = []

    def take(self, gradient: Tensor) -> None:
        gradient, self._size = gradient.detach().float(), gradient.numel()
        parts = (gradient < 0).sum() / gradient.numel(), gradient.count_nonzero() / gradient.numel(), gradient.sum()
        self._numbers = [self._reducer.number(part) for part in (*parts, gradient.norm(1))]

    def finish(self, gradient_scale: float) -> GradientSigns | None:
        if not self._numbers:
            return None
        negative, nonzero, net, total = (read(number) or 0.0 for number in self._numbers)
        return GradientSigns(self._size, negative, nonzero, net / gradient_scale, total / gradient_scale)


def count_signs(op: Operation, output: Tensor, reducer: StatReducer, guard: Guard) -> SignCounter | None:
    """Listen to the logits of a sigmoid, or to the output sequence of a recurrent layer."""
    tensor = output if op.name in RECURRENT else op.args[0] if op.name in LOGISTIC and op.args else None
    if not isinstance(tensor, Tensor) or not tensor.requires_grad or tensor.is_complex():
        return None
    counter = SignCounter(reducer)
    on_gradient(guard, tensor, SignCounter.take, counter, [tensor])
    return counter
