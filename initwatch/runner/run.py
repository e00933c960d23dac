"""A watcher that says and writes nothing until its network is known to be training."""

from __future__ import annotations

import logging
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from operator import methodcaller
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from initwatch.announce import announce, say
from initwatch.capture import compat
from initwatch.capture.tensors import sample
from initwatch.logbook import DefaultDirectory, Logbook
from initwatch.records import StepPoint
from initwatch.runner.options import Options
from initwatch.watcher import TrainingStopped, Watcher
from initwatch.wording import counted, printable

WEIGHTS_COMPARED = 64

Stop = Callable[[str, int], NoReturn]
"""Ends the program, given the reason and the exit status."""


class Run(Watcher):
    """It has to be attached before the network's first call, when a teacher cannot yet be told from a student.

    Like any watcher, it keeps neither the networks nor the optimizers alive.
    """

    muted = True

    def __init__(
        self,
        networks: Mapping[str, nn.Module],
        optimizers: Sequence[Optimizer],
        options: Options,
        stop: Stop,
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
        self.opened_at = self.last_step_at = time.perf_counter()
        self.backward_passes = 0
        """In the whole process since it was opened, as long as it has no name."""
        self._options, self._stop_program = options, stop
        self._held = _HeldLogbook()
        self._weights: tuple[weakref.ref[Tensor], Tensor] | None = None
        model = next(iter(networks.values())) if len(networks) == 1 else networks
        super().__init__(model, list(optimizers), every=options.every, start_step=start_step, stop_on=options.stop_on)

    def begin(self, name: str, earlier: Run | None = None) -> None:
        """Write and say what has been held back. `earlier` is the paused run that this one continues."""
        self.name, self.muted, self._weights = name, False, None
        folder = DefaultDirectory(f"{self._options.log_dir.rstrip('/')}/{name}")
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

    def were_weights_changed(self) -> bool:
        """Whether a weight with a gradient has changed since that gradient was first seen here."""
        with compat.unobserved():
            if self._weights is not None:
                weight = self._weights[0]()
                return weight is not None and not torch.equal(sample(weight, WEIGHTS_COMPARED), self._weights[1])
            reached = [p for network in self.networks.values() for p in network.parameters() if p.grad is not None]
            if reached:
                self._weights = weakref.ref(reached[-1]), sample(reached[-1], WEIGHTS_COMPARED).clone()
        return False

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
            self._stop_program(f"at {printable(stopped.finding.rule)}, as --stop-on asks", 1)
        if self._options.steps is not None and self.steps_seen >= self._options.steps:
            self._stop_program(f"after {counted(self.steps_seen, 'step')}, as --steps asks", 0)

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
