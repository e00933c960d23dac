"""Tests every step for NaN and infinity, and finds where the first came from."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor
from torch.optim import Optimizer

from initwatch.capture import compat, distributed
from initwatch.capture.loop.optimizers import held
from initwatch.capture.loop.sentinels import Sentinels, are_finite
from initwatch.capture.loop.step import Step
from initwatch.capture.model.index import ModelIndex
from initwatch.capture.replay.calls import Call
from initwatch.capture.replay.origin import investigate, origin_without_replay, with_batch
from initwatch.capture.stats.readback import Readback
from initwatch.capture.stats.reducer import StatReducer, read
from initwatch.capture.tensors import has_non_finite, is_readable, local_values, total
from initwatch.records import Origin, StepRecord

HUGE_GRADIENT = 1e15
"""Near here its square, which Adam keeps, leaves float32."""
RUNNING_STATISTICS = ("running_mean", "running_var")


class NonFiniteWatch:
    """An origin is looked for once, and then stands for as long as every record finds non-finite values."""

    def __init__(self, model_index: ModelIndex, sentinels: Sentinels, note: Callable[[str], None]) -> None:
        self.origin: Origin | None = None
        self.is_told = False
        """The last record had one."""
        self.must_record = False
        self._model_index, self._sentinels, self._note = model_index, sentinels, note
        self._steep_operations: tuple[str, ...] = ()
        self._has_struck = False
        self._state_may_be_spoilt = True
        self._unread: dict[int, tuple[int, Readback]] = {}

    def examine(self, step: Step, optimizer: Optimizer | None) -> None:
        """The last look at the step's loss and gradients before the weights change."""
        if step.plan.detailed and step.worst_loss is not None:
            self._steep_operations = step.worst_loss.steep_operations
        sizes = self._sentinels.sizes(optimizer)
        if sizes is not None and sizes.is_deferred and not step.plan.recorded:
            # Waiting for this step's gradients would leave an accelerator idle, so the last step's are read.
            earlier, self._unread[id(optimizer)] = self._unread.get(id(optimizer)), (step.number, sizes)
            number, sizes = earlier or (step.number, None)
        else:
            number, earlier = step.number, self._unread.pop(id(optimizer), None)
            number, sizes = earlier if earlier is not None and not are_finite(earlier[1]) else (number, sizes)
        is_finite = are_finite(sizes) and (step.gradients_are_finite() or not self._any_spoilt(optimizer))
        self._state_may_be_spoilt |= sizes is not None and max(sizes.values()) > HUGE_GRADIENT
        if is_finite and step.loss_is_finite():
            return
        origin = self.origin
        if origin is None and number < step.number and not is_finite:
            origin = Origin("backward", step=number)
        elif origin is None:
            is_last_spoilt = sizes is not None and not math.isfinite(sizes.values()[-1])
            is_from_loss = not step.loss_is_finite() or is_last_spoilt or bool(self._steep_operations)
            origin = self.trace(step, backward=step.loss_is_finite(), is_from_loss=is_from_loss)
        # Only the gradients are the same on all ranks, which must all make the record together.
        self.strike(origin, at_once=not is_finite or not distributed.is_distributed())

    def examine_skip(self, step: Step, *, hopeless: bool, is_start: bool) -> bool:
        """For a step that a gradient scaler has skipped. Says whether there is more to it than too large a scale."""
        is_finite = step.loss_is_finite()
        if hopeless or (is_start and not is_finite):
            origin: Origin | None = self.trace(step, backward=is_finite, is_from_loss=True)
        else:
            origin = origin_without_replay(step.worst_calls) or getattr(step.worst_loss, "origin", None)
            origin = origin if origin and origin.place in ("input", "batch") else None
        if origin is not None:
            self.strike(origin)
        return origin is not None

    def strike(self, origin: Origin, *, at_once: bool = True) -> None:
        self.origin, self._has_struck = origin, True
        self.must_record |= at_once and not self.is_told

    def trace(self, step: Step, *, backward: bool, is_from_loss: bool, calls: Sequence[Call] = ()) -> Origin:
        """Run the step's worst pass again, or else `calls`."""
        loss, calls = step.worst_loss, [call for call in calls or step.worst_calls if call.function is not None]
        found = origin_without_replay(calls)
        try:
            if calls and found is None:
                found = investigate(self._model_index, calls, in_training=True, backward=backward)
        except Exception as error:
            if not self._model_index.is_sharded():
                self._note(f"The step could not be run again to find its first non-finite value: {error}")
        if found is None:
            found = Origin("unknown" if step.loss_is_finite() else "outside")
        elif found.place == "loss" and loss is not None and loss.origin is not None and not found.overflow:
            found = loss.origin
        elif found.place == "loss" and (not is_from_loss or (distributed.is_distributed() and step.loss_is_finite())):
            found = Origin("unknown")
        elif found.place == "loss" and loss is not None and step.loss_is_finite() and not found.overflow:
            # The graph is freed by now, but the loss function is known from earlier steps.
            found = Origin("backward", operation=" or ".join(self._steep_operations) or None)
        return replace(with_batch(found, step.worst_batch), step=step.number)

    def for_record(
        self, is_detailed: bool, optimizers: Sequence[Optimizer], reducer: StatReducer, *, has_jumped: bool
    ) -> Origin | None:
        self._state_may_be_spoilt |= has_jumped or self._has_struck
        if self._has_struck:
            return self.origin
        if not is_detailed:
            return self.origin if self._state_may_be_spoilt else None
        # The optimizers' state is as large as the model, so it is only read when something may have spoilt it.
        tensors = list(self._state(optimizers if self._state_may_be_spoilt else ()))
        totals = [reducer.number(total(values)) for _, _, values in tensors]
        suspects = (own for own, summed in zip(tensors, totals, strict=True) if not math.isfinite(read(summed) or 0.0))
        spoilt = (own for own in suspects if has_non_finite(own[2]))
        layer, name, _ = next(spoilt, (None, None, None))
        self._state_may_be_spoilt = name is not None
        return None if name is None else self.origin or Origin("state", layer, name)

    def told(self, record: StepRecord, *, is_shared: bool) -> None:
        self.origin = record.origin
        self.is_told = record.origin is not None if is_shared else self.is_told
        self._has_struck = self.must_record = False

    def _any_spoilt(self, optimizer: Optimizer | None) -> bool:
        """The loop may have mended the gradients since they were measured, or they may be another optimizer's."""
        parameters = self._model_index.model.parameters() if optimizer is None else held([optimizer])
        return any(has_non_finite(parameter.grad) for parameter in parameters if parameter.grad is not None)

    def _state(self, optimizers: Sequence[Optimizer]) -> Iterator[tuple[str, str, Tensor]]:
        for info in self._model_index.modules.values():
            buffers = compat.own_buffers(info.module)
            found = [(name, buffers[name]) for name in RUNNING_STATISTICS if name in buffers]
            for optimizer in optimizers:
                states = (optimizer.state.get(parameter, {}) for parameter in info.parameters())
                found += [(f"the optimizer's {key}", value) for state in states for key, value in state.items()]
            for name, value in found:
                if isinstance(value, Tensor) and value.dim() and value.is_floating_point():
                    yield from ((info.name, name, own) for own in [local_values(value)] if is_readable(own))
