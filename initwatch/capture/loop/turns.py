"""Where a step ends when several optimizers take turns."""

from __future__ import annotations

from collections.abc import Sequence

from torch.optim import Optimizer


class Turns:
    """A step ends once each optimizer has stepped, or when one steps again while others idle."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._awaited = set(optimizers)

    def is_last(self, optimizer: Optimizer | None, stepped: Sequence[Optimizer]) -> bool:
        return optimizer is None or optimizer in stepped or self._awaited <= {*stepped, optimizer}

    def take(self, optimizer: Optimizer, stepped: list[Optimizer]) -> None:
        """Those that idled are not waited for until they step again."""
        if optimizer in stepped:
            self._awaited.intersection_update(stepped)
        self._awaited.add(optimizer)
        stepped.append(optimizer)
