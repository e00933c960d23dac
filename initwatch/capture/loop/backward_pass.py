"""One backward pass, and the gradients that arrive while it runs."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.replay.calls import Call
from initwatch.capture.stats.readings import Reading, Receiver
from initwatch.capture.stats.reducer import StatReducer, scaled
from initwatch.capture.tensors import is_readable

if TYPE_CHECKING:
    from initwatch.capture.loop.loss import Loss
    from initwatch.capture.stats.summary import Summary
    from initwatch.capture.trace.tracer import Tracer


class BackwardPass:
    """A backward pass for the weights, with the calls into the model that it reached."""

    loss: Loss | None = None
    tracer: Tracer | None = None
    replayed: Summary | None = None
    is_scaled = keeps_graph = False
    is_reached = False
    """Some gradient has come into the model."""
    left_gradients = False
    """They were to be seen in `.grad` when it ended. FSDP holds them back while it accumulates."""

    def __init__(self, scale: float = 1.0, *, accumulates: bool = True) -> None:
        self.scale, self.accumulates = scale, accumulates
        self.calls: dict[Call, None] = {}
        self.recomputed: list[Reading] = []
        """Gradients from inside reentrant checkpoints."""

    def calls_in_order(self) -> list[Call]:
        return sorted(self.calls, key=lambda call: call.order)

    def drop_gradients(self) -> None:
        """A call's graph can be used again, and must not bring these along."""
        for call in self.calls:
            for reading in call.readings:
                reading.gradients = ()


class GradientSink:
    """Takes gradients from the hooks on the graph, for the pass that is running. It has no reference to the model."""

    def __init__(self, reducer: StatReducer) -> None:
        self._reducer = reducer
        self._own = threading.local()
        self._latest: BackwardPass | None = None

    def begin(self, backward: BackwardPass | None) -> None:
        """None for a pass that does not count."""
        self._own.running = self._latest = backward

    def running(self) -> BackwardPass | None:
        """An accelerator's hooks run on a thread of torch's own, which has begun no pass."""
        return getattr(self._own, "running", self._latest)

    def arrive(self, call: Call | None, gradient: Tensor | None = None) -> BackwardPass | None:
        backward = self.running()
        if backward is not None:
            backward.is_reached = True
            if call is not None:
                backward.calls[call] = None
        return backward

    def listen(self, call: Call | None, receiver: Receiver, gradient: Tensor) -> None:
        """Add the gradient's sum of squares, unscaled, to the receiver's."""
        backward = self.arrive(call)
        if backward is not None and is_readable(gradient):
            with compat.without_modes():
                receiver.gradients += (scaled(self._reducer.squares(gradient), backward.scale**-2),)
