"""A few small gradients that stand for all the others, so that every step can be tested for NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from initwatch.capture.loop.optimizers import held
from initwatch.capture.model.index import ModelIndex
from initwatch.capture.stats.readback import Readback
from initwatch.capture.tensors import is_sharded, local_values
from initwatch.dataflow import Dataflow

SMALL = 1 << 12
"""Values. Of a larger gradient one column is read, which a NaN in any unit crosses."""


class Sentinels:
    """A NaN made anywhere flows back to the first layers, so each independent branch's first one is watched.

    So is the last layer, which has a gradient even where a gate that starts at zero shuts off the others.
    """

    def __init__(self, model_index: ModelIndex) -> None:
        self._model_index = model_index
        self._flow: list[tuple[tuple[int, ...], str | None]] = []
        """Each operation's inputs, and its layer if it uses weights."""
        self._chosen: dict[int, list[Tensor]] = {}

    def learn(self, dataflow: Dataflow) -> None:
        layers = ([dataflow.weights[name].layer for name in node.weights] for node in dataflow.nodes)
        self._flow = [(node.inputs, own[0] if own else None) for node, own in zip(dataflow.nodes, layers, strict=True)]
        self.choose_again()

    def choose_again(self) -> None:
        """Layers may have been frozen, thawed or added."""
        self._chosen.clear()

    def sizes(self, optimizer: Optimizer | None, *, may_choose: bool = True) -> Readback | None:
        """The largest magnitude in each gradient, the last layer's last; None if there is no gradient."""
        chosen = self._chosen.get(id(optimizer), ())
        gradients = [gradient for parameter in chosen if (gradient := parameter.grad) is not None]
        if may_choose and len(gradients) < max(len(chosen), 1):
            chosen = self._chosen[id(optimizer)] = self._choose(optimizer) or list(chosen)
            gradients = [gradient for parameter in chosen if (gradient := parameter.grad) is not None]
        return Readback([_peak(gradient) for gradient in gradients]) if gradients else None

    def are_clear(self, optimizers: Sequence[Optimizer | None], *, may_wait: bool) -> bool:
        """Without `may_wait`, gradients on an accelerator count as clear only if they are None."""
        readings = filter(None, (self.sizes(optimizer, may_choose=False) for optimizer in optimizers))
        return all((may_wait or not sizes.is_deferred) and not any(sizes.values()) for sizes in readings)

    def _choose(self, optimizer: Optimizer | None) -> list[Tensor]:
        holding = None if optimizer is None else set(map(id, held([optimizer])))
        smallest: dict[str | None, Tensor] = {}
        for name, info in self._model_index.modules.items():
            for own in info.parameters():
                is_usable = own.grad is not None and (holding is None or id(own) in holding)
                if is_usable and (local_values(own) if is_sharded(own) else own).numel():  # a rank's shard can be empty
                    smallest[name] = min(smallest.get(name, own), own, key=Tensor.numel)
        has_one_above: list[bool] = []
        first, executed = [], []
        for inputs, layer in self._flow:
            is_covered = any(map(has_one_above.__getitem__, inputs))
            has_one_above.append(is_covered or layer in smallest)
            first += [layer] * (layer in smallest and not is_covered)
            executed += [layer] * (layer in smallest)
        if not executed or len(set(executed)) < len(smallest):  # some have come since the trace, or were hidden in it
            known = set(executed)
            untraced = [name for name in smallest if name not in known]
            first, executed = [*first, *untraced[:1], *untraced[-1:]], executed or untraced
        return [smallest[name] for name in (*dict.fromkeys(n for n in first if [n] != executed[-1:]), *executed[-1:])]


def are_finite(sizes: Readback | None) -> bool:
    return sizes is None or math.isfinite(sum(sizes.values()))


def _peak(gradient: Tensor) -> Tensor:
    values = local_values(gradient)
    if values.numel() > SMALL and values.dim() > 1:
        values = values.as_strided(values.shape[:1], values.stride()[:1])
    return torch.linalg.vector_norm(values, math.inf) if values.numel() else values.new_zeros(())
