"""One fully instrumented pass that leaves the model as it was: `check()`, and the replay of a compiled step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from initwatch.capture.autograd_graph import leaves
from initwatch.capture.compat import unobserved
from initwatch.capture.loop.passes import BackwardPass, Passes
from initwatch.capture.model.index import ModelIndex, ModuleInfo
from initwatch.capture.model.taps import TapSet
from initwatch.capture.replay.calls import Call, differentiable, random_gradients
from initwatch.capture.replay.links import Source, linked
from initwatch.capture.replay.sandbox import keep_gradients, sandboxed
from initwatch.capture.stats.readings import weight_gradients
from initwatch.capture.stats.reducer import Number, StatReducer, read
from initwatch.capture.stats.summary import Summary, learn_activations, summarise, with_recomputed_gradients
from initwatch.capture.trace.tracer import Tracer
from initwatch.records import StepRecord

DEAR_WEIGHT_GRADIENTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class _Collector:
    def __init__(self) -> None:
        self.segments: list[BackwardPass] = []

    def call_starts(self, info: ModuleInfo | None) -> None: ...

    def backward_starts(self) -> None: ...

    def backward_ends(self, segment: BackwardPass) -> None:
        self.segments.append(segment)

    def fail(self, error: Exception) -> None:
        raise error


def run_trial(
    model_index: ModelIndex,
    groups: Sequence[Sequence[Call]],
    record: StepRecord,
    *,
    trace: bool,
    sampled: bool = False,
    scale: Number = 1.0,
) -> Summary:
    """Make the calls again, each group with a backward pass of its own, and fill in `record`.

    Calls that kept their output gradients get those; a scalar output is the loss; any other is projected at random.
    """
    reducer, collector, taps = StatReducer(), _Collector(), TapSet(lambda: None)
    with sandboxed(model_index, copy_weights=not record.replayed), ExitStack() as stack:
        passes = Passes(model_index, reducer, collector)
        passes.measuring, passes.detailed, passes.tracing = True, record.detailed, trace
        passes.sampled = sampled
        stack.callback(taps.clear)
        for info in model_index.modules.values():
            is_spared = record.replayed and not trace and type(info.module) in DEAR_WEIGHT_GRADIENTS
            if trace or info.is_layer:
                taps.add(info.module, info, partial(_sparing_weights, passes) if is_spared else passes.on_call)
        reached: set[int] = set()
        for group in groups:
            outputs = _forward(passes, group)
            reached |= backward_from(outputs, stack, project=not record.replayed)
            passes.tracing = False
        loss = outputs[-1][1]
        if not record.replayed and isinstance(loss, Tensor) and loss.numel() == 1:
            record = replace(record, loss=float(loss.detach()))
        segments = collector.segments or [BackwardPass([passes.latest] if passes.latest else [])]
        with unobserved():
            squares = {} if record.replayed else weight_gradients(reducer, model_index.selected)
            summary = summarise(record, reducer, segments, squares, scale)
        summary.reached = reached
        add_dataflow(summary, model_index, passes.tracer, segments, scale)
    return summary


def add_dataflow(
    summary: Summary, model_index: ModelIndex, tracer: Tracer | None, segments: Sequence[BackwardPass], scale: Number
) -> None:
    if tracer is not None:
        with unobserved():
            dataflow = tracer.finish(read(scale) or 1.0)
            logits = tracer.logits() or summary.record.logits
        dataflow = with_recomputed_gradients(dataflow, segments[0], scale)
        learn_activations(model_index, dataflow, summary.layer_sums)
        summary.record = replace(summary.record, dataflow=dataflow, logits=logits)


def backward_from(outputs: Sequence[tuple[Call, Any]], stack: ExitStack, *, project: bool) -> set[int]:
    """One backward pass from all the calls' outputs. Returns the ids of the leaves, whose `grad` `stack` restores."""
    pairs: list[tuple[Tensor, Tensor]] = []
    for call, output in outputs:
        tensors = differentiable(output)
        if call.output_gradients:
            pairs += [(tensors[position], gradient) for position, gradient in call.output_gradients.items()]
        elif project and isinstance(output, Tensor) and output.numel() == 1 and tensors:
            pairs.append((output, torch.ones_like(output)))
        elif project:
            pairs += zip(tensors, random_gradients(tensors), strict=True)
    if not pairs:
        return set()
    roots, gradients = zip(*pairs, strict=True)
    reached = leaves(roots)
    keep_gradients(reached, stack)
    torch.autograd.backward(roots, gradients)
    return set(map(id, reached))


def _sparing_weights(passes: Passes, info: ModuleInfo, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A replay takes the weights' gradients from the real step, so it saves a third of its work by making none."""
    is_fed = bool(args) and args[0].requires_grad
    spared = [parameter for parameter in info.parameters() if is_fed and parameter.requires_grad and parameter.is_leaf]
    for parameter in spared:
        parameter.requires_grad = False
    try:
        return passes.on_call(info, forward, args, kwargs)
    finally:
        for parameter in spared:
            parameter.requires_grad = True


def _forward(passes: Passes, calls: Sequence[Call]) -> list[tuple[Call, Any]]:
    outputs = []
    made: dict[Source, Tensor] = {}
    for call in calls:
        with call.again() as arguments:
            args, kwargs = linked(arguments, call.sources, made)
            output = passes.outermost(None, call.function, call.function, args, kwargs)
        outputs.append((call, output))
        made |= {(call.order, position): tensor for position, tensor in enumerate(differentiable(output))}
    return outputs
