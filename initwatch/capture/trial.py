"""One fully instrumented pass that leaves the model as it was: `check()`, and the replay of a compiled step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from initwatch.capture.calls import Call, differentiable, random_gradients
from initwatch.capture.gauge import Gauge, Number, read
from initwatch.capture.links import Source, linked
from initwatch.capture.meter import weight_gradients
from initwatch.capture.passes import Passes, Segment
from initwatch.capture.shadow import keep_gradients, leaves, shadowed
from initwatch.capture.summary import Summary, learn_activations, summarise, with_recomputed_gradients
from initwatch.capture.survey import Part, Survey
from initwatch.capture.taps import TapSet
from initwatch.capture.torch_private import unobserved
from initwatch.capture.tracer import Tracer
from initwatch.records import StepRecord

DEAR_WEIGHT_GRADIENTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class _Collector:
    def __init__(self) -> None:
        self.segments: list[Segment] = []

    def call_starts(self, part: Part | None) -> None: ...

    def backward_starts(self) -> None: ...

    def backward_ends(self, segment: Segment) -> None:
        self.segments.append(segment)

    def fail(self, error: Exception) -> None:
        raise error


def run_trial(
    survey: Survey,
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
    gauge, collector, taps = Gauge(), _Collector(), TapSet(lambda: None)
    with shadowed(survey, copy_weights=not record.replayed), ExitStack() as stack:
        passes = Passes(survey, gauge, collector)
        passes.measuring, passes.detailed, passes.tracing = True, record.detailed, trace
        passes.sampled = sampled
        stack.callback(taps.clear)
        for part in survey.parts.values():
            is_spared = record.replayed and not trace and type(part.module) in DEAR_WEIGHT_GRADIENTS
            if trace or part.is_layer:
                taps.add(part.module, part, partial(_sparing_weights, passes) if is_spared else passes.on_call)
        reached: set[int] = set()
        for group in groups:
            outputs = _forward(passes, group)
            reached |= backward_from(outputs, stack, project=not record.replayed)
            passes.tracing = False
        loss = outputs[-1][1]
        if not record.replayed and isinstance(loss, Tensor) and loss.numel() == 1:
            record = replace(record, loss=float(loss.detach()))
        segments = collector.segments or [Segment([passes.latest] if passes.latest else [])]
        with unobserved():
            squares = {} if record.replayed else weight_gradients(gauge, survey.selected)
            summary = summarise(record, gauge, segments, squares, scale)
        summary.reached = reached
        add_dataflow(summary, survey, passes.tracer, segments, scale)
    return summary


def add_dataflow(
    summary: Summary, survey: Survey, tracer: Tracer | None, segments: Sequence[Segment], scale: Number
) -> None:
    if tracer is not None:
        with unobserved():
            dataflow = tracer.finish(read(scale) or 1.0)
            logits = tracer.logits() or summary.record.logits
        dataflow = with_recomputed_gradients(dataflow, segments[0], scale)
        learn_activations(survey, dataflow, summary.tallies)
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


def _sparing_weights(passes: Passes, part: Part, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A replay takes the weights' gradients from the real step, so it saves a third of its work by making none."""
    is_fed = bool(args) and args[0].requires_grad
    spared = [parameter for parameter in part.parameters() if is_fed and parameter.requires_grad and parameter.is_leaf]
    for parameter in spared:
        parameter.requires_grad = False
    try:
        return passes.on_call(part, forward, args, kwargs)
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
