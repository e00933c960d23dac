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

from initwatch.capture import links, torch_private
from initwatch.capture.calls import Call, differentiable
from initwatch.capture.coast import Coast
from initwatch.capture.gauge import Gauge
from initwatch.capture.logits import LogitSample
from initwatch.capture.meter import Listen, Reading, Receiver, take_reading
from initwatch.capture.output_gradients import OutputGradients
from initwatch.capture.refusals import graph_capture
from initwatch.capture.shadow import accelerators
from initwatch.capture.survey import Part, Survey
from initwatch.capture.tensors import is_readable, main_tensor, on_gradient, total
from initwatch.capture.torch_private import backward_id, unobserved
from initwatch.capture.tracer import Tracer

FROZEN_CALLS_KEPT = 256
HAVE_FUSED_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


@dataclass
class Segment:
    """The calls that one backward pass reached."""

    calls: list[Call] = field(default_factory=list)
    recomputed: list[Reading] = field(default_factory=list)
    """Gradients from inside reentrant checkpoints."""


class Observer(Protocol):
    def call_starts(self, part: Part | None) -> None: ...
    def backward_starts(self) -> None: ...
    def backward_ends(self, segment: Segment) -> None: ...
    def fail(self, error: Exception) -> None: ...


class Passes:
    """A call counts once a gradient reaches it. Until then only its graph holds it, so evaluations vanish."""

    def __init__(self, survey: Survey, gauge: Gauge, observer: Observer) -> None:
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
        self._survey, self._gauge, self._observer = survey, gauge, observer
        self._devices: list[torch.device] | None = None
        self._order = count()
        self._current: tuple[Call, Listen] | None = None
        """The call under way, and the one listener that all its layers share."""
        self._calls_made = 0
        self._frozen: deque[Call] = deque(maxlen=FROZEN_CALLS_KEPT)
        self._checkpointed = False
        """Some of the frozen calls were made by a reentrant checkpoint, and will be made again with gradients."""
        self._waiting: weakref.WeakSet[Call] = weakref.WeakSet()
        self._segment: Segment | None = None
        self._ignored_backward = self._outer_backward = backward_id()

    def on_call(self, part: Part, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The taps' listener."""
        current = self._current
        if current is not None:
            if not self.measuring:
                return forward(*args, **kwargs)
            return self._measured(current, part, forward, args, kwargs)
        if self.coast is not None:
            return self.coast.call(part.module, forward, args, kwargs)
        if backward_id() not in (-1, self._outer_backward):
            if self._segment is None and self._checkpointed:
                self._guarded(self._arrive, None)  # now, as the checkpoint's own backward pass ends too early
            if self._segment is not None:
                return self._recomputed(self._segment, part, forward, args, kwargs)
        checkpointed = not torch.is_grad_enabled() and self._is_checkpointed(args)
        return self.outermost(part, part.module, forward, args, kwargs, checkpointed)

    def outermost(
        self,
        part: Part | None,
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
                call = self._open(part, again, args, kwargs)
            except Exception as error:
                self._observer.fail(error)
        if call is None:
            return forward(*args, **kwargs)
        current = self._current = call, partial(self._gradient, call)
        try:
            with self.tracer if self.tracing and self.tracer else nullcontext():
                if part is not None and self.measuring:
                    output = self._measured(current, part, forward, args, kwargs)
                else:
                    output = forward(*args, **kwargs)
        finally:
            self._current = None
        try:
            self._close(call, part, output, checkpointed)
        except Exception as error:
            self._observer.fail(error)
        return output

    def forget(self) -> None:
        self.latest = self.tracer = self.coast = None
        self._frozen.clear()
        self._checkpointed = False

    def _is_checkpointed(self, args: Any) -> bool:
        """For a call without gradients: whether that is only the first run of a reentrant checkpoint."""
        return torch_private.inside_custom_function() and (self._checkpointed or bool(differentiable(args)))

    def _open(self, part: Part | None, again: Callable[..., Any], args: Any, kwargs: Any) -> Call | None:
        if torch.jit.is_tracing() or torch_private.inside_transform():
            return None
        if self._devices is None:
            self._devices = accelerators(self._survey.model)
        if refusal := graph_capture(self._devices):
            raise refusal
        self._segment = None  # one is left over if a backward pass raised
        callback, self.before_next_call = self.before_next_call, None
        if callback is not None:
            callback(args, kwargs)
        self._observer.call_starts(part)
        if not self.listening:
            return None
        call = Call(again, args, kwargs, self._devices, next(self._order))
        if self.keeps_gradients:
            call.sources = links.sources_of(self, (args, kwargs))
        if self.tracing:
            self.latest = None
            if self.tracer is None or not (self._waiting or self._frozen):
                with unobserved():
                    self.tracer = Tracer(self._survey, self._gauge, self._observer.fail)
            self.tracer.listen = partial(self._gradient, call)
        return call

    def _close(self, call: Call, part: Part | None, output: Any, checkpointed: bool) -> None:
        outputs = [] if checkpointed else differentiable(output)
        if self.tracing and self.after_traced_call is not None:
            self.after_traced_call(call, outputs)
        if self.detailed:
            call.is_random = not call.random_state.is_current()
        self.latest = call
        self._checkpointed |= checkpointed
        if not outputs and (checkpointed or part is None or part.module.training):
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
        self, current: tuple[Call, Listen], part: Part, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        call, listen = current
        self._calls_made = calls_made = self._calls_made + 1
        tracer = self.tracer if self.tracing else None
        output = forward(*args, **kwargs) if tracer is None else self._traced(tracer, part, forward, args, kwargs)
        if tracer is not None and self._calls_made == calls_made:
            part.is_layer = True  # it has children, but none of them runs
        if part.is_layer and part.selected:
            try:
                with torch_private.without_function_modes(), torch_private.without_dispatch_modes():
                    call.readings.append(
                        take_reading(
                            self._gauge, part, output, args, listen, detailed=self.detailed, sampled=self.sampled
                        )
                    )
            except Exception as error:
                self._observer.fail(error)
        return output

    def _traced(self, tracer: Tracer, part: Part, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._guarded(tracer.enter, part, (args, kwargs))
        try:
            with _fused_path_kept(part.module):
                output = forward(*args, **kwargs)
        except BaseException:
            self._guarded(tracer.abandon)
            raise
        self._guarded(tracer.leave, (args, kwargs), output)
        return output

    def _recomputed(self, segment: Segment, part: Part, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A checkpoint runs its part again. If it is reentrant, only this second run gets gradients."""
        output = forward(*args, **kwargs)
        if self.measuring and part.is_layer and part.selected:
            listen = partial(self._gradient, None)
            read = partial(take_reading, self._gauge, part, output, args, listen, detailed=False, gradient_only=True)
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
                with torch_private.without_function_modes(), torch_private.without_dispatch_modes():
                    receiver.gradients += (self._gauge.squares(gradient),)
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
            if not torch_private.backward_trains(self._outer_parameters):
                self._ignored_backward = backward_id()
                return False
            self._observer.backward_starts()
            segment = self._segment = Segment(list(self._frozen))
            self._frozen.clear()
            self._checkpointed = False
            torch_private.after_backward(self._backward_ends)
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
        trainable = [parameter for parameter in self._survey.model.parameters() if parameter.requires_grad]
        return [*trainable[:2], *trainable[-2:]]


def _fused_path_kept(module: nn.Module) -> AbstractContextManager[Any]:
    """A function mode turns off the inference kernels of these modules, which would change their bits."""
    if module.training or not isinstance(module, HAVE_FUSED_PATHS):
        return nullcontext()
    with torch_private.without_function_modes():
        trains = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters())
    return nullcontext() if trains else torch_private.without_function_modes()
