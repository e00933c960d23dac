"""The optimizers: which they are, what they hold, and whose turn it is."""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from initwatch.capture import compat
from initwatch.capture.model.index import ModelIndex, ModuleInfo
from initwatch.records import OptimizerFacts

ADD_DECAY = (optim.SGD, optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adagrad)
"""They add the weight decay to the gradient. Most later optimizers do not."""
FLOAT16_ROUNDS_TO_ZERO = 2.0**-25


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
    """`reached` has the ids of tensors whose copies got a gradient in a replay."""
    infos, parameters = [info for info in infos if info.slots], list(held(optimizers))
    holding = set(map(id, parameters))
    ours = {id(parameter) for info in infos for parameter in info.parameters()}
    is_all_held = ours <= holding
    trainable = ((info.name, [id(w) for w in info.weights() if w.requires_grad]) for info in infos if not is_all_held)
    strangers = [parameter for parameter in parameters if id(parameter) not in ours]
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    is_plain = all(isinstance(optimizer, optim.SGD | optim.ASGD) for optimizer in optimizers)
    is_like_adam = all("eps" in group and ("betas" in group or "centered" in group) for group in groups)
    sizes = ((sum(map(Tensor.numel, group["params"])), own, group) for own in optimizers for group in own.param_groups)
    _, owner, main = max(sizes, key=lambda item: item[0])
    return OptimizerFacts(
        adaptive=not is_plain,
        learning_rate=_largest(groups, "lr"),
        family="sgd" if is_plain else "adam" if is_like_adam else "other",
        planned_rate=_largest(groups, "max_lr", "initial_lr"),
        momentum=_largest([main], "momentum", "betas") or 0.0,
        epsilon=_largest([main], "eps") or 0.0,
        weight_decay=_largest([main], "weight_decay") or 0.0,
        decouples_decay=type(owner) not in ADD_DECAY or bool(main.get("decoupled_weight_decay")),
        count=len(optimizers),
        outside=tuple(name for name, weights in trainable if weights and holding.isdisjoint(weights)),
        foreign_params_without_grad=sum(p.requires_grad and p.grad is None and id(p) not in reached for p in strangers),
        foreign_shapes=frozenset(tuple(parameter.shape) for parameter in strangers),
        maximizes=any(group.get("maximize") for group in groups),
        holds_only_frozen=not any(parameter.requires_grad for parameter in parameters),
        eps_underflows=any(map(_eps_underflows, groups)),
    )


def _largest(groups: Sequence[Mapping[str, Any]], *keys: str) -> float | None:
    """Among the groups' settings of those names. Of a pair, such as `betas`, the first counts."""
    settings = (group.get(key) for group in groups for key in keys)
    values = (setting[0] if isinstance(setting, tuple | list) and setting else setting for setting in settings)
    return max(
        (float(v) for v in values if isinstance(v, Real) or (isinstance(v, Tensor) and v.numel() == 1)), default=None
    )


def _eps_underflows(group: Mapping[str, Any]) -> bool:
    """Fused kernels compute in float32, whatever the weights' type."""
    eps = group.get("eps")
    if not isinstance(eps, float) or group.get("fused") or eps > FLOAT16_ROUNDS_TO_ZERO:
        return False
    return any(p.dtype is torch.float16 and p.requires_grad for p in group["params"])


class OptimizerTurns:
    """The optimizers of the model, and where a step ends when several take turns.

    A step ends once each has stepped, or when one steps again while others idle. A new one that holds weights of the
    model joins in, in place of those that held them before.
    """

    def __init__(self, given: Sequence[Optimizer], model_index: ModelIndex) -> None:
        self.own = [optimizer for optimizer in given if compat.has_step_hooks(optimizer)]
        self._awaited = set(self.own)
        self._model_index = model_index
        self._is_own = weakref.WeakKeyDictionary(dict.fromkeys(self.own, True))

    def admit(self, optimizer: Optimizer) -> bool:
        """Whether it is one of the model's."""
        if optimizer not in self._is_own:
            holding = set(map(id, held([optimizer])))
            self._is_own[optimizer] = not holding.isdisjoint(map(id, self._model_index.model.parameters()))
            if self._is_own[optimizer]:
                self.own = [own for own in self.own if holding.isdisjoint(map(id, held([own])))]
                self._awaited.intersection_update(self.own)
        if self._is_own[optimizer] and optimizer not in self._awaited and optimizer not in self.own:
            self.own.append(optimizer)
        return self._is_own[optimizer]

    def is_last(self, optimizer: Optimizer, stepped: Sequence[Optimizer]) -> bool:
        return optimizer in stepped or self._awaited <= {*stepped, optimizer}

    def take(self, optimizer: Optimizer, stepped: list[Optimizer]) -> bool:
        """Says whether the step is over. Those that idled are not waited for until they step again."""
        is_last = self.is_last(optimizer, stepped)
        if optimizer in stepped:
            self._awaited.intersection_update(stepped)
        self._awaited.add(optimizer)
        stepped.append(optimizer)
        return is_last

    def learning_rates(self) -> tuple[float, ...]:
        """A rate that is kept on an accelerator is left out, as reading it would make the step wait."""
        rates = (group.get("lr") for optimizer in self.own for group in optimizer.param_groups)
        return tuple([float(r) for r in rates if r is not None and (not isinstance(r, Tensor) or r.is_cpu)])
