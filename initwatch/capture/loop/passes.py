"""Forward and backward passes: which calls into the model are training, and what they showed."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from initwatch.capture import compat
from initwatch.capture.autograd_graph import on_gradient
from initwatch.capture.compat import backward_id, unobserved
from initwatch.capture.loop.coast import Coast
from initwatch.capture.model.index import ModelIndex, ModuleInfo
from initwatch.capture.model.unsupported import graph_capture
from initwatch.capture.replay import links
from initwatch.capture.replay.calls import Call, differentiable
from initwatch.capture.replay.output_gradients import OutputGradients
from initwatch.capture.replay.sandbox import accelerators
from initwatch.capture.stats.logits import LogitSample
from initwatch.capture.stats.readings import Listen, Reading, Receiver, take_reading
from initwatch.capture.stats.reducer import StatReducer
from initwatch.capture.tensors import is_readable, main_tensor, total
from initwatch.capture.trace.tracer import Tracer

FROZEN_CALLS_KEPT = 256
HAVE_FUSED_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


@dataclass
class BackwardPass:
    """The calls that one backward pass reached."""

    calls: list[Call] = field(default_factory=list)
    recomputed: list[Reading] = field(default_factory=list)
    """Gradients from inside reentrant checkpoints."""


class Observer(Protocol):
    def call_starts(self, info: ModuleInfo | None) -> None: ...
    def backward_starts(self) -> None: ...
    def backward_ends(self, segment: BackwardPass) -> None: ...
    def fail(self, error: Exception) -> None: ...


class Passes:
    """A call counts once a gradient reaches it. Until then only its graph holds it, so evaluations vanish."""

    def __init__(self, model_index: ModelIndex, reducer: StatReducer, observer: Observer) -> None:
        self.listening = True
        self.measuring = self.detailed = self.sampled = False
        self.keeps_gradients = False
        self.tracing = False
        self.tracer: Tracer | None = None
        self.latest: Call | None = None
        self.coast: Coast | None = None
        """While it is set, it takes the calls, and no hook goes on their graph."""
        self.before_next_call: Callable[[Any, Any], None] | None = None
        self.after_traced_call: Callable[[Call, list[Tensor]], None] | None = None
        self._model_index, self._reducer, self._observer = model_index, reducer, observer
        self._devices: list[torch.device] | None = None
        self._order = count()
        self._current: tuple[Call, Listen] | None = None
        """The call under way, and the one listener that all its layers share."""
        self._calls_made = 0
        self._frozen: deque[Call] = deque(maxlen=FROZEN_CALLS_KEPT)
        self._checkpointed = False
        """Some of the frozen calls were made by a reentrant checkpoint, and will be made again with gradients."""
        self._waiting: weakref.WeakSet[Call] = weakref.WeakSet()
        self._segment: BackwardPass | None = None
        self._ignored_backward = self._outer_backward = backward_id()

    def on_call(
        self, info: ModuleInfo, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """The taps' listener."""
        current = self._current
        if current is not None:
            if not self.measuring:
                return forward(*args, **kwargs)
            return self._measured(current, info, forward, args, kwargs)
        if self.coast is not None:
            return self.coast.call(info.module, forward, args, kwargs)
        if backward_id() not in (-1, self._outer_backward):
            if self._segment is None and self._checkpointed:
                self._guarded(self._arrive, None)  # now, as the checkpoint's own backward pass ends too early
            if self._segment is not None:
                return self._recomputed(self._segment, info, forward, args, kwargs)
        checkpointed = not torch.is_grad_enabled() and self._is_checkpointed(args)
        return self.outermost(info, info.module, forward, args, kwargs, checkpointed)

    def outermost(
        self,
        info: ModuleInfo | None,
        again: Callable[..., Any],
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
        checkpointed: bool = False,
    ) -> Any:
        """Make a call from outside the model. `again` repeats it eagerly, and without communicating."""
        if self.coast is not None:
            return self.coast.call(again, forward, args, kwargs)
        call = None
        if self.listening and self._current is None and (checkpointed or torch.is_grad_enabled()):
            try:
                call = self._open(info, again, args, kwargs)
            except Exception as error:
                self._observer.fail(error)
        if call is None:
            return forward(*args, **kwargs)
        current = self._current = call, partial(self._gradient, call)
        try:
            with self.tracer if self.tracing and self.tracer else nullcontext():
                if info is not None and self.measuring:
                    output = self._measured(current, info, forward, args, kwargs)
                else:
                    output = forward(*args, **kwargs)
        finally:
            self._current = None
        try:
            self._close(call, info, output, checkpointed)
        except Exception as error:
            self._observer.fail(error)
        return output

    def forget(self) -> None:
        self.latest = self.tracer = self.coast = None
        self._frozen.clear()
        self._checkpointed = False

    def _is_checkpointed(self, args: Any) -> bool:
        """For a call without gradients: whether that is only the first run of a reentrant checkpoint."""
        return compat.inside_custom_function() and (self._checkpointed or bool(differentiable(args)))

    def _open(self, info: ModuleInfo | None, again: Callable[..., Any], args: Any, kwargs: Any) -> Call | None:
        if torch.jit.is_tracing() or compat.inside_transform():
            return None
        if self._devices is None:
            self._devices = accelerators(self._model_index.model)
        if refusal := graph_capture(self._devices):
            raise refusal
        self._segment = None  # one is left over if a backward pass raised
        callback, self.before_next_call = self.before_next_call, None
        if callback is not None:
            callback(args, kwargs)
        self._observer.call_starts(info)
        if not self.listening:
            return None
        call = Call(again, args, kwargs, self._devices, next(self._order))
        if self.keeps_gradients:
            call.sources = links.sources_of(self, (args, kwargs))
        if self.tracing:
            self.latest = None
            if self.tracer is None or not (self._waiting or self._frozen):
                with unobserved():
                    self.tracer = Tracer(self._model_index, self._reducer, self._observer.fail)
            self.tracer.listen = partial(self._gradient, call)
        return call

    def _close(self, call: Call, info: ModuleInfo | None, output: Any, checkpointed: bool) -> None:
        outputs = [] if checkpointed else differentiable(output)
        if self.tracing and self.after_traced_call is not None:
            self.after_traced_call(call, outputs)
        if self.detailed:
            call.is_random = not call.random_state.is_current()
        self.latest = call
        self._checkpointed |= checkpointed
        if not outputs and (checkpointed or info is None or info.module.training):
            self._frozen.append(call)
        elif self.tracing:
            self._waiting.add(call)
        if self.keeps_gradients:
            OutputGradients(call.output_gradients, partial(self._arrive, call), self._observer.fail).listen(outputs)
            links.mark_outputs(self, call.order, outputs)
        for tensor in outputs:
            on_gradient(tensor, self._output_gradient, call, call.args)
        if self.detailed and (main := main_tensor(output)) is not None and main.requires_grad and main.dim() > 1:
            with unobserved():
                call.logits = None if main.is_complex() else LogitSample(main)
            if call.logits is not None:
                on_gradient(main, LogitSample.take_gradient, call.logits)

    def _measured(
        self, current: tuple[Call, Listen], info: ModuleInfo, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        call, listen = current
        self._calls_made = calls_made = self._calls_made + 1
        tracer = self.tracer if self.tracing else None
        output = forward(*args, **kwargs) if tracer is None else self._traced(tracer, info, forward, args, kwargs)
        if tracer is not None and self._calls_made == calls_made:
            info.is_layer = True  # it has children, but none of them runs
        if info.is_layer and info.selected:
            try:
                with compat.without_function_modes(), compat.without_dispatch_modes():
                    call.readings.append(
                        take_reading(
                            self._reducer, info, output, args, listen, detailed=self.detailed, sampled=self.sampled
                        )
                    )
            except Exception as error:
                self._observer.fail(error)
        return output

    def _traced(self, tracer: Tracer, info: ModuleInfo, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._guarded(tracer.enter, info, (args, kwargs))
        try:
            with _fused_path_kept(info.module):
                output = forward(*args, **kwargs)
        except BaseException:
            self._guarded(tracer.abandon)
            raise
        self._guarded(tracer.leave, (args, kwargs), output)
        return output

    def _recomputed(
        self, segment: BackwardPass, info: ModuleInfo, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """A checkpoint runs its part again. If it is reentrant, only this second run gets gradients."""
        output = forward(*args, **kwargs)
        if self.measuring and info.is_layer and info.selected:
            listen = partial(self._gradient, None)
            read = partial(take_reading, self._reducer, info, output, args, listen, detailed=False, gradient_only=True)
            self._guarded(lambda: segment.recomputed.append(read()))
        return output

    def _guarded(self, function: Callable[..., object], *args: Any) -> None:
        try:
            with unobserved():
                function(*args)
        except Exception as error:
            self._observer.fail(error)

    def _gradient(self, call: Call | None, receiver: Receiver, gradient: Tensor) -> None:
        try:
            segment = self._segment
            has_arrived = call is not None and segment is not None and call.segment is segment.calls
            if (has_arrived or self._arrive(call)) and is_readable(gradient):
                with compat.without_function_modes(), compat.without_dispatch_modes():
                    receiver.gradients += (self._reducer.squares(gradient),)
        except Exception as error:
            self._observer.fail(error)

    def _output_gradient(self, call: Call, gradient: Tensor) -> None:
        try:
            if self._arrive(call) and is_readable(gradient):
                call.gradient_sums.append(total(gradient.detach()))
        except Exception as error:
            self._observer.fail(error)

    def _arrive(self, call: Call | None) -> bool:
        """A gradient has reached `call`. Says whether this backward pass counts."""
        segment = self._segment
        if segment is None:
            if not self.listening or backward_id() == self._ignored_backward:
                return False
            if not compat.backward_trains(self._outer_parameters):
                self._ignored_backward = backward_id()
                return False
            self._observer.backward_starts()
            segment = self._segment = BackwardPass(list(self._frozen))
            self._frozen.clear()
            self._checkpointed = False
            compat.after_backward(self._backward_ends)
        if call is not None and call.segment is not segment.calls:
            call.segment = segment.calls
            segment.calls.append(call)
            self._waiting.discard(call)
        return True

    def _backward_ends(self) -> None:
        segment, self._segment = self._segment, None
        if segment is not None and self.listening:
            for call in segment.calls:
                call.segment = None
            self._observer.backward_ends(segment)

    def _outer_parameters(self) -> list[Tensor]:
        trainable = [parameter for parameter in self._model_index.model.parameters() if parameter.requires_grad]
        return [*trainable[:2], *trainable[-2:]]


def _fused_path_kept(module: nn.Module) -> AbstractContextManager[Any]:
    """A function mode turns off the inference kernels of these modules, which would change their bits."""
    if module.training or not isinstance(module, HAVE_FUSED_PATHS):
        return nullcontext()
    with compat.without_function_modes():
        trains = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters())
    return nullcontext() if trains else compat.without_function_modes()
