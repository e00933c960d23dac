"""The factor by which a gradient scaler has multiplied a step's gradients."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from initwatch.capture import torch_private
from initwatch.capture.gauge import Gauge
from initwatch.capture.step import Step
from initwatch.capture.survey import Survey

SCALER_CALL_DEPTH = 16


class Scaling:
    def __init__(self, scaler: GradScaler | None, survey: Survey, gauge: Gauge, note: Callable[[str], None]) -> None:
        self._scaler, self._survey, self._gauge, self._note = scaler, survey, gauge, note

    def is_possible(self, step: Step) -> bool:
        if self._scaler is not None:
            return self._scaler.is_enabled()
        return any(call.autocast is torch.float16 for call in step.calls())

    def read_into(self, step: Step, optimizer: Optimizer | None) -> None:
        """Call from inside the optimizer's step, where a scaler that nobody has named is among the callers."""
        if optimizer is not None and self._scaler is None:
            callers = torch_private.callers(SCALER_CALL_DEPTH)
            self._scaler = next((caller for caller in callers if isinstance(caller, GradScaler)), None)
        if self._scaler is not None and self._scaler.is_enabled():
            device = next(self._survey.model.parameters()).device
            step.scale = self._gauge.number(self._scaler.scale(torch.ones((), device=device)))
        elif optimizer is None and self._scaler is None and self.is_possible(step):
            step.scale_known = False
            self._note("Gradient norms are left out, as the loss may be scaled: pass scaler= or the optimizer.")
