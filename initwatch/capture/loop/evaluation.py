"""Looks at the first few calls of some evaluations: their inputs, their dropout and their batch norms."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from initwatch.capture import compat
from initwatch.capture.guard import Guard
from initwatch.capture.loop.modes import active_dropouts, has_statistics
from initwatch.capture.loop.weight_motion import evenly
from initwatch.capture.model.index import ModelIndex, ModuleInfo
from initwatch.capture.model.taps import Leave, TapSet
from initwatch.capture.source import user_line
from initwatch.capture.stats.readback import Readback
from initwatch.capture.tensors import is_readable, sample, tensors_in
from initwatch.capture.trace.follower import HAVE_FUSED_PATHS
from initwatch.capture.trace.operations import Operation, dropped_share, is_plain, name_of
from initwatch.loop_facts import Dropout, Evaluation, NormFit, Spread

CALLS_READ, TRAINING_BATCHES, SAMPLED_NORMS, SAMPLED_VALUES = 16, 8, 8, 4096
GROWTH, FEWEST_STEPS_BETWEEN = 1.2, 10
"""Evaluations are examined ever more rarely. Calls that come more often than this are part of the training."""
COMPARED_VALUES, FEWEST_COPIES = 64, 4
FEWEST_ROWS, FEWEST_FOR_A_NORM = 8, 16
"""A smaller batch says little about its data."""


class InputSummary:
    """The mean and std of a call's largest input that is data, which also tell one batch from another."""

    def __init__(self, inputs: Any, *, seeks_copies: bool = False) -> None:
        plain = (t for t in tensors_in(inputs) if type(t) is Tensor and is_plain(t) and not t.requires_grad)
        data = max(
            (t for t in plain if t.numel() and not (t.is_complex() or t.is_quantized)), key=Tensor.numel, default=None
        )
        self.form: tuple[int, ...] | None = None
        """Only of a batch of real numbers: what must be the same in another batch for the two to be compared."""
        self._readback = Readback([])
        if data is not None:
            with compat.unobserved():
                values = sample(data, SAMPLED_VALUES).float()
                std, mean = torch.std_mean(values, correction=0)
                numbers = [mean, std, values.count_nonzero() / values.numel()]
                if seeks_copies and data.dim() > 1:
                    rows = data.flatten(1)[:, :: data[0].numel() // COMPARED_VALUES | 1]
                    numbers.append((rows == rows[0]).all(1).sum().float())
                self._readback = Readback(numbers)
            if is_readable(data) and data.dim() > 1 and len(data) >= FEWEST_ROWS:
                self.form = (data.dim(), data.shape[1 if data.dim() != 3 else 2])

    @property
    def spread(self) -> Spread | None:
        values = self._readback.values()
        return Spread(*values[:3]) if values else None

    @property
    def has_copies(self) -> bool:
        """The batch holds its first sample several times."""
        return any(count >= FEWEST_COPIES for count in self._readback.values()[3:])


@dataclass
class _Examined:
    step: int
    network: ModuleInfo
    in_training_mode: bool
    line: str | None
    training_inputs: tuple[InputSummary, ...]
    inputs: list[InputSummary] = field(default_factory=list)
    followed: set[ModuleInfo] = field(default_factory=set)
    """A trainer's module calls its parts one by one."""
    dropouts: list[Dropout] = field(default_factory=list)
    norms: list[tuple[str, float, Readback]] = field(default_factory=list)


class EvaluationWatch:
    """An evaluation is a run of calls without gradients between two steps."""

    def __init__(self, model_index: ModelIndex, guard: Guard) -> None:
        self._model_index, self._guard = model_index, guard
        self._training_inputs: dict[ModuleInfo, deque[InputSummary]] = {}
        self._latest: _Examined | None = None
        self._due = self._predicted_at = 0
        self._uses_eval_mode = False
        self._busy = threading.Lock()

    def see_training(self, network: ModuleInfo, inputs: InputSummary) -> None:
        self._training_inputs.setdefault(network, deque(maxlen=TRAINING_BATCHES)).append(inputs)

    def call_starts(self, step: int, info: ModuleInfo, inputs: Any, *, is_compiled: bool) -> Leave | None:
        is_training, seen = info.module.training, self._latest
        if info not in self._training_inputs or (is_training and self._uses_eval_mode) or self._busy.locked():
            return None
        is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if is_captured or torch.jit.is_tracing() or compat.inside_transform():
            return None
        if seen is None or seen.step != step or seen.in_training_mode != is_training:
            if not self._is_due(step, is_training):
                return None
            seen = self._latest = _Examined(step, info, is_training, user_line(), tuple(self._training_inputs[info]))
        if seen.network is info and len(seen.inputs) < CALLS_READ:
            seen.inputs.append(InputSummary(inputs, seeks_copies=not seen.inputs))
        if info in seen.followed or len(seen.followed) >= CALLS_READ:
            return None
        seen.followed.add(info)
        inside = [own for module in info.module.modules() if (own := self._model_index.by_module.get(id(module)))]
        dropouts, norms = active_dropouts(inside), [own for own in inside if has_statistics(own.module)]
        if is_training:  # batch norms that average all batches alike are being fitted again
            seen.dropouts += () if any(own.module.momentum is None for own in norms) else dropouts
        # A dropout module that has been switched back on is meant to be.
        return None if is_training or is_compiled or dropouts else self._follow(seen, inside, norms)

    def facts(self, step: float) -> Evaluation | None:
        """Calls in training mode are only known to be an evaluation once they have not come again at once."""
        seen = self._latest
        if seen is None or (seen.in_training_mode and step - seen.step < FEWEST_STEPS_BETWEEN):
            return None
        spreads = [inputs.spread for inputs in seen.inputs]
        form = seen.inputs[0].form
        given, usual = (
            tuple(own.spread for own in batches if form and own.form == form and own.spread)
            for batches in (seen.inputs, seen.training_inputs)
        )
        dropouts = () if spreads[0] in spreads[1:] or seen.inputs[0].has_copies else tuple(seen.dropouts)
        read = [(name, momentum, numbers.values()) for name, momentum, numbers in seen.norms]
        norms = tuple(NormFit(name, shift, scale, momentum, int(n)) for name, momentum, (shift, scale, n) in read)
        return Evaluation(seen.step, seen.line, seen.in_training_mode, dropouts, given, usual, norms)

    def _is_due(self, step: int, is_training: bool) -> bool:
        if is_training:
            is_rare, self._predicted_at = step - self._predicted_at >= FEWEST_STEPS_BETWEEN, step
            if not is_rare:
                self._latest = None
                return False
        if step < self._due and (is_training or self._uses_eval_mode):
            return False
        self._due, self._uses_eval_mode = max(int(step * GROWTH), step + FEWEST_STEPS_BETWEEN), not is_training
        return True

    def _follow(self, seen: _Examined, inside: Sequence[ModuleInfo], norms: Sequence[ModuleInfo]) -> Leave | None:
        """A function mode would turn off the inference kernels of attention modules, so it is hidden from them."""
        if not self._busy.acquire(blocking=False):
            return None
        with ExitStack() as stack:
            stack.callback(self._busy.release)
            taps = TapSet(self._guard)
            stack.callback(taps.clear)
            for info in inside:
                if isinstance(info.module, HAVE_FUSED_PATHS):
                    if info is inside[0]:
                        return None
                    taps.add(info.module, _hide_modes, None)
            stack.enter_context(_Operations(self._guard, seen, evenly(norms, SAMPLED_NORMS)))
            close = stack.pop_all().close
        return lambda output: close()


def _hide_modes(subject: None, args: Any, kwargs: Any) -> Leave:
    hidden = compat.without_function_modes()
    hidden.__enter__()
    return lambda output: hidden.__exit__(None, None, None)


class _Operations(TorchFunctionMode):
    """Notes the dropout that is on, and measures the batch norms' inputs."""

    def __init__(self, guard: Guard, seen: _Examined, norms: Sequence[ModuleInfo]) -> None:
        super().__init__()
        self._guard, self._seen = guard, seen
        self._norms = {id(info.module.running_mean): info for info in norms}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            self._guard.run(self._see, func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def _see(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if func is F.batch_norm and not kwargs.get("training") and (info := self._norms.pop(id(args[1]), None)):
            self._measure_norm(info, args[0])
        elif (share := dropped_share(Operation(name_of(func), args, kwargs))) and len(self._seen.dropouts) < CALLS_READ:
            self._seen.dropouts.append(Dropout(self._seen.network.name, share, user_line()))

    def _measure_norm(self, info: ModuleInfo, inputs: Tensor) -> None:
        norm: Any = info.module
        if not is_readable(inputs) or len(inputs) < FEWEST_FOR_A_NORM or norm.num_batches_tracked is None:
            return
        channels = inputs.detach()[:: len(inputs) // 256 + 1, :64].float().transpose(0, 1).flatten(1)
        variance, mean = torch.var_mean(channels, 1)
        kept = norm.running_var[:64] + norm.eps
        shift = ((mean - norm.running_mean[:64]).square() / kept).median().sqrt()
        scale = ((variance + norm.eps) / kept).median().sqrt()
        numbers = Readback([shift, scale, norm.num_batches_tracked.to(shift)])
        self._seen.norms.append((info.name, 0.1 if norm.momentum is None else norm.momentum, numbers))
