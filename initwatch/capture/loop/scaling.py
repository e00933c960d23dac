"""The factor by which a gradient scaler has multiplied a step's gradients."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from initwatch.capture import compat
from initwatch.capture.loop.step import Step
from initwatch.capture.model.index import ModelIndex
from initwatch.capture.stats.reducer import StatReducer

SCALER_CALL_DEPTH = 16


class Scaling:
    def __init__(
        self, scaler: GradScaler | None, model_index: ModelIndex, reducer: StatReducer, note: Callable[[str], None]
    ) -> None:
        self._scaler, self._model_index, self._reducer, self._note = scaler, model_index, reducer, note

    def is_possible(self, step: Step) -> bool:
        if self._scaler is not None:
            return self._scaler.is_enabled()
        return any(call.autocast is torch.float16 for call in step.calls())

    def read_into(self, step: Step, optimizer: Optimizer | None) -> None:
        """Call from inside the optimizer's step, where a scaler that nobody has named is among the callers."""
        if optimizer is not None and self._scaler is None:
            callers = compat.callers(SCALER_CALL_DEPTH)
            self._scaler = next((caller for caller in callers if isinstance(caller, GradScaler)), None)
        if self._scaler is not None and self._scaler.is_enabled():
            device = next(self._model_index.model.parameters()).device
            step.scale = self._reducer.number(self._scaler.scale(torch.ones((), device=device)))
        elif optimizer is None and self._scaler is None and self.is_possible(step):
            step.scale_known = False
            self._note("Gradient norms are left out, as the loss may be scaled: pass scaler= or the optimizer.")
