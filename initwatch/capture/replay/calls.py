"""A call into the model from outside, kept so that it can be made again."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from initwatch.capture.replay.sandbox import RandomState, Snapshot
from initwatch.capture.tensors import tensors_in

if TYPE_CHECKING:
    from initwatch.capture.replay.links import Source
    from initwatch.capture.stats.attention import AttentionProbe
    from initwatch.capture.stats.logits import LogitSample
    from initwatch.capture.stats.readings import Reading
    from initwatch.capture.trace.tracer import Tracer


class Call:
    """What was called with what, and what was measured in it. Hooks on the call's graph hold it."""

    # Most calls are made in steps that are not recorded, and set none of these.
    readings: list[Reading] | tuple[()] = ()
    logits: LogitSample | None = None
    tracer: Tracer | None = None
    probe: AttentionProbe | None = None
    snapshot: Snapshot | None = None
    """Of the model, the function and its arguments, from before a compiled call that will be measured in a replay."""
    sources: list[list[Source]] | tuple[()] = ()
    """For that replay: the earlier calls' outputs that each input was computed from."""
    output_gradients: dict[int, Tensor] | None = None
    """For that replay, by position among the outputs that need a gradient."""

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: Any, devices: list[torch.device], order: int = 0
    ) -> None:
        self.function: Callable[..., Any] | None = function
        """None once the inputs have been let go."""
        self.args = tuple([a.detach().requires_grad_() if isinstance(a, Tensor) and a.grad_fn else a for a in args])
        self.kwargs, self.order = kwargs, order
        self.random_state: RandomState | None = RandomState(devices)
        self.device_type = devices[0].type if devices else "cpu"
        enabled = torch.is_autocast_enabled(self.device_type)
        self.autocast = torch.get_autocast_dtype(self.device_type) if enabled else None

    def inputs(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def duplicate(self) -> Call:
        """One that no graph holds, and that keeps its inputs."""
        twin = object.__new__(Call)
        vars(twin).update(vars(self), snapshot=None, output_gradients=None, sources=(), readings=(), logits=None)
        return twin

    def drop_inputs(self) -> None:
        """With them goes all that leads to the model, which a graph that outlives its step would keep alive."""
        self.function, self.args, self.kwargs = None, (), {}
        self.snapshot = self.output_gradients = self.random_state = None


def differentiable(output: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(output) if tensor.requires_grad]
