"""Build a model of one size, train it for a few steps, and measure its activations and updates."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.optim import Optimizer

from initwatch.analysis.graph import Graph
from initwatch.capture.loop.optimizers import as_optimizers
from initwatch.capture.model.index import ModelIndex, ModuleInfo
from initwatch.capture.replay.sandbox import forked_randomness, seed_generators
from initwatch.capture.tensors import main_tensor
from initwatch.preflight import Preflight


@dataclass(frozen=True)
class Sample:
    """One model of one size. It holds no tensor, so only one model is in memory at a time."""

    graph: Graph
    kinds: dict[str, str]
    """Each layer's class, in execution order."""
    activations: dict[str, float | None]
    updates: dict[str, float]
    rates: dict[str, float]
    """The learning rate of each parameter that an optimizer holds."""
    optimizers: list[tuple[type[Optimizer], list[dict[str, Any]]]]
    """Each one's class, and its groups' settings."""


def sample(
    build: Callable[[], nn.Module],
    run: Callable[[nn.Module], Any],
    make_optimizer: Callable[[nn.Module], Any],
    steps: int,
    seed: int,
) -> Sample:
    with ExitStack() as stack:
        stack.enter_context(forked_randomness(nn.Module()))
        torch.default_generator.manual_seed(seed)
        if not isinstance(model := build(), nn.Module):
            raise TypeError(f"build must return a torch.nn.Module, not {type(model).__name__}")
        stack.enter_context(forked_randomness(model))
        seed_generators(model, seed)  # so that every size gets the same batches, if they are drawn at random

        preflight = Preflight(model, partial(run, model), None, None, None, None)
        record = preflight.measure()
        if record.dataflow is None or record.loss is None:
            raise ValueError(" ".join(record.unseen) or "run must return the loss, as a tensor with one value")
        if not (optimizers := as_optimizers(make_optimizer(model))):
            raise TypeError("optimizer must return the model's optimizer, not None")
        names = {id(t): name for name, _, t in preflight.model_index.named_tensors() if name in record.dataflow.weights}
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        rates = {names.get(id(p), ""): float(group.get("lr") or 0) for group in groups for p in group["params"]}
        settings = [
            (type(o), [{k: v for k, v in g.items() if k != "params"} for g in o.param_groups]) for o in optimizers
        ]

        start = [parameter.detach().clone() for parameter in model.parameters()]
        with torch.enable_grad():
            for _ in range(steps):
                model.zero_grad()
                result = run(model)
                (result if isinstance(result, Tensor) else result["loss"]).backward()
                for optimizer in optimizers:
                    optimizer.step()
        seed_generators(model, seed)
        updates = _updates(preflight.model_index, partial(run, model), start)
    kinds = {name: stats.kind for name, stats in record.layers.items()}
    activations = {name: stats.activation_std for name, stats in record.layers.items()}
    return Sample(Graph(record.dataflow), kinds, activations, updates, rates, settings)


def _updates(model_index: ModelIndex, run: Callable[[], Any], start: list[Tensor]) -> dict[str, float]:
    """Run the model with its first weights, and each layer again with its trained ones on the same input.

    The input is the one from the start, so that no layer is blamed for the updates of those before it.
    """
    trained = {}
    for parameter, first in zip(model_index.model.parameters(), start, strict=True):
        trained[id(parameter)], parameter.data = parameter.data, first
    squares: dict[str, list[float]] = {}
    is_inside = False

    def compare(info: ModuleInfo, module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal is_inside
        if is_inside:
            return
        is_inside = True
        weights = {
            name[len(info.name) :].lstrip("."): trained[id(weight)]
            for (*_, name), weight in zip(info.weight_slots, info.weights(), strict=True)
        }
        outputs = []
        for swapped in ({}, weights):
            with forked_randomness(module), torch.no_grad():
                outputs.append(main_tensor(functional_call(module, swapped, args, kwargs)))
        is_inside = False
        if outputs[0] is not None and outputs[1] is not None and outputs[0].shape == outputs[1].shape:
            squares.setdefault(info.name, []).append(float((outputs[1] - outputs[0]).float().square().mean()))

    for info in model_index.modules.values():
        if any(weight.requires_grad for weight in info.weights()):
            info.module.register_forward_pre_hook(partial(compare, info), with_kwargs=True, prepend=True)
    run()
    return {name: (sum(calls) / len(calls)) ** 0.5 for name, calls in squares.items()}
