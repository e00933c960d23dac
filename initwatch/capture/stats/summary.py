"""Turn a step's passes into sums, and sums into a record."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from initwatch.capture import compat
from initwatch.capture.model.index import ModelIndex
from initwatch.capture.stats.layer_sums import LayerSums, statistics
from initwatch.capture.stats.readings import Reading, StepReadings, histogram_samples
from initwatch.capture.stats.reducer import Number, StatReducer, read_sum
from initwatch.capture.tensors import is_sharded, replicas
from initwatch.dataflow import RECTIFIERS, SQUASHERS, Dataflow
from initwatch.records import StepRecord

if TYPE_CHECKING:
    from initwatch.capture.loop.backward_pass import BackwardPass

UNREAD = (
    "The output of layer {} could not be read, so the model is not fully checked. "
    "That is so inside torch.vmap, and for nested and sparse tensors."
)


@dataclass
class Summary:
    """A record whose layers are still sums, so that passes and ranks can be added together."""

    record: StepRecord
    layer_sums: dict[str, LayerSums] = field(default_factory=dict)
    blocks: frozenset[str] = frozenset()
    """Those in `layer_sums` that are repeated blocks, and not layers."""
    last: str | None = None
    gradient_squares: float | None = None
    sharded: bool = False
    replicas: int = 1
    """How many ranks hold each shard."""
    samples: dict[str, Any] = field(default_factory=dict)
    """For histograms."""
    reached: set[int] = field(default_factory=set)
    """The ids of the tensors whose copies got a gradient in a replay."""

    def take_weight_gradients(
        self, model_index: ModelIndex, by_id: Mapping[int, Number], *, are_stored: bool = True
    ) -> None:
        """If no layer was measured, those with a gradient stand for the layers that ran.

        `autograd.grad` stores none in `.grad`, so only a layer's output then shows that a gradient has reached it.
        """
        if not self.layer_sums:
            trained = (info for info in model_index.weighted if any(id(w) in by_id for w in info.weights()))
            self.layer_sums = {info.name: LayerSums(type(info.module).__name__) for info in trained}
        without_gradient = []
        for name, sums in self.layer_sums.items():
            if not (info := model_index.modules[name]).slots:
                continue
            weights = info.weights()
            numbers = [by_id[key] for key in map(id, weights) if key in by_id]
            sums.weight_gradient_squares = read_sum(numbers) if numbers else None
            if numbers and is_sharded(weights[0]):
                self.sharded, self.replicas = True, replicas(weights[0])
            # A hook may have used the gradient, and cleared it, during the backward pass.
            elif not numbers and any(w.requires_grad and not compat.accumulation_hooks(w) for w in weights):
                without_gradient += [name] * (are_stored or sums.gradient_squares is None)
        self.gradient_squares = read_sum(by_id.values()) if by_id else None
        if without_gradient or self.record.without_gradient:
            self.record = replace(self.record, without_gradient=tuple(without_gradient))

    def add_layers(self, other: Summary) -> None:
        """Of a later pass, or of another rank."""
        self.blocks |= other.blocks
        for name, sums in other.layer_sums.items():
            if self.layer_sums.setdefault(name, sums) is not sums:
                self.layer_sums[name].add(sums, sharded=self.sharded)

    def finish(self) -> StepRecord:
        norm = None if self.gradient_squares is None else math.sqrt(self.gradient_squares)
        layers = statistics(self.layer_sums, self.last)
        blocks = {name: layers.pop(name) for name in list(layers) if name in self.blocks}
        return replace(self.record, layers=layers, blocks=blocks, grad_norm=norm)

    def is_finite(self) -> bool:
        return all(value is None or math.isfinite(value) for value in (self.gradient_squares, self.record.loss))


def summarise(
    record: StepRecord, model_index: ModelIndex, reducer: StatReducer, passes: Sequence[BackwardPass]
) -> Summary:
    calls = sorted({call for backward in passes for call in backward.calls}, key=lambda call: call.order)
    readings = [r for call in calls for r in call.readings] + [r for backward in passes for r in backward.recomputed]
    readings = [reading for reading in readings if reading.layer in model_index.modules]  # it may have been removed
    by_layer = StepReadings(model_index, reducer, readings)
    outputs = [call.logits for call in calls if call.logits is not None]
    logits = [sample.measure(reducer) for sample in outputs[:2]]
    directions = outputs[-1].direction_spread(reducer) if outputs else lambda: None
    summary = Summary(
        record, by_layer.layer_sums(), last=by_layer.last, samples=histogram_samples(model_index, readings)
    )
    summary.blocks = frozenset(name for name in summary.layer_sums if not model_index.modules[name].is_layer)
    unread = next((reading.layer for reading in readings if reading.is_unread), None)
    summary.record = replace(
        record,
        logits=next(filter(None, (fetch() for fetch in logits)), None),
        direction_spread=directions(),
        attention={name: score for call in calls if call.probe for name, score in call.probe.largest_scores().items()},
        unseen=() if unread is None else (UNREAD.format(unread or "(model)"),),
    )
    return summary


def add_dataflow(summary: Summary, model_index: ModelIndex, traced: BackwardPass) -> None:
    """Call before the weights change."""
    if (tracer := traced.tracer) is not None:
        dataflow = _with_recomputed_gradients(tracer.finish(traced.scale), traced.recomputed)
        _learn_activations(model_index, dataflow, summary.layer_sums)
        summary.record = replace(summary.record, dataflow=dataflow, logits=tracer.logits() or summary.record.logits)


def _with_recomputed_gradients(dataflow: Dataflow, recomputed: Sequence[Reading]) -> Dataflow:
    """The tracer sees no gradient inside a reentrant checkpoint. A layer of one operation got it in the second run."""
    gradients = {reading.layer: reading.gradients for reading in recomputed if reading.gradients}
    if not gradients:
        return dataflow
    operations, nodes = Counter(node.layer for node in dataflow.nodes), list(dataflow.nodes)
    for node in dataflow.nodes:
        if node.grad_norm is None and node.layer in gradients and operations[node.layer] == 1:
            squares = read_sum(gradients[node.layer])
            nodes[node.index] = replace(node, grad_norm=squares and math.sqrt(squares))
    return replace(dataflow, nodes=tuple(nodes))


def _learn_activations(model_index: ModelIndex, dataflow: Dataflow, layer_sums: Mapping[str, LayerSums]) -> None:
    """Have each layer that ends in, or feeds, a functional activation report that activation's units from now on."""
    final_nodes = {node.layer: node for node in dataflow.nodes}
    for node in dataflow.nodes:
        if node.operation not in {*RECTIFIERS, *SQUASHERS} or not node.inputs:
            continue
        owner, source = model_index.modules.get(node.layer or ""), dataflow.nodes[node.inputs[0]]
        if owner is not None and node.layer is not None and final_nodes[node.layer] is node and owner.is_layer:
            info = owner
            info.activation = node.operation
        elif source.layer is not None and source.layer != node.layer and final_nodes[source.layer] is source:
            info = model_index.modules[source.layer]
            info.feeds = node.operation
        else:
            continue
        info.channels_first = node.channels_first
        if (sums := layer_sums.get(info.name)) is not None:
            sums.dead = node.dead if node.dead is not None else sums.dead
            if node.saturated is not None and sums.saturated is None:
                sums.saturated = node.saturated * sums.size
