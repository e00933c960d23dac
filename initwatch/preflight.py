"""`check()`: a diagnosis from one batch, before training."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import PackedSequence

from initwatch.capture import distributed
from initwatch.capture.loop import optimizers
from initwatch.capture.model.index import ModelIndex, Patterns
from initwatch.capture.replay.calls import Call
from initwatch.capture.replay.origin import investigate
from initwatch.capture.replay.run import run_trial
from initwatch.capture.replay.sandbox import accelerators, materialise
from initwatch.records import StepRecord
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
        self._optimizers = optimizers.as_optimizers(optimizer)
        self._function, self._args, self._kwargs = _as_call(model, run)
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ValueError("model has parameters on the meta device, which hold no values: call to_empty() first")
        if any(map(is_lazy, model.parameters())):
            materialise(self.model_index, self.call())
        self._together = (
            together or self.model_index.is_sharded()
        )  # a sharded model's passes are collective in any case

    def call(self) -> Call:
        return Call(self._function, self._args, self._kwargs, accelerators(self.model_index.model), 0)

    def agree(self, compute: Callable[[], T]) -> T:
        return distributed.agree(compute) if self._together else compute()

    def measure(self) -> StepRecord:
        return self.agree(self._measure)

    def _measure(self) -> StepRecord:
        summary = run_trial(self.model_index, [[self.call()]], StepRecord(0), trace=True)
        if not summary.layer_sums:
            raise ValueError("run never called the model, or any of its watched layers")
        record = distributed.gathered(summary) if self.model_index.is_sharded() else summary.finish()
        if not summary.is_finite():
            record = replace(record, origin=investigate(self.model_index, [self.call()], lambda _: None))
        if self._optimizers:
            facts = optimizers.facts(self._optimizers, self.model_index.modules.values(), summary.reached)
            record = replace(record, optimizer=facts)
        return record

    def judge(self, record: StepRecord, thresholds: Mapping[str, float] | None = None) -> Report:
        engine = Engine(self.rules, is_fresh=True, thresholds=thresholds)
        engine.judge(record)
        return Report(record.layers, engine.findings, record.step)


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
