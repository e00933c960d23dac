"""What the optimizers hold, and what their steps do to the weights."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from initwatch.capture.model.index import ModuleInfo
from initwatch.capture.stats.layer_sums import LayerSums
from initwatch.capture.stats.reducer import Number, StatReducer, read_sum
from initwatch.capture.tensors import sample
from initwatch.records import OptimizerFacts

UPDATE_SAMPLE = 1 << 14
"""A copy of every weight would raise peak memory, so a large one is sampled."""


def as_optimizers(optimizer: Any) -> list[Optimizer]:
    """The torch optimizers themselves, out of Lightning's, Fabric's and accelerate's wrappers."""
    found = []
    for item in [] if optimizer is None else optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
        while isinstance(getattr(item, "optimizer", None), Optimizer) and isinstance(item, Optimizer):
            item = item.optimizer  # type: ignore[attr-defined]
        if not isinstance(item, Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer or a list of them, not {type(item).__name__}")
        found.append(item)
    return list(dict.fromkeys(found))


def held(optimizers: Iterable[Optimizer]) -> Iterator[Tensor]:
    return (p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"])


def facts(optimizers: Sequence[Optimizer], infos: Iterable[ModuleInfo], reached: Container[int] = ()) -> OptimizerFacts:
    """`reached` has the ids of tensors that a trial pass gave a gradient, which it has since taken back."""
    infos = [info for info in infos if info.slots]
    holding = {id(parameter) for parameter in held(optimizers)}
    ours = {id(parameter) for info in infos for parameter in info.parameters()}
    trainable = ((info.name, [id(w) for w in info.weights() if w.requires_grad]) for info in infos)
    strangers = (parameter for parameter in held(optimizers) if id(parameter) not in ours)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    rates = [float(group["lr"]) for group in groups if group.get("lr") is not None]
    return OptimizerFacts(
        adaptive=not all(isinstance(optimizer, torch.optim.SGD | torch.optim.ASGD) for optimizer in optimizers),
        learning_rate=max(rates, default=None),
        count=len(optimizers),
        outside=tuple(name for name, weights in trainable if weights and holding.isdisjoint(weights)),
        foreign_params_without_grad=sum(p.requires_grad and p.grad is None and id(p) not in reached for p in strangers),
        eps_underflows=any(map(_eps_underflows, groups)),
    )


def _eps_underflows(group: Mapping[str, Any]) -> bool:
    """Fused kernels compute in float32, whatever the weights' type."""
    eps = group.get("eps")
    if not isinstance(eps, float) or group.get("fused") or float(torch.tensor(eps, dtype=torch.float16)) > 0:
        return False
    return any(p.dtype is torch.float16 and p.requires_grad for p in group["params"])


class Updates:
    """Compares weights before and after an optimizer's step."""

    def __init__(self, reducer: StatReducer) -> None:
        self._reducer = reducer
        self._before: list[tuple[ModuleInfo, Tensor, Tensor]] = []
        self._squares: dict[ModuleInfo, tuple[list[Number], list[Number]]] = {}
        self._narrow: tuple[list[Number], list[Number]] = ([], [])

    def before(self, optimizer: Optimizer, infos: Iterable[ModuleInfo]) -> None:
        holding = set(map(id, held([optimizer])))
        weights = ((info, w) for info in infos for w in info.weights() if id(w) in holding and w.grad is not None)
        self._before = [
            (info, weight, sample(weight, UPDATE_SAMPLE).clone()) for info, weight in weights if weight.numel()
        ]

    def after(self) -> None:
        before, self._before = self._before, []
        changes = [sample(weight, UPDATE_SAMPLE) - old for _, weight, old in before]
        squares = self._reducer.squares_of_each([old for _, _, old in before] + changes)
        for index, ((info, weight, _), change) in enumerate(zip(before, changes, strict=True)):
            sizes, updates = self._squares.setdefault(info, ([], []))
            sizes.append(squares[index])
            updates.append(squares[len(before) + index])
            if weight.element_size() < 4 and weight.grad is not None and not weight.grad.is_sparse:
                asked = sample(weight.grad, UPDATE_SAMPLE) != 0
                self._narrow[0].append(self._reducer.number((asked & (change == 0)).sum()))
                self._narrow[1].append(self._reducer.number(asked.sum()))

    def fill(self, layer_sums: Mapping[str, LayerSums]) -> None:
        for info, (sizes, updates) in self._squares.items():
            if (sums := layer_sums.get(info.name)) is not None:
                sums.weight_squares, sums.update_squares = read_sum(sizes), read_sum(updates)

    def rounded_away(self) -> float | None:
        unchanged, asked = map(read_sum, self._narrow)
        return unchanged / asked if asked and unchanged is not None else None
