"""Train copies of a model briefly on the batch that `run` uses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from initwatch.analysis.graph import Graph
from initwatch.capture import compat
from initwatch.capture.tensors import is_sharded
from initwatch.dataflow import MATRIX_ROLES
from initwatch.preflight import Preflight

ADAM_RATE, WIDEST_AT_THAT_RATE = 1e-3, 256
"""Wider layers get a rate that is smaller in proportion."""
HALF_PRECISION_EPS = 1e-4
SHIFTS = (1, 2)
LEARNT_MARGIN = 0.1
"""How much worse the loss must be with the outputs handed to the wrong samples, for a model to have learnt."""
SAME_LOSS = 0.02
HOLD_OUT_EVERY = 4
TRAINING_ERRORS = (RuntimeError, ValueError, StopIteration)
"""What a diverging model, a full device or an exhausted iterator raises."""

MakeOptimizers = Callable[[nn.Module], list[Optimizer]]


@dataclass(frozen=True)
class Curve:
    """The loss before each step. It is NaN from where training broke down."""

    losses: tuple[float, ...]
    error: str | None = None
    ignores_input: bool = False
    """At the end, the loss is the same whichever sample gets which output."""


@contextmanager
def _shards_kept(model: nn.Module) -> Iterator[None]:
    """A sandbox cannot copy the parameters of a sharded model, so they are trained in place and put back."""
    shards = [(parameter, parameter.detach().clone()) for parameter in model.parameters() if is_sharded(parameter)]
    try:
        yield
    finally:
        with torch.no_grad():
            for parameter, original in shards:
                parameter.copy_(original)


class Setting(NamedTuple):
    make_optimizers: MakeOptimizers
    steps: int
    holds_out: bool = False
    """Some samples send no gradient back, so the loss keeps what was memorised and not generalised."""


def train(preflight: Preflight, setting: Setting, last_layer: str | None, on_step: Callable[[], object]) -> Curve:
    """Train a copy of the model as it is now. `last_layer` makes its output, if a module does."""
    model, losses, error, ignores_input = preflight.model_index.model, [], None, False
    held_out_at = last_layer if setting.holds_out else None
    with _shards_kept(model), preflight.sandbox() as run, _changing_output(preflight, held_out_at, _hold_out):
        try:
            optimizers = setting.make_optimizers(model)
            for _ in range(setting.steps):
                model.zero_grad()
                losses.append(float((loss := run()).detach()))
                preflight.backward(loss)
                # The gradient, unlike the loss, is the same on every rank of a sharded model, so all stop together.
                if not all(_is_finite(p.grad) for p in model.parameters() if p.grad is not None):
                    break
                if len(losses) < setting.steps:
                    for optimizer in optimizers:
                        optimizer.step()
                elif last_layer is not None:
                    with _changing_output(preflight, last_layer, partial(_roll, 1)):
                        ignores_input = math.isclose(float(run().detach()), losses[-1], rel_tol=SAME_LOSS)
                on_step()
        except TRAINING_ERRORS as failure:
            error = repr(failure)
    return Curve((*losses, *[math.nan] * (setting.steps - len(losses))), error, ignores_input)


def _is_finite(gradient: Tensor) -> bool:
    return bool(gradient.sum(dtype=torch.promote_types(gradient.dtype, torch.float32)).isfinite())


def has_learnt(preflight: Preflight, last_layer: str, loss: float) -> bool:
    """Whether the model already fits its targets: its loss rises when each sample gets another one's output."""
    losses = []
    for shift in SHIFTS:
        with preflight.sandbox() as run, _changing_output(preflight, last_layer, partial(_roll, shift)):
            losses.append(float(run().detach()))
    return min(losses) > loss + LEARNT_MARGIN * abs(loss)


def _changing_output(
    preflight: Preflight, layer: str | None, change: Callable[[Tensor], Tensor]
) -> AbstractContextManager[Any]:
    if layer is None:
        return nullcontext()
    module = preflight.model_index.modules[layer].module
    return module.register_forward_hook(lambda _, __, output: compat.tree_map_only(Tensor, change, output))


def _roll(shift: int, output: Tensor) -> Tensor:
    axis = next((axis for axis, size in enumerate(output.shape) if size > 1), None)
    return output if axis is None else output.roll(1 + (shift - 1) % (output.shape[axis] - 1), axis)


def _hold_out(output: Tensor) -> Tensor:
    if not output.dim():
        return output
    is_held_out = torch.arange(1, len(output) + 1, device=output.device) % HOLD_OUT_EVERY == 0
    return output.detach().where(is_held_out.view(-1, *[1] * (output.dim() - 1)), output)


def like_the_users(model: nn.Module, optimizers: Sequence[Optimizer]) -> MakeOptimizers | None:
    """New optimizers with the same classes and settings. None unless they are torch's own and hold the model."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    recipes = []
    for optimizer in optimizers:
        kind = type(optimizer)
        if not kind.__module__.startswith("torch.optim.") or kind is torch.optim.LBFGS:
            return None
        groups = [(_settings(g), [names[id(p)] for p in g["params"] if id(p) in names]) for g in optimizer.param_groups]
        if groups := [(settings, held) for settings, held in groups if held]:
            recipes.append((kind, groups))

    def make(copy: nn.Module) -> list[Optimizer]:
        own = dict(copy.named_parameters())
        return [
            kind([{**settings, "params": [own[name] for name in held]} for settings, held in groups])  # type: ignore[call-arg]
            for kind, groups in recipes
        ]

    return make if recipes else None


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """A scheduler may hold the rate at zero for now, so the one that it warms up to is taken."""
    settings = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    rate = max(float(settings.get(key, 0.0)) for key in ("lr", "initial_lr", "max_lr"))
    return {**settings, "lr": rate}


def plain_adam(graph: Graph) -> MakeOptimizers:
    width = median([weight.fan_in for weight in graph.weights.values() if weight.role in MATRIX_ROLES] or [1])
    rate = ADAM_RATE * min(WIDEST_AT_THAT_RATE / width, 1.0)

    def make(copy: nn.Module) -> list[Optimizer]:
        parameters = [parameter for parameter in copy.parameters() if parameter.requires_grad]
        is_half = any(parameter.dtype is torch.float16 for parameter in parameters)
        return [torch.optim.Adam(parameters, rate, eps=HALF_PRECISION_EPS if is_half else 1e-8)]

    return make
