"""Tells the model's own tensors, and those computed from them alone, and notes how a pass uses each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from initwatch.capture.model.index import ModelIndex
from initwatch.capture.stats.reducer import StatReducer
from initwatch.capture.tensors import is_readable, is_sharded, local_values
from initwatch.capture.trace import operations, weights
from initwatch.capture.trace.nodes import Draft
from initwatch.capture.trace.operations import Operation, Use
from initwatch.capture.trace.values import TensorTable
from initwatch.capture.trace.weights import Derived, Stored
from initwatch.dataflow import MATRIX_ROLES, Place, Weight

LINEAR_STEPS = operations.PRODUCTS | operations.QUOTIENTS
FRUITLESS_SEARCHES = 16
"""After so many parameters that turned out not to be the model's, no search of the model is made for others."""


class WeightUses:
    def __init__(self, model_index: ModelIndex, reducer: StatReducer) -> None:
        self.cuts: TensorTable[Place] = TensorTable()
        """Tensors that come from a trainable weight and have lost its gradient, with where they lost it."""
        self._model_index, self._reducer = model_index, reducer
        self._derived: TensorTable[Derived] = TensorTable()
        self._foreign: TensorTable[bool] = TensorTable()
        self._searches_left = FRUITLESS_SEARCHES
        self._stored: dict[str, Stored] = {}
        self._weights: dict[str, Weight] = {}
        self._learn_names()

    def get(self, value: Any) -> Derived | None:
        derived = self._derived.get(value)
        if derived is None and isinstance(value, nn.Parameter) and self._searches_left and not self._foreign.get(value):
            self._learn_names()  # it may be newly made by a lazy module, or newly gathered by FSDP
            if (derived := self._derived.get(value)) is None:
                self._foreign.put(value, True)
                self._searches_left -= not (is_lazy(value) or is_sharded(value))
        return derived

    def is_weight(self, value: Any) -> bool:
        return self.get(value) is not None

    def is_learnt(self, value: Any) -> bool:
        derived = self.get(value)
        return derived is not None and any(isinstance(stored.tensor, nn.Parameter) for stored in derived.sources)

    def derive(self, op: Operation, operands: list[Tensor], outputs: list[Tensor], place: Callable[[], Place]) -> None:
        """Note the results of an operation that has no signal among its operands."""
        own = [(tensor, derived) for tensor in operands if (derived := self.get(tensor)) is not None]
        if not own:
            return
        parents = [derived for _, derived in own]
        sources = tuple({stored.name: stored for parent in parents for stored in parent.sources}.values())
        parameters = [parent for parent in parents if any(isinstance(s.tensor, nn.Parameter) for s in parent.sources)]
        if op.name in operations.VIEWS:
            derived = parents[0]
        elif op.name == "weight_norm" and len(sources) == 2:
            derived = Derived(sources, is_view=False, is_linear=False, magnitude=sources[1])
        else:
            is_linear = op.name in LINEAR_STEPS and len(parameters) == 1 and parameters[0].is_linear
            negates = op.name in ("neg", "rsub") or (op.constant or 0) < 0
            derived = Derived(sources, False, is_linear, is_negated=negates != (parameters or parents)[0].is_negated)
        for output in outputs:
            if not (output is operands[0] and self._derived.get(output)) and output.is_floating_point():
                self._derived.put(output, derived)
                if not output.requires_grad:
                    is_lost_here = any(tensor.requires_grad for tensor, _ in own)
                    if cut := place() if is_lost_here else self.cut_among(operands):
                        self.cuts.put(output, cut)

    def cut_among(self, operands: Iterable[Tensor]) -> Place | None:
        return next(filter(None, map(self.cuts.get, operands)), None)

    def use(self, uses: Sequence[Use], operands: Sequence[Tensor] = ()) -> list[str]:
        """Measure the weights behind `uses` and the other `operands`, and return their names."""
        described = {id(use.tensor) for use in uses}
        names = []
        for use in (*uses, *(Use(tensor, "other") for tensor in operands if id(tensor) not in described)):
            if (derived := self.get(use.tensor)) is None:
                continue
            parameters = [stored for stored in derived.sources if isinstance(stored.tensor, nn.Parameter)]
            main = (parameters or derived.sources)[0] if len(parameters) < 2 or derived.magnitude else None
            for stored in derived.sources:
                names.append(stored.name)
                known = self._weights.get(stored.name)
                if known is None or (known.role == "other" and stored is main and use.role != "other"):
                    own_use = use if stored is main else Use(use.tensor, "other")
                    own_derived = derived if stored is main else Derived((stored,), is_view=False, is_linear=False)
                    self._weights[stored.name] = weights.measure(self._reducer, stored, own_use, own_derived)
        return names

    def adopt_gains(self, draft: Draft) -> None:
        """Parameters that act on a hand-written layer's result play the same parts as a built-in layer's."""
        if len(draft.inputs) != 1 or draft.inputs[0].layer != draft.layer:
            return
        above = draft.inputs[0]
        has_gain = any(self._weights[name].role == "gain" for name in above.weights)
        has_matrix = any(self._weights[name].role in MATRIX_ROLES for name in above.weights)
        for name in draft.weights:
            weight = self._weights[name]
            if weight.role == "scale" and above.kind == "norm" and not has_gain:
                self._weights[name] = replace(weight, role="gain")
            elif weight.role == "shift" and len(weight.shape) == 1 and (has_gain or has_matrix):
                self._weights[name] = replace(weight, role="bias")

    def finish(self, drafts: Iterable[Draft]) -> dict[str, Weight]:
        """Call after the backward pass, while the weights still hold their gradients."""
        used = {name for draft in drafts for name in draft.weights}
        facts = {name: weight for name, weight in self._weights.items() if name in used}
        for name, weight in facts.items():
            if weight.is_zero and (gradient := self._stored[name].tensor.grad) is not None:
                facts[name] = replace(weight, has_gradient=bool(local_values(gradient).any()))
        if len(facts) < len(self._stored):
            facts |= weights.idle_siblings(self._reducer, facts, self._stored.values())
        return facts

    def _learn_names(self) -> None:
        for name, info, tensor in self._model_index.named_tensors():
            if self._derived.get(tensor) or is_lazy(tensor) or is_sharded(tensor) or not is_readable(tensor):
                continue
            self._stored[name] = Stored(name, info, tensor)
            self._derived.put(tensor, Derived((self._stored[name],)))
