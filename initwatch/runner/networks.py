"""Works out which modules make up the network that a call or an optimizer belongs to, and what to call them."""

from __future__ import annotations

import gc
import sys
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from torch import nn
from torch.optim import Optimizer

from initwatch.capture import compat
from initwatch.capture.model.index import unwrap

MODULE_CALL = nn.Module.__call__.__code__
RATE_SEARCHES = frozenset({"lr_find", "_lr_find", "range_test"})
"""The functions of Lightning, fastai and torch-lr-finder that raise the learning rate until training diverges."""


def parameter_ids(modules: Iterable[nn.Module]) -> set[int]:
    return {id(parameter) for module in modules for parameter in module.parameters()}


def held_ids(optimizers: Iterable[Optimizer]) -> set[int]:
    """The optimizers' parameters. Plain tensors, such as an image being optimised, belong to no module."""
    tensors = (tensor for optimizer in optimizers for group in optimizer.param_groups for tensor in group["params"])
    return {id(tensor) for tensor in tensors if isinstance(tensor, nn.Parameter)}


@dataclass
class CallStack:
    """What is running in this thread."""

    modules: list[nn.Module] = field(default_factory=list)
    """Those with a method under way, innermost first."""
    module_calls: int = 0
    searches_for_a_rate: bool = False

    @classmethod
    def now(cls) -> CallStack:
        stack = cls()
        for frame, _ in traceback.walk_stack(sys._getframe()):
            code = frame.f_code
            stack.module_calls += code is MODULE_CALL
            stack.searches_for_a_rate |= code.co_name in RATE_SEARCHES
            if code.co_varnames[:1] == ("self",) and _is_built_module(frame.f_locals.get("self")):
                stack.modules.append(frame.f_locals["self"])
        return stack

    def outermost_holder(self, part: nn.Module) -> nn.Module:
        """Frameworks enter a network through `training_step` or `evaluate_actions`, so only its parts are called."""
        holders = (module for module in reversed(self.modules) if any(inner is part for inner in module.modules()))
        return next(holders, part)


def cover(wanted: set[int], known: nn.Module | None) -> list[nn.Module]:
    """The fewest modules that hold these parameters and all of `known`. Searches the heap if `known` is not enough."""
    chosen: list[nn.Module] = []
    own = parameter_ids([known] if known is not None else [])
    if missing := wanted - own:
        missing |= own
        candidates = [(module, ids) for module in _live_modules() if missing & (ids := parameter_ids([module]))]
        while candidates := [(module, ids) for module, ids in candidates if missing & ids]:
            # Most of what is missing, then least else, then the one with the activations around the same weights.
            module, ids = max(candidates, key=lambda c: (len(missing & c[1]), -len(c[1]), len(list(c[0].modules()))))
            chosen.append(module)
            missing -= ids
    return chosen or ([known] if known is not None else [])


def named(modules: list[nn.Module]) -> dict[str, nn.Module]:
    """Each under the script's global name for it, or else its class's."""
    variables = vars(sys.modules["__main__"]).copy().items()
    names = {id(unwrap(value)): name for name, value in reversed(variables) if _is_built_module(value)}
    found: dict[str, nn.Module] = {}
    for module in modules:
        inner = unwrap(module)
        found[next(name for name in numbered(names.get(id(inner), type(inner).__name__)) if name not in found)] = module
    return found


def numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}-{number}" for number in count(2))


def _is_built_module(value: Any) -> bool:
    # By its type, as `isinstance` would make a lazy proxy load what it stands for.
    return issubclass(type(value), nn.Module) and compat.is_built(value)


def _live_modules() -> list[nn.Module]:
    return list(filter(_is_built_module, gc.get_objects()))
