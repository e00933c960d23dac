"""Measures the layers in a second run: for `check()`, for a compiled step, and for a step that went wrong."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from initwatch.capture.compat import unobserved
from initwatch.capture.loop.backward_pass import BackwardPass
from initwatch.capture.loop.call_tracker import CallTracker
from initwatch.capture.loop.schedule import Plan
from initwatch.capture.model.index import ModelIndex, ModuleInfo
from initwatch.capture.model.taps import Enter, Leave, call_between
from initwatch.capture.replay.calls import Call, differentiable
from initwatch.capture.replay.links import Source, linked
from initwatch.capture.replay.replay import replaying
from initwatch.capture.stats.readings import weight_gradients
from initwatch.capture.stats.reducer import StatReducer
from initwatch.capture.stats.summary import Summary, add_dataflow, summarise
from initwatch.capture.tensors import tensors_in
from initwatch.records import StepRecord

DEAR_WEIGHT_GRADIENTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def measure_again(
    model_index: ModelIndex, calls: Sequence[Call], plan: Plan, *, in_training: bool, scale: float = 1.0
) -> Summary:
    """Make the calls again, with one backward pass. `scale` is the loss scale in their kept output gradients.

    In training, the weights' gradients are left out, as the real step has them.
    """
    reducer, backward = StatReducer(), BackwardPass(scale)
    with replaying(model_index, calls[0], in_training=in_training) as replay:
        tracker = CallTracker(model_index, reducer, replay.guard)
        tracker.follow(replace(plan, recorded=True, replayed=False))
        replay.tap(partial(_choose_tap, tracker, plan, in_training and not plan.traced))
        outputs, made = [], dict[Source, Tensor]()
        for call in calls:
            with replay.prepared(call) as (function, args, kwargs):
                args, kwargs = linked((args, kwargs), call.sources, made)
                outputs.append((call, call_between(replay.guard, tracker.enter, function, function, args, kwargs)))
            made |= {(call.order, position): tensor for position, tensor in enumerate(differentiable(outputs[-1][1]))}
        tracker.loss_ends([tensor for _, output in outputs for tensor in tensors_in(output)])
        tracker.backward_starts(backward)
        reached = replay.backward(outputs)
        tracker.backward_ends(insist=True)
        result = outputs[-1][1]
        is_loss = not in_training and isinstance(result, Tensor) and result.numel() == 1
        record = StepRecord(0, detailed=plan.detailed, replayed=in_training, loss=result.item() if is_loss else None)
        with unobserved():
            summary = summarise(record, model_index, reducer, [backward])
            if not in_training:
                summary.take_weight_gradients(model_index, weight_gradients(reducer, model_index.weighted))
            add_dataflow(summary, model_index, backward)
        summary.reached = reached
        tracker.forget()
    return summary


def _choose_tap(tracker: CallTracker, plan: Plan, spares_weights: bool, info: ModuleInfo) -> Enter | None:
    if spares_weights and type(info.module) in DEAR_WEIGHT_GRADIENTS:
        return partial(_enter_sparing_weights, tracker)
    return tracker.enter if info.is_measured or plan.follows_operations else None


def _enter_sparing_weights(tracker: CallTracker, info: ModuleInfo, args: Any, kwargs: Any) -> Leave:
    """Making no gradients for the weights saves a third of the work."""
    is_fed = bool(args) and args[0].requires_grad
    spared = [parameter for parameter in info.parameters() if is_fed and parameter.requires_grad and parameter.is_leaf]
    for parameter in spared:
        parameter.requires_grad = False
    leave = tracker.enter(info, args, kwargs)

    def leave_and_restore(output: Any) -> None:
        for parameter in spared:
            parameter.requires_grad = True
        if leave is not None:
            leave(output)

    return leave_and_restore
