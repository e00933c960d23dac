"""Follows the calls into the model: which of them train it, and what its layers gave."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from initwatch.capture import compat, process_hooks
from initwatch.capture.autograd_graph import on_gradient
from initwatch.capture.guard import Guard
from initwatch.capture.loop.backward_pass import BackwardPass, GradientSink
from initwatch.capture.loop.schedule import UNRECORDED, Plan
from initwatch.capture.model.index import ModelIndex, ModuleInfo
from initwatch.capture.model.taps import RAISED, Leave
from initwatch.capture.model.unsupported import graph_capture
from initwatch.capture.replay import links
from initwatch.capture.replay.calls import Call, differentiable
from initwatch.capture.replay.output_gradients import keep_output_gradients
from initwatch.capture.replay.sandbox import Snapshot, accelerators
from initwatch.capture.stats.attention import AttentionProbe
from initwatch.capture.stats.logits import LogitSample
from initwatch.capture.stats.readings import Listen, take_reading
from initwatch.capture.stats.reducer import StatReducer
from initwatch.capture.trace.follower import HAVE_FUSED_PATHS, LossFollower
from initwatch.capture.trace.tracer import Tracer

KEPT_INPUT_BYTES = 32 << 20
"""Of a step's earlier calls, so that a NaN can be traced. The latest call's inputs are kept whatever their size."""
SMALLEST_CALL_BYTES = 1 << 13
"""Its random state alone takes most of this."""
FROZEN_CALLS_KEPT = 256

Target = ModuleInfo | Callable[..., Any]
"""A module of the model, or a function that calls some."""


class Observer(Protocol):
    """Hears of calls from outside the model that may train it."""

    def call_starts(self, info: ModuleInfo | None, args: Any, kwargs: Any) -> None: ...
    def prediction_starts(self, info: ModuleInfo, args: Any, kwargs: Any) -> Leave | None: ...
    def call_ends(self, call: Call, output: Any, *, in_training_mode: bool) -> None: ...


class _Thread(threading.local):
    call: Call | None = None
    listen: Listen
    """One for all the layers of that call."""
    layers_entered = 0


class CallTracker:
    """A call counts once a gradient reaches it. Until then only its graph holds it, so an evaluation leaves nothing.

    With no `observer`, as in a replay, only a function can be the call from outside.
    """

    def __init__(
        self, model_index: ModelIndex, reducer: StatReducer, guard: Guard, observer: Observer | None = None
    ) -> None:
        self.latest: Call | None = None
        self.has_predicted = False
        """The model has been called in training mode but without gradients, as an agent is."""
        self._model_index, self._reducer, self._guard, self._observer = model_index, reducer, guard, observer
        self._plan, self._is_tracing = UNRECORDED, False
        self._sink, self._thread, self._order = GradientSink(reducer), _Thread(), count()
        self._devices: list[torch.device] | None = None
        self._kept: deque[tuple[weakref.ref[Call], int]] = deque()
        self._kept_bytes = 0
        self._frozen: deque[Call] = deque(maxlen=FROZEN_CALLS_KEPT)
        """Calls that no gradient can reach, but that are part of the next pass."""
        self._is_checkpointed = False
        """Some of those were made by a reentrant checkpoint, and will be made again with gradients."""
        self._traced: weakref.WeakKeyDictionary[Call, int] = weakref.WeakKeyDictionary()
        """Those that wait for their backward pass, with their thread."""
        self._follower: LossFollower | None = None

    def follow(self, plan: Plan) -> None:
        """Measure the coming calls by `plan`. Only those before the next backward pass are traced."""
        self._plan, self._is_tracing = plan, plan.traced and not plan.replayed
        if plan.detailed:
            self._devices = None

    def enter(self, target: Target, args: Any, kwargs: Any) -> Leave | None:
        """The taps' hook."""
        info = target if isinstance(target, ModuleInfo) else None
        if (call := self._thread.call) is not None:
            is_measured = self._plan.recorded and not self._plan.replayed
            return self._enter_layer(call, info, args, kwargs) if info is not None and is_measured else None
        if info is not None and compat.backward_id() != -1 and (backward := self._sink.running()) is not None:
            return self._enter_recomputed(backward, info, args)
        if process_hooks.is_muted() if self._observer is not None else info is not None:
            return None
        is_checkpointed = False
        if not torch.is_grad_enabled():
            is_checkpointed = compat.inside_custom_function() and (self._is_checkpointed or bool(differentiable(args)))
            if not is_checkpointed:
                self.has_predicted |= info is not None and info.module.training
                return self._observer.prediction_starts(info, args, kwargs) if self._observer and info else None
        if torch.jit.is_tracing() or compat.inside_transform():
            return None
        return self._enter_model(target if info is None else info.module, info, args, kwargs, is_checkpointed)  # type: ignore[arg-type]

    def loss_ends(self, roots: Sequence[Tensor]) -> None:
        """Call first when a backward pass for the weights starts."""
        if self._is_tracing:
            self._stop_following()
            thread = threading.get_ident()
            for tracer in {call.tracer for call, own in self._traced.items() if own == thread and call.tracer}:
                tracer.take_roots(roots)

    def backward_starts(self, backward: BackwardPass | None) -> None:
        self._sink.begin(backward)

    def backward_ends(self, *, insist: bool = False) -> BackwardPass | None:
        """The pass, if it reached the model. With `insist`, one that did not is given the latest call."""
        backward = self._sink.running()
        self._sink.begin(None)
        if backward is None or not (backward.is_reached or insist):
            return None
        backward.calls.update(dict.fromkeys(self._frozen))
        if not backward.is_reached and self.latest is not None:
            backward.calls[self.latest] = None
        self._frozen.clear()
        self._is_checkpointed = False
        if self._is_tracing:
            backward.tracer = next(filter(None, (call.tracer for call in backward.calls)), None)
            self._is_tracing = backward.tracer is None
            self._drop_tracers()
        return backward

    def forget(self) -> None:
        """Let go of the calls so far, and of their inputs."""
        kept, self._kept, self._kept_bytes = self._kept, deque(), 0
        for reference, _ in kept:
            if (call := reference()) is not None:
                call.drop_inputs()
        self.latest, self._is_checkpointed, self.has_predicted = None, False, False
        self._frozen.clear()
        if self._plan.traced:
            self._drop_tracers()

    def _stop_following(self) -> None:
        if self._follower is not None:
            self._follower.stop()
            self._follower = None

    def _drop_tracers(self) -> None:
        self._stop_following()
        for call in list(self._traced):
            call.tracer = None
        self._traced.clear()

    def _enter_model(
        self, function: Callable[..., Any], info: ModuleInfo | None, args: Any, kwargs: Any, is_checkpointed: bool
    ) -> Leave | None:
        self._stop_following()
        if self._devices is None:
            self._devices = accelerators(self._model_index.model)
        devices = self._devices
        if devices and (refusal := graph_capture(devices)):
            raise refusal
        if self._observer is not None:
            self._observer.call_starts(info, args, kwargs)
            if not self._guard.is_open:
                return None
        plan, call = self._plan, Call(function, args, kwargs, devices, next(self._order))
        self._keep(call)
        leave_layer = mode = None
        if plan.replayed and plan.recorded:
            call.snapshot = Snapshot((self._model_index.model if info is None else None, function, args, kwargs))
            call.sources = links.sources_of(self, (args, kwargs))
        elif plan.recorded:
            call.readings, self._thread.listen = [], partial(self._sink.listen, call)
            mode = self._mode_for(call)
            leave_layer = None if info is None else self._enter_layer(call, info, args, kwargs)
        self._thread.call = call
        if mode is not None:
            mode.__enter__()
        return partial(self._leave_model, call, info, mode, leave_layer, is_checkpointed)

    def _leave_model(
        self, call: Call, info: ModuleInfo | None, mode: Any, leave_layer: Leave | None, is_frozen: bool, output: Any
    ) -> None:
        self._thread.call = None
        if mode is not None:
            mode.__exit__(None, None, None)
        if leave_layer is not None:
            leave_layer(output)
        if output is RAISED or not self._guard.is_open:
            return
        self._is_checkpointed |= is_frozen
        outputs, in_training_mode = [] if is_frozen else differentiable(output), info is None or info.module.training
        if not outputs and (is_frozen or in_training_mode):
            self._frozen.append(call)
        if self._observer is not None:  # first, as it may find that the model is compiled
            self._observer.call_ends(call, output, in_training_mode=in_training_mode and bool(outputs))
        if self._plan.replayed and self._plan.recorded:
            keep_output_gradients(self._guard, call, outputs, self._sink.running)
            links.mark_outputs(self, call.order, outputs)
        for tensor in outputs:
            on_gradient(self._guard, tensor, self._sink.arrive, call, call.args)
        if self._plan.detailed:
            self.latest = call
            call.logits = None if self._plan.replayed else LogitSample.of_output(self._guard, output)
        if call.tracer is not None and self._observer is not None and self._is_tracing and not is_frozen:
            self._follower = LossFollower(call.tracer)

    def _keep(self, call: Call) -> None:
        """The earlier calls give up their inputs, oldest first, unless a replay is waiting for them."""
        kept = self._kept
        if kept:
            reference, previous = kept[-1][0], kept[-1][0]()
            sizes = (tensor.numel() * tensor.element_size() for tensor in (previous.inputs() if previous else ()))
            kept[-1] = reference, max(sum(sizes), SMALLEST_CALL_BYTES)
            self._kept_bytes += kept[-1][1]
        while self._kept_bytes > KEPT_INPUT_BYTES:
            oldest = kept[0][0]()
            if oldest is not None and oldest.snapshot is not None:
                break
            self._kept_bytes -= kept.popleft()[1]
            if oldest is not None:
                oldest.drop_inputs()
        kept.append((weakref.ref(call), 0))

    def _mode_for(self, call: Call) -> Tracer | AttentionProbe | None:
        if self._is_tracing:
            # Calls that are waiting for the same backward pass make one dataflow.
            self.latest, thread = None, threading.get_ident()
            tracers = (earlier.tracer for earlier, own in self._traced.items() if own == thread)
            with compat.unobserved():
                call.tracer = next(tracers, None) or Tracer(self._model_index, self._reducer, self._guard)
            call.tracer.listen, self._traced[call] = self._thread.listen, thread
        elif self._plan.probed:
            call.probe = AttentionProbe(self._reducer, self._guard)
        return call.tracer or call.probe

    def _enter_layer(self, call: Call, info: ModuleInfo, args: Any, kwargs: Any) -> Leave | None:
        mode = call.tracer or call.probe
        if mode is None:
            return partial(self._read, call, info, args) if info.is_measured else None
        self._thread.layers_entered = entered = self._thread.layers_entered + 1
        with compat.unobserved():
            mode.enter(info, (args, kwargs))
        hidden = compat.without_function_modes() if _runs_fused(info.module) else None
        if hidden is not None:
            hidden.__enter__()

        def leave(output: Any) -> None:
            if hidden is not None:
                hidden.__exit__(None, None, None)
            if output is RAISED or not self._guard.is_open:
                return mode.abandon()
            with compat.unobserved():
                mode.leave((args, kwargs), output)
            info.is_layer |= self._thread.layers_entered == entered  # it may have children, but none of them runs
            return self._read(call, info, args, output) if info.is_measured else None

        return leave

    def _read(self, call: Call, info: ModuleInfo, args: Any, output: Any) -> None:
        if output is not RAISED and self._guard.is_open:
            with compat.without_modes():
                reading = take_reading(self._reducer, self._guard, info, output, args, self._thread.listen, self._plan)
            call.readings.append(reading)  # type: ignore[union-attr]

    def _enter_recomputed(self, backward: BackwardPass, info: ModuleInfo, args: Any) -> Leave | None:
        """A checkpoint runs its part again. If it is reentrant, only this second run gets gradients."""
        backward.is_reached |= self._is_checkpointed
        if not (self._plan.recorded and not self._plan.replayed and info.is_measured):
            return None

        def leave(output: Any) -> None:
            if output is not RAISED and self._guard.is_open:
                with compat.unobserved():
                    listen = partial(self._sink.listen, None)
                    backward.recomputed.append(take_reading(self._reducer, self._guard, info, output, args, listen))

        return leave


def _runs_fused(module: nn.Module) -> bool:
    """A function mode turns off the inference kernels of these modules, which would change their bits."""
    if module.training or not isinstance(module, HAVE_FUSED_PATHS):
        return False
    with compat.without_function_modes():
        return not (torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters()))
