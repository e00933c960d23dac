"""The last resort: choose each weight's scale from the data, layer by layer, in one forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from initwatch.analysis.graph import Graph
from initwatch.capture import compat
from initwatch.capture.trace import operations
from initwatch.capture.trace.operations import Operation
from initwatch.planning.edits import Edit, normal
from initwatch.planning.plans import Plan
from initwatch.preflight import Preflight

ACTIVATED_SIZE = 1.4
"""What He initialisation gives a ReLU's input. It is also past the part of GELU and SiLU that shrinks a signal."""
SMALLEST_FACTOR, LARGEST_FACTOR = 1e-3, 30.0
"""A layer that needs more would only be hiding a fault elsewhere."""


class _Leveller(TorchFunctionMode):
    """Scales a weight at its first use until the result has its target size, and goes on from that result."""

    def __init__(self, targets: dict[int, tuple[str, Tensor, float]]) -> None:
        super().__init__()
        self.factors: dict[str, float] = {}
        self._targets = targets

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op, result = Operation(operations.name_of(func), args, kwargs), func(*args, **kwargs)
        operations.describe(op, self._is_target, self._is_target)
        if op.kind != "dense":
            return result
        name, weight, target = self._targets.pop(self._key(op.uses[0].tensor))
        size = float(result.cpu().double().square().mean().sqrt())
        if not target / LARGEST_FACTOR < size < target / SMALLEST_FACTOR:
            return result
        self.factors[name] = target / size
        weight.mul_(target / size)
        return func(*args, **kwargs)

    def _is_target(self, value: Any) -> bool:
        return self._key(value) in self._targets

    def _key(self, value: Any) -> int:
        base = compat.base(value) if isinstance(value, Tensor) else None
        return id(value if base is None else base)


def rescaled(preflight: Preflight, graph: Graph, plan: Plan) -> Plan:
    """`plan`, which the model must hold now, with each matrix's scale set by what it does to the batch."""
    with preflight.sandbox() as run, torch.no_grad():
        tensors = {name: tensor for name, _, tensor in preflight.model_index.named_tensors()}
        targets = {e.name: size for e in plan.edits if e.std and (size := _target(graph, e))}
        leveller = _Leveller({id(tensors[name]): (name, tensors[name], size) for name, size in targets.items()})
        with leveller:
            run()
    edits = (
        _scaled(edit, leveller.factors[edit.name]) if edit.name in leveller.factors else edit for edit in plan.edits
    )
    return replace(plan, edits=tuple(edits))


def _target(graph: Graph, edit: Edit) -> float | None:
    weight = edit.weight
    node = graph.node_of(weight)
    if weight.role != "matrix" or node.index in graph.branch_ends or weight.name in graph.loops:
        return None
    follower = graph.follower(node)
    operation = follower.activation.operation if follower.activation else None
    if operation in ("sin", "cos"):
        return 1 / follower.factor
    return 0.5 if operation == "tanh" else ACTIVATED_SIZE if operation else 1.0


def _scaled(edit: Edit, factor: float) -> Edit:
    return replace(normal(edit.weight, (edit.std or 1.0) * factor), centred=edit.centred)
