"""Keeps the tracer on between the model's return and the backward pass, so that it sees the loss.

That stretch is the user's own code, and a function mode is not harmless there: it turns off the inference kernels of
torch's attention modules, and a compiled function would be compiled for it. Nor can a mode take itself off. So a
profile function watches the thread for as long as the mode is on, and takes it off before any of these run.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from initwatch.capture import compat
from initwatch.capture.source import is_users
from initwatch.capture.trace.tracer import Tracer

HAVE_FUSED_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
MOST_EVENTS = 400_000
"""Calls and returns, the tracer's own included: some hundreds of operations. Then no backward pass is expected."""
_FUSED_CODE = frozenset(kind.forward.__code__ for kind in HAVE_FUSED_PATHS)


class LossFollower(TorchFunctionMode):
    """Hands this thread's operations to a tracer from its creation until `stop`."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer: weakref.ref[Tracer] | None = weakref.ref(tracer)
        self._thread = threading.get_ident()
        self._events_left = MOST_EVENTS
        self._hidden_in: FrameType | None = None
        self._profile = self._on_event
        if sys.getprofile() is None and not compat.inside_compiled_call():
            compat.put_mode_beneath(self)
            sys.setprofile(self._profile)
        else:
            self._tracer = None

    @property
    def tracer(self) -> Tracer | None:
        """None once it has stopped, or when the calls that were traced have been thrown away."""
        return None if self._tracer is None else self._tracer()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if (tracer := self.tracer) is None:
            return func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") not in ("backward", "grad") or sys.getprofile() is not self._profile:
            return tracer.__torch_function__(func, types, args, kwargs)
        sys.setprofile(None)  # the mode is off for the length of this call, and the hooks of a large model are many
        try:
            return func(*args, **(kwargs or {}))
        finally:
            if sys.getprofile() is None:
                sys.setprofile(self._profile)

    def stop(self) -> None:
        """From any thread. Where the mode cannot come off at once, it does so as the running torch function returns."""
        self._tracer = None
        if threading.get_ident() == self._thread:
            self._come_off()

    def _come_off(self) -> None:
        if (compat.remove_mode(self) or self._hidden_in is not None) and sys.getprofile() is self._profile:
            sys.setprofile(None)
            self._hidden_in = None

    def _on_event(self, frame: FrameType, event: str, _: Any) -> None:
        self._events_left -= 1
        if event == "call":
            code = frame.f_code
            if compat.starts_compiled_call(code):
                self.stop()
            elif code in _FUSED_CODE and self._hidden_in is None and not frame.f_locals["self"].training:
                self._hidden_in = frame if compat.remove_mode(self) else None
        elif event != "return":
            return
        elif frame is self._hidden_in:
            compat.put_mode_beneath(self)
            self._hidden_in = None
        elif (self.tracer is None or self._events_left < 0) and _is_between_operations(frame):
            self.stop()


def _is_between_operations(returning: FrameType) -> bool:
    """From its test for a mode until it has called that, torch's own code relies on the mode being there."""
    caller = returning.f_back
    return returning.f_code is Tensor.backward.__code__ or caller is None or is_users(caller.f_code.co_filename)
