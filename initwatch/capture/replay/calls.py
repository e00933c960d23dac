"""An outermost call into the model, kept so that it can be made again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.replay.links import Source
from initwatch.capture.replay.sandbox import RandomState
from initwatch.capture.stats.logits import LogitSample
from initwatch.capture.stats.readings import Reading
from initwatch.capture.tensors import tensors_in

PROJECTION_SEED = 0


class Call:
    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        devices: list[torch.device],
        order: int,
    ) -> None:
        self.function, self.order = function, order
        self.args = tuple([a.detach().requires_grad_() if isinstance(a, Tensor) and a.grad_fn else a for a in args])
        self.kwargs = kwargs
        self.devices, self.random_state = devices, RandomState(devices)
        self.is_random = True
        """Unless it is seen to leave the random state as it was."""
        self.device_type = devices[0].type if devices else "cpu"
        enabled = torch.is_autocast_enabled(self.device_type)
        self.autocast = torch.get_autocast_dtype(self.device_type) if enabled else None
        self.readings: list[Reading] = []
        self.segment: object = None
        """Marks the running backward pass once that has reached it."""
        self.logits: LogitSample | None = None
        self.gradient_sums: list[Tensor] = []
        """Of the gradients that came in from the loss. Read only to tell where a NaN came from."""
        self.output_gradients: dict[int, Tensor] = {}
        """Kept only for a replay, by position among the outputs that need a gradient."""
        self.sources: list[list[Source]] = []
        """Kept only for a replay: the earlier calls' outputs that each input was computed from."""

    def inputs(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    @contextmanager
    def again(self) -> Iterator[tuple[Any, Any]]:
        """Copies of its arguments, with its random state and autocast in force."""
        arguments = copied((self.args, self.kwargs))
        self.random_state.restore()
        with ExitStack() as stack:
            if self.autocast is not None:
                stack.enter_context(torch.autocast(self.device_type, self.autocast))
            yield arguments


def copied(value: Any) -> Any:
    """Its tensors cut off from their graph, and free to be changed in place."""

    def copy(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad).clone()

    return compat.tree_map_only(Tensor, copy, value)


def differentiable(output: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(output) if tensor.requires_grad]


def random_gradients(outputs: Iterable[Tensor]) -> list[Tensor]:
    """The gradients of a fixed random projection of the outputs."""
    generator = torch.Generator().manual_seed(PROJECTION_SEED)
    draws = ((output, torch.randn(output.shape, generator=generator, device="cpu")) for output in outputs)
    return [(draw / max(output.numel(), 1) ** 0.5).to(output) for output, draw in draws]
