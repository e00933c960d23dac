"""Turn a step's passes into sums, and sums into a record."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from initwatch.capture.loop.passes import BackwardPass
from initwatch.capture.model.index import ModelIndex, ModuleInfo
from initwatch.capture.stats.layer_sums import LayerSums, figures
from initwatch.capture.stats.readings import Reading, StepReadings, histogram_samples
from initwatch.capture.stats.reducer import Number, StatReducer, read, read_sum
from initwatch.capture.tensors import is_sharded, replicas
from initwatch.dataflow import RECTIFIERS, SQUASHERS, Dataflow
from initwatch.records import StepRecord


@dataclass
class Summary:
    """A record whose layers are still sums, so that ranks can be added together."""

    record: StepRecord
    layer_sums: dict[str, LayerSums] = field(default_factory=dict)
    last: str | None = None
    gradient_squares: float | None = None
    sharded: bool = False
    replicas: int = 1
    """How many ranks hold each shard."""
    scale_known: bool = True
    samples: dict[str, Any] = field(default_factory=dict)
    """For histograms."""
    reached: set[int] = field(default_factory=set)
    """The ids of the tensors that a trial pass gave a gradient."""

    def take_weight_gradients(self, infos: Iterable[ModuleInfo], by_id: Mapping[int, Number], scale: Number) -> None:
        factor, without_gradient = (read(scale) or 1.0) ** 2, []
        for info in infos:
            weights = info.weights()
            numbers = [by_id[id(weight)] for weight in weights if id(weight) in by_id]
            squares = read_sum(numbers) if numbers else None
            self.layer_sums[info.name].weight_gradient_squares = squares and squares / factor
            if numbers and is_sharded(weights[0]):
                self.sharded, self.replicas = True, replicas(weights[0])
            elif not numbers and any(weight.requires_grad for weight in weights):
                without_gradient.append(info.name)
        total = read_sum(by_id.values()) if by_id else None
        self.gradient_squares = total and total / factor
        self.record = replace(self.record, without_gradient=tuple(without_gradient))

    def absorb(self, later: Summary) -> None:
        """Add the passes that a later optimizer of the same step used."""
        for name, sums in later.layer_sums.items():
            if self.layer_sums.setdefault(name, sums) is not sums:
                self.layer_sums[name].add_rank(sums, sharded=False)
        self.last, self.samples = later.last or self.last, later.samples | self.samples

    def finish(self) -> StepRecord:
        known = self.gradient_squares is not None and self.scale_known
        return replace(
            self.record,
            layers=figures(self.layer_sums, self.last, absolute=self.scale_known),
            grad_norm=math.sqrt(self.gradient_squares or 0.0) if known else None,
        )

    def is_finite(self) -> bool:
        return all(value is None or math.isfinite(value) for value in (self.gradient_squares, self.record.loss))


def readings_of(segments: Sequence[BackwardPass]) -> list[Reading]:
    calls = sorted({call for segment in segments for call in segment.calls}, key=lambda call: call.order)
    return [r for call in calls for r in call.readings] + [r for segment in segments for r in segment.recomputed]


def summarise(
    record: StepRecord,
    reducer: StatReducer,
    segments: Sequence[BackwardPass],
    weight_squares: Mapping[int, Number],
    scale: Number,
) -> Summary:
    """`weight_squares` is by weight id. It and the segments' gradients are all `scale` times too large."""
    readings = readings_of(segments)
    pool = StepReadings(reducer, readings)
    samples = [call.logits for segment in segments for call in segment.calls if call.logits is not None]
    losses = [sample.measure(reducer) for sample in samples[:2]]
    summary = Summary(record, pool.layer_sums(read(scale) or 1.0), pool.last, samples=histogram_samples(readings))
    summary.take_weight_gradients(pool.readings, weight_squares, scale)
    logits = next(filter(None, (fetch() for fetch in losses)), None)
    summary.record = replace(summary.record, logits=record.logits or logits)
    return summary


def with_recomputed_gradients(dataflow: Dataflow, traced: BackwardPass, scale: Number) -> Dataflow:
    """The tracer sees no gradient inside a reentrant checkpoint. A layer of one operation got it in the second run."""
    gradients = {reading.info.name: reading.gradients for reading in traced.recomputed if reading.gradients}
    if not gradients:
        return dataflow
    operations, nodes = Counter(node.layer for node in dataflow.nodes), list(dataflow.nodes)
    for node in dataflow.nodes:
        if node.grad_norm is None and node.layer in gradients and operations[node.layer] == 1:
            squares = read_sum(gradients[node.layer])
            nodes[node.index] = replace(node, grad_norm=squares and math.sqrt(squares) / (read(scale) or 1.0))
    return replace(dataflow, nodes=tuple(nodes))


def learn_activations(model_index: ModelIndex, dataflow: Dataflow, layer_sums: Mapping[str, LayerSums]) -> None:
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
