"""Follows a forward pass operation by operation, to learn what feeds what."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from initwatch.capture import compat
from initwatch.capture.autograd_graph import on_gradient
from initwatch.capture.guard import Guard
from initwatch.capture.model.index import ModelIndex, ModuleInfo
from initwatch.capture.source import user_line
from initwatch.capture.stats.logits import LogitSample
from initwatch.capture.stats.readings import Listen
from initwatch.capture.stats.reducer import StatReducer
from initwatch.capture.tensors import is_readable, tensors_in
from initwatch.capture.trace import axes, fused, operations, spans
from initwatch.capture.trace.comparisons import Comparisons
from initwatch.capture.trace.cuts import Cuts
from initwatch.capture.trace.nodes import Draft
from initwatch.capture.trace.operations import Operation, Use, is_plain
from initwatch.capture.trace.values import Value, Values
from initwatch.capture.trace.weight_uses import WeightUses
from initwatch.dataflow import Dataflow, Kind, Layout, Place, is_weighted
from initwatch.records import Logits

MEASURED_FIRST_LAYERS = 8
"""A hand-written recurrence has a first layer at every time step."""


class Tracer(TorchFunctionMode):
    """A function mode that builds a `Dataflow`. Outside the model it takes only what comes from the weights."""

    def __init__(self, model_index: ModelIndex, reducer: StatReducer, guard: Guard) -> None:
        super().__init__()
        self.listen: Listen
        self._model_index, self._reducer, self._guard = model_index, reducer, guard
        self._values = Values(reducer, guard, lambda: self.listen)
        self._weights = WeightUses(model_index, reducer)
        self._comparisons = Comparisons(self._values, guard)
        self._cuts = Cuts(self._values, self._weights)
        self._stack: list[ModuleInfo] = []
        self._logits: LogitSample | None = None
        self._dropouts: list[tuple[Place, float]] = []
        self._roots: dict[int, Layout] = {}
        self._first_layers = 0

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self._guard.is_open:
            return func(*args, **kwargs)
        name, in_place = operations.identify(getattr(func, "__name__", ""))
        if name in operations.IGNORED:
            return func(*args, **kwargs)
        before = self._values.known.get(args[0]) if args else None
        if name in operations.KEEP_STATISTICS or (in_place and args and before is None):
            self._guarded(self._measure_before_writing, Operation(name, args, kwargs))
        result = func(*args, **kwargs)
        if name in operations.ESCAPES and before is not None:
            self._guarded(self._cuts.note_escape, Place(name, self._layer, user_line()), before.draft, args[0], result)
        elif outputs := [args[0]] if name == "setitem" else tensors_in(result):
            op = Operation(name, args, kwargs, func, torch.is_grad_enabled(), compat.inside_custom_function())
            self._guarded(self._observe, op, outputs, before)
        return result

    def enter(self, info: ModuleInfo, arguments: Any) -> None:
        if not self._stack:
            for tensor in tensors_in(arguments):
                if self._find(tensor) is None and not self._weights.is_weight(tensor):
                    self._add_input(tensor)
        self._stack.append(info)

    def leave(self, arguments: Any, output: Any) -> None:
        """Where the inside could not be followed, link the module's output to its input as one step."""
        info = self._stack[-1]
        lost = [t for t in tensors_in(output) if not (self._find(t) or self._weights.is_weight(t)) and is_readable(t)]
        if lost and (inputs := self._signals(tensors_in(arguments))):
            weighted = next(info.module.parameters(), None) is not None
            draft = self._add("opaque" if weighted else "other", type(info.module).__name__, inputs.values())
            draft.differentiable = lost[0].requires_grad
            self._values.attach(draft, lost[:1])
            for tensor in lost:
                self._values.remember(tensor, draft)
        self.abandon()

    def abandon(self) -> None:
        self._stack.pop()

    def take_roots(self, roots: Iterable[Tensor]) -> None:
        """Call as the backward pass starts, with the tensors that it starts from."""
        self._guarded(self._take_roots, roots)

    def finish(self, gradient_scale: float) -> Dataflow:
        """Call after the backward pass, while the weights hold their gradients.

        Gradients that did not come through `listen` are `gradient_scale` times too large.
        """
        drafts = self._values.drafts
        self._comparisons.finish()
        nodes = tuple(draft.finish(gradient_scale) for draft in drafts)
        selected = frozenset(info.name for info in self._model_index.selected)
        return Dataflow(nodes, self._weights.finish(drafts), selected, self._roots, tuple(self._dropouts))

    def logits(self) -> Logits | None:
        """Of the last cross-entropy that was traced."""
        return self._logits.measure(self._reducer)() if self._logits else None

    def _guarded(self, function: Callable[..., object], *args: Any) -> None:
        try:
            with compat.unobserved():
                function(*args)
        except Exception as error:
            self._guard.fail(error)

    def _observe(self, op: Operation, outputs: list[Tensor], before: Value | None) -> None:
        if not all(map(is_plain, outputs)) or any(map(is_lazy, outputs)):
            return
        if before is not None and outputs[0] is op.args[0]:  # this change in place is one that we saw
            self._values.remember(outputs[0], before.draft, before.layout, before.is_mask)
        operands = tensors_in((op.args, op.kwargs))
        if self._stack and (share := operations.dropped_share(op)):
            self._dropouts.append((self._place(op), share))
        if op.name == "broadcast_tensors":
            for operand, output in zip(operands, outputs, strict=True):
                self._follows_view(op, operand, [output])
            return
        if op.name in operations.VIEWS and operands and not self._is_lookup(op):
            if self._follows_view(op, operands[0], outputs):
                return
            operands = operands[:1]
        signals = self._signals(operands)
        if not (self._stack or any(draft.is_learnt for draft in signals.values()) or self._trains(op, operands)):
            self._cuts.note_return(op, outputs[0])
            return
        operations.describe(op, self._weights.is_weight, self._weights.is_learnt)
        if self._is_lookup(op):
            op.kind, op.uses = "embedding", [Use(op.args[0], "embedding", 1, op.args[0].shape[-1])]
        signals = signals or self._first_signal(op, operands)
        if not signals and op.kind != "embedding":
            self._cuts.note_return(op, outputs[0])
            self._weights.derive(op, operands, outputs, lambda: self._place(op))
            if self._stack:
                self._cuts.note_made(op, outputs[0])
        elif op.name == "multi_head_attention_forward":
            self._multi_head_attention(op, signals, operands, outputs)
        elif outputs[0].dtype is not torch.bool or any(draft.differentiable for draft in signals.values()):
            self._add_operation(op, signals, operands, outputs)

    def _follows_view(self, op: Operation, operand: Tensor, outputs: list[Tensor]) -> bool:
        """Let the results stand for the operand's node, unless the function is worth a node of its own."""
        value = self._find(operand)
        if value is None:
            return False
        if value.draft.differentiable and not (outputs[0].requires_grad or op.in_custom_function):
            op.name = self._place(op).operation
            return False
        if op.name == "getitem" and value.draft.operation in operations.OVER_CLASSES and tensors_in(op.args[1]):
            op.name = "index"
            return False
        layout = self._values.layout_of(operand) if is_plain(operand) else None
        for output in outputs:
            own = None if layout is None else axes.of_view(op.name, operand, layout, output, lambda: self._place(op))
            self._values.remember(output, value.draft, own, value.is_mask)
        return True

    def _add_operation(
        self, op: Operation, signals: dict[Tensor, Draft], operands: list[Tensor], outputs: list[Tensor]
    ) -> None:
        result, values = outputs[0], self._values
        inputs = [signals[tensor] for tensor in operands if tensor in signals] or list(signals.values())
        if op.kind == "sum" and not result.dim() and (number := self._cuts.returned_as_number(op)):
            inputs.append(number)
        is_real = result.is_floating_point() or result.is_complex()
        draft = self._add(op.kind if is_real else "other", op.name, inputs)
        self._cuts.note_gradient(draft, op, [tensor for tensor in operands if tensor not in signals], result)
        has_axes = bool(signals) and all(map(is_plain, operands))
        layout = axes.of_result(op, list(signals), values.layout_of, result) if has_axes else axes.unknown(result.shape)
        if is_real:
            draft.weights = self._weights.use(op.uses, operands)
            draft.refine(op, result, self._reducer, self._guard)
            self._weights.adopt_gains(draft)
            if has_axes:
                self._note_shapes(draft, op, signals, result)
            values.attach(draft, outputs if op.kind == "recurrent" else outputs[:1], operands)
        values.remember(result, draft, layout, result.dtype is torch.bool)
        for output in outputs[1:]:
            own = draft
            if draft.differentiable and not output.is_floating_point():
                own = self._add("other", f"the index that {op.name} returns", [draft])
                own.is_cut, own.differentiable = True, False
            values.remember(output, own, axes.of_last_state(op, layout, output.shape))
        if op.name in ("cross_entropy", "log_softmax") and operands[0].requires_grad and operands[0].dim() > 1:
            self._logits = LogitSample(operands[0])
            on_gradient(self._guard, operands[0], LogitSample.take_gradient, self._logits, operands)

    def _note_shapes(self, draft: Draft, op: Operation, signals: dict[Tensor, Draft], result: Tensor) -> None:
        if op.kind == "sum":
            draft.span = spans.of_positions(op, self._values.layout_of)
        elif op.name in spans.SPANNING and (op.name != "sum" or draft.inputs[0].operation == "exp"):
            draft.span = spans.of_operation(op, self._values.layout_of, result)
        self._comparisons.note(op, draft, result)
        is_first = op.kind in ("dense", "recurrent") and not draft.inputs[0].is_learnt
        if is_first and self._first_layers < MEASURED_FIRST_LAYERS:
            self._first_layers += 1
            draft.measure_features(next(iter(signals)))

    def _trains(self, op: Operation, operands: list[Tensor]) -> bool:
        return op.tracks_gradient and any(map(self._weights.is_learnt, operands))

    def _first_signal(self, op: Operation, operands: list[Tensor]) -> dict[Tensor, Draft]:
        """For a layer with no known signal: values that have come back into torch, or a new input."""
        if op.kind in ("dense", "recurrent") and not self._weights.is_weight(operands[0]):
            if draft := self._cuts.rewrapped(operands[0], self._layer):
                self._values.remember(operands[0], draft)
            return {operands[0]: draft or self._add_input(operands[0])}
        if op.kind == "embedding" and not self._values.drafts:  # the ids came in an object of the user's own
            return {ids: self._add_input(ids) for ids in operands if not ids.is_floating_point()}
        return {}

    def _take_roots(self, roots: Iterable[Tensor]) -> None:
        pending = []
        for root in filter(is_plain, roots):
            value = self._find(root)
            draft = value.draft if value else self._cuts.returned()
            if draft is not None:
                self._roots[draft.index] = self._values.layout_of(root)
                pending.append(draft)
        in_loss = set(pending)
        for draft in pending:
            above = [] if is_weighted(draft.kind, draft.operation) else draft.inputs
            pending += set(above) - in_loss
            in_loss.update(above)
        self._comparisons.measure(in_loss)

    def _measure_before_writing(self, op: Operation) -> None:
        """A buffer is judged as the start left it. A bad batch or a large activation is about to spoil it."""
        operands = tensors_in((op.args, op.kwargs))
        if any(map(self._weights.is_weight, operands)) and self._signals(operands):
            operations.describe(op, self._weights.is_weight, self._weights.is_learnt)
            self._weights.use(op.uses, operands)

    def _is_lookup(self, op: Operation) -> bool:
        """`table[ids]`: an embedding written by hand."""
        if op.name != "getitem" or not self._weights.is_weight(op.args[0]) or op.args[0].dim() != 2:
            return False
        return isinstance(op.args[1], Tensor) and op.args[1].dim() > 0 and self._find(op.args[1]) is not None

    def _multi_head_attention(
        self, op: Operation, signals: dict[Tensor, Draft], operands: list[Tensor], outputs: list[Tensor]
    ) -> None:
        """Torch runs it as one function, so its projections are rebuilt from the arguments."""
        packed, bias = op.argument(5, "in_proj_weight"), Use(op.argument(6, "in_proj_bias"), "bias")
        samples, projections = fused.multi_head_projections(op), []
        for letter, source, sample in zip("qkv", op.args, samples, strict=False):
            weight = op.kwargs[f"{letter}_proj_weight"] if packed is None else packed
            projection = self._add("dense", "linear", [signals[source]] if source in signals else [])
            projection.weights = self._weights.use([operations.matrix_use(weight, 1 if packed is None else 3), bias])
            self._cuts.note_gradient(projection, op, [t for t in operands if t not in signals], outputs[0])
            self._values.attach(projection, [sample])
            projections.append(projection)
        attention = self._add("attention", op.name, projections)
        attention.take_peak(fused.attention_peak(samples[0], samples[1]), self._reducer)
        attention.span = spans.of_operation(op, self._values.layout_of, outputs[0])
        last = self._add("dense", "linear", [attention])
        matrix = operations.matrix_use(op.argument(11, "out_proj_weight"))
        last.weights = self._weights.use([matrix, Use(op.argument(12, "out_proj_bias"), "bias")])
        attention.tracks_gradient = last.tracks_gradient = op.tracks_gradient
        self._values.attach(last, outputs[:1])
        self._values.remember(outputs[0], last, self._values.layout_of(op.args[0]))

    @property
    def _layer(self) -> str | None:
        return self._stack[-1].name if self._stack else None

    def _place(self, op: Operation) -> Place:
        """`Tensor.data` arrives as the `__get__` of a property."""
        name = getattr(op.function.__self__, "__name__", op.name) if op.name == "get" else op.name
        return Place(name, self._layer, user_line())

    def _add(self, kind: Kind, name: str, inputs: Iterable[Draft]) -> Draft:
        return self._values.add(kind, name, self._layer, list(inputs), user_line())

    def _add_input(self, tensor: Tensor) -> Draft:
        draft = self._add("input", "input", [])
        self._values.attach(draft, [tensor])
        self._values.remember(tensor, draft, None if tensor.is_nested else axes.of_input(draft.index, tensor.shape))
        self._comparisons.note_input(draft, tensor)
        return draft

    def _find(self, tensor: Tensor) -> Value | None:
        if self._values.known.get(tensor) is None and (tensor.is_leaf or self._weights.is_weight(tensor)):
            return None
        return self._values.find(tensor, self._layer)

    def _signals(self, tensors: list[Tensor]) -> dict[Tensor, Draft]:
        """Those that depend on the data. A mask counts only where there is nothing else."""
        found = [(tensor, value) for tensor in tensors if (value := self._find(tensor)) is not None]
        return {t: value.draft for t, value in found if not value.is_mask} or {t: value.draft for t, value in found}
