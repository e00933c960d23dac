"""Follow a forward pass operation by operation, to learn what feeds what."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from initwatch.capture import compat
from initwatch.capture.autograd_graph import node_of, on_gradient
from initwatch.capture.guard import Guard
from initwatch.capture.model.index import ModelIndex, ModuleInfo
from initwatch.capture.stats.logits import LogitSample
from initwatch.capture.stats.readings import Listen
from initwatch.capture.stats.reducer import StatReducer
from initwatch.capture.tensors import is_readable, is_sharded, local_values, tensors_in
from initwatch.capture.trace import fused, operations, weights
from initwatch.capture.trace.nodes import Draft
from initwatch.capture.trace.operations import Operation, Use
from initwatch.capture.trace.weights import Derived, Stored
from initwatch.dataflow import MATRIX_ROLES, Dataflow, Kind, Weight
from initwatch.records import Logits

BRIDGE_DEPTH = 40
"""How many operations between two calls into the model are recovered from the autograd graph."""
LINEAR_STEPS = operations.PRODUCTS | operations.QUOTIENTS


class Tracer(TorchFunctionMode):
    def __init__(self, model_index: ModelIndex, reducer: StatReducer, guard: Guard) -> None:
        super().__init__()
        self.listen: Listen
        self._logits: LogitSample | None = None
        self._model_index, self._reducer, self._guard = model_index, reducer, guard
        self._drafts: list[Draft] = []
        self._stack: list[ModuleInfo] = []
        self._values: WeakIdKeyDictionary = WeakIdKeyDictionary()  # tensor -> (its draft, its version then)
        self._derived: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._stored: dict[str, Stored] = {}
        self._weights: dict[str, Weight] = {}
        self._token = object()
        self._learn_names()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self._guard.is_open:
            return func(*args, **kwargs)
        name = operations.name_of(func)
        in_place = args and isinstance(args[0], Tensor) and args[0] in self._values
        before = self._values[args[0]] if in_place else None
        if name in operations.KEEP_STATISTICS or (args and operations.is_in_place(func) and not in_place):
            self._measure_before_writing(Operation(name, args, kwargs))
        result = func(*args, **kwargs)
        try:
            outputs = [args[0]] if name == "setitem" else tensors_in(result)
            if outputs and name not in operations.IGNORED and not any(map(is_lazy, outputs)):
                tracks_gradient = torch.is_grad_enabled()
                with compat.unobserved():
                    if before is not None and outputs[0] is args[0]:
                        self._remember(args[0], before[0])  # this change in place is one that we saw
                    self._observe(func, Operation(name, args, kwargs), outputs, tracks_gradient)
        except Exception as error:
            self._guard.fail(error)
        return result

    def enter(self, info: ModuleInfo, arguments: Any) -> None:
        if not self._stack:
            for tensor in tensors_in(arguments):
                if self._source(tensor) is None and self._as_weight(tensor) is None:
                    self._add("input", "input", [], [tensor])
        self._stack.append(info)

    def leave(self, arguments: Any, output: Any) -> None:
        """Where the inside could not be followed, link the module's output to its input as one step."""
        info = self._stack[-1]
        lost = [t for t in tensors_in(output) if is_readable(t) and not (self._source(t) or self._as_weight(t))]
        if lost and (inputs := self._sources(tensors_in(arguments))):
            weighted = next(info.module.parameters(), None) is not None
            self._add("opaque" if weighted else "other", type(info.module).__name__, inputs, lost)
        self.abandon()

    def abandon(self) -> None:
        self._stack.pop()

    def finish(self, gradient_scale: float) -> Dataflow:
        """Call after the backward pass, while the weights still hold their gradients.

        Gradients that did not come through `listen` are `gradient_scale` times too large.
        """
        used = {name for draft in self._drafts for name in draft.weights}
        facts = {name: weight for name, weight in self._weights.items() if name in used}
        for name, weight in facts.items():
            if weight.is_zero and (gradient := self._stored[name].tensor.grad) is not None:
                facts[name] = replace(weight, has_gradient=bool(local_values(gradient).any()))
        facts |= weights.idle_siblings(self._reducer, facts, self._stored.values())
        nodes = tuple(draft.finish(gradient_scale) for draft in self._drafts)
        return Dataflow(nodes, facts, frozenset(p.name for p in self._model_index.selected))

    def logits(self) -> Logits | None:
        """Of the last cross-entropy that the model itself computed."""
        return self._logits.measure(self._reducer)() if self._logits else None

    def _observe(self, function: Any, op: Operation, outputs: list[Tensor], tracks_gradient: bool) -> None:
        operands = tensors_in((op.args, op.kwargs))
        if op.name in operations.VIEWS and operands and not self._is_lookup(op):
            if (source := self._source(operands[0])) is not None:
                for output in outputs:
                    self._remember(output, source)
                return
            operands = operands[:1]
        operations.describe(op, self._is_weight, self._is_learnt)
        if self._is_lookup(op):
            op.kind, op.uses = "embedding", [Use(op.args[0], "embedding", 1, op.args[0].shape[-1])]
        inputs = self._sources(operands)
        if not inputs and op.kind in ("dense", "recurrent") and self._as_weight(operands[0]) is None:
            inputs = [self._add("input", "input", [], operands[:1])]
        elif not inputs and op.kind == "embedding" and not self._drafts:  # the ids came in an object of the user's own
            inputs = [self._add("input", "input", [], [t for t in operands if not t.is_floating_point()])]
        if not inputs and op.kind != "embedding":
            self._derive(op, operands, outputs)
        elif not outputs[0].is_floating_point() and not outputs[0].is_complex():
            if outputs[0].dtype is not torch.bool:  # ids stay on the path; a mask would only be a false short cut
                self._add("other", op.name, inputs, outputs)
        elif op.name == "multi_head_attention_forward":
            self._multi_head_attention(op, outputs, tracks_gradient)
        else:
            draft = self._add(op.kind, op.name, inputs, [], tracks_gradient)
            draft.weights = self._use_weights(op, operands)
            draft.refine(function, op, outputs[0], self._reducer, self._guard)
            self._adopt_gains(draft)
            self._attach(draft, outputs if op.kind == "recurrent" else outputs[:1], operands)
            for output in outputs:
                self._remember(output, draft)
            if op.name in ("cross_entropy", "log_softmax") and operands[0].requires_grad and operands[0].dim() > 1:
                self._logits = LogitSample(operands[0])
                on_gradient(self._guard, operands[0], LogitSample.take_gradient, self._logits, operands)

    def _measure_before_writing(self, op: Operation) -> None:
        """A buffer is judged as the start left it. A bad batch or a large activation is about to spoil it."""
        try:
            with compat.unobserved():
                operands = tensors_in((op.args, op.kwargs))
                if any(tensor in self._derived for tensor in operands) and self._sources(operands):
                    operations.describe(op, self._is_weight, self._is_learnt)
                    self._use_weights(op, operands)
        except Exception as error:
            self._guard.fail(error)

    def _is_weight(self, value: Any) -> bool:
        return self._as_weight(value) is not None

    def _is_learnt(self, value: Any) -> bool:
        derived = self._as_weight(value)
        return derived is not None and any(isinstance(stored.tensor, nn.Parameter) for stored in derived.sources)

    def _is_lookup(self, op: Operation) -> bool:
        """`table[ids]`: an embedding written by hand."""
        if op.name != "getitem" or self._as_weight(op.args[0]) is None or op.args[0].dim() != 2:
            return False
        return isinstance(op.args[1], Tensor) and op.args[1].dim() > 0 and self._source(op.args[1]) is not None

    def _multi_head_attention(self, op: Operation, outputs: list[Tensor], tracks_gradient: bool) -> None:
        """Torch runs it as one function, so its projections are rebuilt from the arguments."""
        packed, bias = op.argument(5, "in_proj_weight"), Use(op.argument(6, "in_proj_bias"), "bias")
        samples, projections = fused.multi_head_projections(op), []
        for letter, source, sample in zip("qkv", op.args, samples, strict=False):
            weight = op.kwargs[f"{letter}_proj_weight"] if packed is None else packed
            projection = self._add("dense", "linear", self._sources([source]), [sample], tracks_gradient)
            op.uses = [operations.matrix_use(weight, 1 if packed is None else 3), bias]
            projection.weights = self._use_weights(op, [])
            projections.append(projection)
        attention = self._add("attention", op.name, projections, [], tracks_gradient)
        attention.take_peak(fused.attention_peak(samples[0], samples[1]), self._reducer)
        op.uses = [
            operations.matrix_use(op.argument(11, "out_proj_weight")),
            Use(op.argument(12, "out_proj_bias"), "bias"),
        ]
        self._add("dense", "linear", [attention], outputs[:1], tracks_gradient).weights = self._use_weights(op, [])

    def _add(
        self, kind: Kind, name: str, inputs: list[Draft], outputs: list[Tensor], tracks_gradient: bool = True
    ) -> Draft:
        layer = self._stack[-1].name if self._stack else None
        draft = Draft(len(self._drafts), kind, name, layer, inputs, tracks_gradient)
        self._drafts.append(draft)
        self._attach(draft, outputs[:1], [])
        for output in outputs:
            self._remember(output, draft)
        return draft

    def _attach(self, draft: Draft, outputs: list[Tensor], operands: list[Tensor]) -> None:
        if outputs and is_readable(outputs[0]):
            draft.measure(outputs[0], self._reducer)
            for output in outputs:
                self._hook(draft, output, operands)

    def _hook(self, draft: Draft, output: Tensor, operands: Sequence[Tensor] = ()) -> None:
        node = node_of(output)
        if node is not None:
            draft.hooked = True
            node.metadata[self._token] = draft
            on_gradient(self._guard, output, self.listen, draft, operands)

    def _remember(self, tensor: Tensor, draft: Draft) -> None:
        if not tensor.is_inference():
            self._values[tensor] = draft, compat.version(tensor)

    def _sources(self, tensors: list[Tensor]) -> list[Draft]:
        return [source for tensor in tensors if (source := self._source(tensor)) is not None]

    def _source(self, tensor: Tensor) -> Draft | None:
        draft: Draft | None
        draft, version = self._values.get(tensor, (None, None))
        if tensor.grad_fn is None or tensor in self._derived:
            return draft
        if draft is None or version != compat.version(tensor):
            known = len(self._drafts)
            draft = self._bridge(tensor.grad_fn, BRIDGE_DEPTH) or draft
            if draft is not None:
                self._remember(tensor, draft)
                if draft.index >= known:
                    self._attach(draft, [tensor], [])
        elif not draft.hooked and draft.size == tensor.numel():
            self._hook(draft, tensor)  # made under no_grad, inside a custom function or a reentrant checkpoint
        return draft

    def _bridge(self, node: Any, depth: int) -> Draft | None:
        """Recover, from the autograd graph, operations that ran while we were not listening."""
        if node is None or not depth:
            return None
        if self._token not in node.metadata:
            inputs = [draft for above, _ in node.next_functions if (draft := self._bridge(above, depth - 1))]
            name = re.sub(r"(?<!^)(?=[A-Z])", "_", node.name().partition("Backward")[0]).lower()
            kind: Kind = "activation" if name in operations.ACTIVATIONS else "sum" if name == "add" else "other"
            worth_a_node = len(inputs) > 1 or (inputs and kind == "activation")
            node.metadata[self._token] = self._add(kind, name, inputs, []) if worth_a_node else next(iter(inputs), None)
        return node.metadata[self._token]

    def _learn_names(self) -> None:
        for name, info, tensor in self._model_index.named_tensors():
            if is_lazy(tensor) or is_sharded(tensor) or tensor in self._derived or not is_readable(tensor):
                continue
            self._stored[name] = Stored(name, info, tensor)
            self._derived[tensor] = Derived((self._stored[name],))

    def _as_weight(self, value: Any) -> Derived | None:
        if not isinstance(value, Tensor):
            return None
        if isinstance(value, nn.Parameter) and value not in self._derived:
            self._learn_names()  # it is newly made by a lazy module, or newly gathered by FSDP
            self._derived.setdefault(value, None)
        return self._derived.get(value)

    def _derive(self, op: Operation, operands: list[Tensor], outputs: list[Tensor]) -> None:
        parents = [derived for tensor in operands if (derived := self._as_weight(tensor)) is not None]
        if not parents:
            return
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
            if not (output is operands[0] and output in self._derived) and output.is_floating_point():
                self._derived[output] = derived

    def _use_weights(self, op: Operation, operands: list[Tensor]) -> list[str]:
        described = [use.tensor for use in op.uses]
        uses = op.uses + [Use(tensor, "other") for tensor in operands if not any(tensor is d for d in described)]
        names = []
        for use in uses:
            if (derived := self._as_weight(use.tensor)) is None:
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

    def _adopt_gains(self, draft: Draft) -> None:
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
