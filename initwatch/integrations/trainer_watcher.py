"""The watcher as a trainer's callback drives it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from initwatch.capture.loop.recorder import Ending, Recorder
from initwatch.capture.model.unsupported import Unmeasurable
from initwatch.findings import Finding
from initwatch.watcher import Watcher


class TrainerWatcher(Watcher):
    """The trainer numbers the steps and says where they end, so that they match its own logs."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Any,
        *,
        refusal: Unmeasurable | None,
        earlier_findings: list[Finding],
        before_call: Callable[[Any, Any], None] | None,
        pass_on_scalars: Callable[[dict[str, float], int], None] | None,
        **options: Any,
    ) -> None:
        """`before_call` is shown the arguments of each call that may train the model."""
        self._trainers_refusal, self._before_call, self._pass_on_scalars = refusal, before_call, pass_on_scalars
        super().__init__(model, optimizers, **options)
        self._engine.remember(earlier_findings)

    def begin_batch(self, step: int, *, is_in_last_step: bool) -> None:
        def begin(recorder: Recorder) -> None:
            recorder.planner.final_step = step if is_in_last_step else None
            recorder.seek(step)

        self._with_recorder(begin)

    def end_batch(self, step: int) -> None:
        """The step ends here if an optimizer has stepped."""
        self._with_recorder(lambda recorder: recorder.end_if_stepped(step))

    def on_training_call(self, args: Any, kwargs: Any) -> None:
        if self._before_call is not None:
            self._before_call(args, kwargs)

    def on_scalars(self, scalars: dict[str, float], step: int) -> None:
        if self._pass_on_scalars is not None:
            self._pass_on_scalars(scalars, step)

    def _refusal(self, model: object, optimizer: object) -> Unmeasurable | None:
        return self._trainers_refusal or super()._refusal(model, optimizer)

    def _ending(self, optimizers: Sequence[object]) -> Ending:
        return Ending.TRAINER if optimizers else Ending.BACKWARD
