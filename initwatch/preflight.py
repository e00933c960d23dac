"""`check()`: a diagnosis from one batch, before training."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import PackedSequence

from initwatch.capture import compat, distributed
from initwatch.capture.loop import optimizers
from initwatch.capture.loop.modes import modes
from initwatch.capture.loop.schedule import Plan
from initwatch.capture.model.index import ModelIndex, Patterns
from initwatch.capture.replay.calls import Call
from initwatch.capture.replay.copier import NotCopied
from initwatch.capture.replay.measure import measure_again
from initwatch.capture.replay.origin import investigate, origin_without_replay
from initwatch.capture.replay.replay import replaying
from initwatch.capture.replay.sandbox import RandomState, Sandbox, accelerators
from initwatch.loop_facts import LoopFacts
from initwatch.records import Origin, StepRecord
from initwatch.report import Report
from initwatch.rules.engine import Engine
from initwatch.rules.options import RulesOption, as_rules

T = TypeVar("T")


def check(
    model: nn.Module,
    run: Any,
    *,
    optimizer: Any = None,
    include: Patterns = None,
    exclude: Patterns = None,
    rules: RulesOption = None,
) -> Report:
    """Diagnose a model from one forward and backward pass, leaving it and the random state as they were.

    `run` is a function of no arguments that returns the loss, or an example input: a tensor, a tuple of arguments or
    a dict of keywords. For an input, the loss is a fixed random projection of the outputs.
    """
    preflight = Preflight(model, run, optimizer, include, exclude, rules)
    return preflight.judge(preflight.measure())


class Preflight:
    """One batch that can be measured again and again."""

    def __init__(
        self,
        model: nn.Module,
        run: Any,
        optimizer: Any,
        include: Patterns,
        exclude: Patterns,
        rules: RulesOption,
        together: bool = False,
    ) -> None:
        """With `together`, every rank is making the same calls, and they all follow rank 0's measurements."""
        self.model_index = ModelIndex(model, include, exclude)
        self.rules = as_rules(rules)
        self.optimizers = optimizers.as_optimizers(optimizer)
        self._function, self._args, self._kwargs = _as_call(model, run)
        self.has_loss = self._function is not model
        self._sandbox: Sandbox | None = None
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ValueError("model has parameters on the meta device, which hold no values: call to_empty() first")
        compat.reshard(model.modules())
        if any(map(is_lazy, model.parameters())):
            self._materialise()
        # A sharded model's passes are collective in any case.
        self._together = together or self.model_index.is_sharded()

    @contextmanager
    def sandbox(self) -> Iterator[Callable[[], Any]]:
        """Inside it the model holds copies, which may be changed or trained. What it gives makes the call."""
        call = self._call()
        with replaying(self.model_index, call, in_training=False) as replay:

            def run() -> Any:
                call.random_state = RandomState(())  # each run draws on from the last
                with replay.prepared(call) as (function, args, kwargs):
                    return function(*args, **kwargs)

            self._sandbox = replay.sandbox
            try:
                yield run
            finally:
                self._sandbox = None

    def backward(self, loss: Tensor) -> None:
        """Inside `sandbox`: a backward pass that gives no gradient to tensors outside the model."""
        assert self._sandbox is not None
        self._sandbox.backward([loss])

    def agree(self, compute: Callable[[], T]) -> T:
        return distributed.agree(compute) if self._together else compute()

    def measure(self) -> StepRecord:
        return self.agree(self._measure)

    def judge(self, record: StepRecord, thresholds: Mapping[str, float] | None = None) -> Report:
        engine = Engine(self.rules, is_fresh=True, thresholds=thresholds)
        engine.judge(record)
        return Report.of(record, None, engine.findings, record.unseen, is_complete=not record.unseen)

    def _call(self) -> Call:
        return Call(self._function, self._args, self._kwargs, accelerators(self.model_index.model))

    def _measure(self) -> StepRecord:
        model_index = self.model_index
        try:
            summary = measure_again(model_index, [self._call()], Plan(detailed=True, traced=True), in_training=False)
        except NotCopied as error:
            return StepRecord(0, unseen=(f"The model was not run, to keep it from harm: {error}.",))
        if not summary.layer_sums:
            raise ValueError("run never called the model, or any of its watched layers")
        record = distributed.gathered(summary) if model_index.is_sharded() else summary.finish()
        if not summary.is_finite():
            origin = origin_without_replay([self._call()]) if model_index.is_sharded() else None
            if not model_index.is_sharded():  # the other ranks might not join a replay
                origin = investigate(model_index, [self._call()], in_training=False, backward=True)
            record = replace(record, origin=origin if origin and origin.place != "loss" else Origin("unknown"))
        in_eval_mode = [] if model_index.root.module.training else [model_index.root]
        record = replace(record, loop=LoopFacts(modes=modes(model_index.modules.values(), in_eval_mode)))
        if self.optimizers:
            facts = optimizers.facts(self.optimizers, model_index.modules.values(), summary.reached)
            record = replace(record, optimizer=facts)
        return record

    def _materialise(self) -> None:
        """Give lazy modules their weights. A sandbox leaves them out, and eval mode spares their running statistics."""
        were_training = {module: module.training for module in self.model_index.model.modules()}
        try:
            with self.sandbox() as run, torch.no_grad():
                self.model_index.model.eval()
                run()
        finally:
            for module, mode in were_training.items():
                module.training = mode


def _as_call(model: nn.Module, run: Any) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    if isinstance(run, Tensor | PackedSequence):
        return model, (run,), {}
    if isinstance(run, tuple | list):
        return model, tuple(run), {}
    if isinstance(run, Mapping):
        return model, (), dict(run)
    if not callable(run) or isinstance(run, nn.Module):
        kind = type(run).__name__
        raise TypeError(f"run must be a function that returns the loss, or an example input, not {kind}")

    def loss() -> Any:
        result = run()
        value = result.get("loss", result) if isinstance(result, Mapping) else result
        if value is None or isinstance(value, int | float):
            raise TypeError(
                f"run must return the loss as a tensor, not {value!r}: call the model, and drop any .item()"
            )
        return value

    return loss, (), {}
