"""A watcher that says and writes nothing until its network is known to be training."""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from initwatch.announce import announce, say
from initwatch.capture import compat
from initwatch.capture.tensors import sample
from initwatch.logbook import DefaultDirectory, Logbook
from initwatch.records import StepPoint
from initwatch.runner.process import Process
from initwatch.watcher import TrainingStopped, Watcher
from initwatch.wording import printable

WEIGHTS_COMPARED, VALUES_COMPARED = 8, 64


class Run(Watcher):
    """It has to be attached before the network's first call, when a teacher cannot yet be told from a student.

    Like any watcher, it keeps neither the networks nor the optimizers alive.
    """

    muted = True

    def __init__(
        self,
        networks: Mapping[str, nn.Module],
        optimizers: Sequence[Optimizer],
        process: Process,
        *,
        start_step: int,
        has_own_optimizer: bool,
    ) -> None:
        self.name: str | None = None
        """Set once it is known to be training."""
        self.networks = weakref.WeakValueDictionary(networks)
        self.title = "+".join([*networks][:3])
        weights = (parameter for network in networks.values() for parameter in network.parameters())
        self.weight_bytes = sum(weight.numel() * weight.element_size() for weight in weights if not is_lazy(weight))
        self.optimizers = weakref.WeakSet(optimizers)
        self.has_own_optimizer, self.start_step = has_own_optimizer, start_step
        self.was_in_training_mode = any(network.training for network in networks.values())
        self.opened_at = self.last_step_at = time.perf_counter()
        self.backward_passes = 0
        """In the whole process since it was opened, as long as it has no name."""
        self.has_had_gradients = False
        self._process, options = process, process.options
        self._held = _HeldLogbook()
        self._weights: list[tuple[weakref.ref[Tensor], Tensor]] = []
        model = next(iter(networks.values())) if len(networks) == 1 else networks
        super().__init__(model, list(optimizers), every=options.every, start_step=start_step, stop_on=options.stop_on)

    def begin(self, name: str, earlier: Run | None = None) -> None:
        """Write and say what has been held back. `earlier` is the paused run that this one continues."""
        self.name, self.muted, self._weights = name, False, []
        folder = DefaultDirectory(f"{self._process.options.log_dir.rstrip('/')}/{name}")
        self._logbook = self._held.release(super()._open_logbook(folder, None, self.start_step))
        if earlier is not None:
            self.steps_seen = earlier.steps_seen
            self._engine.remember(earlier.findings)
        elif self._speaks():
            say(logging.INFO, f"watching {printable(name)}.")
            for note in self._notes:
                say(logging.WARNING, printable(note))
            for finding in self.findings:
                announce(finding)

    def count_backward_pass(self) -> None:
        self.backward_passes += 1
        if not self.has_had_gradients and self.backward_passes.bit_count() == 1:  # ever more rarely
            self.has_had_gradients = any(p.grad is not None for n in self.networks.values() for p in n.parameters())

    def is_updated_by_hand(self) -> bool:
        """Whether gradients have reached it, and a weight has changed since this was first asked."""
        with compat.unobserved():
            if not self._weights:
                trainable = [p for network in self.networks.values() for p in network.parameters() if p.requires_grad]
                for weight in [p for p in trainable if not is_lazy(p)][-WEIGHTS_COMPARED:]:
                    self._weights.append((weakref.ref(weight), sample(weight, VALUES_COMPARED).clone()))
                return False
            pairs = ((now, then) for reference, then in self._weights if (now := reference()) is not None)
            return self.steps_seen > 0 and any(not torch.equal(sample(w, VALUES_COMPARED), then) for w, then in pairs)

    def close(self) -> None:
        self.muted = True  # the runner gives every run's verdict at the end
        super().close()

    def on_point(self, point: StepPoint) -> None:
        super().on_point(point)
        self.last_step_at = time.perf_counter()

    def after_step(self) -> None:
        if self.name is None:
            return
        try:
            super().after_step()
        except TrainingStopped as stopped:  # which a loop that retries after a RuntimeError would swallow
            self._process.stop(f"at {printable(stopped.finding.rule)}, as --stop-on asks", 1)
        self._process.stop_after(self.steps_seen)

    def _open_logbook(self, log_dir: Any, writer: Any, start_step: int) -> Any:
        return self._held


class _HeldLogbook:
    """Keeps the calls that are meant for a logbook which does not exist yet."""

    is_intact, log_dir = True, None

    def __init__(self) -> None:
        self._calls: list[Callable[[Logbook], object]] = []

    def __getattr__(self, method: str) -> Callable[..., None]:
        return lambda *args, **kwargs: self._calls.append(methodcaller(method, *args, **kwargs))

    def release(self, logbook: Logbook) -> Logbook:
        while self._calls:
            self._calls.pop(0)(logbook)
        return logbook
