"""The runs of one process: which are on trial, which are training, and which have been left for another."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Mapping, Sequence

from torch import nn
from torch.optim import Optimizer

from initwatch.announce import logger
from initwatch.capture import distributed
from initwatch.display.text import active_alarms
from initwatch.runner.networks import numbered, parameter_ids
from initwatch.runner.process import Process
from initwatch.runner.run import Run
from initwatch.watcher import open_watchers
from initwatch.wording import printable

MAX_RUNS = 100
"""Meta-learning and searches train networks by the thousand, and tracing each one's first step would slow them."""
MAX_DROPPED = 20
"""Networks without an optimizer that turned out not to train. A loop may make a new one in every step."""
PASSES_ON_TRIAL = 30
ESTABLISHED_STEPS = 50
"""A network that joins in later than this is taken to follow the earlier ones, and not to train beside them."""
LARGE_NETWORK_BYTES = 2**26
COLLECTING_SHARE = 0.01
"""Of the time, at most, that goes into freeing networks."""


class Runs:
    def __init__(self, process: Process) -> None:
        self.on_trial: list[Run] = []
        self.named: dict[str, Run] = {}
        self.script_watches = self.is_over_limit = False
        self._process = process
        self._paused: set[Run] = set()
        self._resumed: set[Run] = set()
        self._dropped = self._open_watchers = 0
        self._collected_at = self._next_collection = 0.0

    def open(
        self,
        networks: Mapping[str, nn.Module],
        optimizers: Sequence[Optimizer],
        start_step: int,
        *,
        made_at: float | None,
    ) -> Run | None:
        """Put networks on trial. `made_at` is when their optimizer was made; None if `optimizers` are not theirs."""
        if self._script_watches(networks) or (made_at is None and self._dropped >= MAX_DROPPED):
            return None
        if len(self.named) + len(self.on_trial) >= MAX_RUNS:
            self.is_over_limit |= made_at is not None
            return None
        if made_at is not None:
            self._pause_earlier(made_at)
        run = Run(networks, optimizers, self._process, start_step=start_step, has_own_optimizer=made_at is not None)
        self.on_trial.append(run)
        return run

    def holding(self, parameters: set[int]) -> list[Run]:
        """The open runs that have any of these parameters."""
        runs = [run for run in (*self.named.values(), *self.on_trial) if not run.closed]
        return [run for run in runs if parameters & parameter_ids(run.networks.values())]

    def confirm(self, run: Run) -> None:
        """It is training."""
        if run not in self.on_trial:
            return
        self.on_trial.remove(run)
        is_one_of_many = not self._process.is_main and not distributed.is_distributed()
        title = f"{run.title}-process-{os.getpid()}" if is_one_of_many else run.title
        name = next(name for name in numbered(title) if name not in self.named)
        self.named[name] = run
        logger.propagate = False  # the program's own logging may go to standard output
        self._process.training_begins(distributed.rank())
        run.begin(name)

    def drop_those_without_optimizer(self) -> None:
        for run in [run for run in self.on_trial if not run.has_own_optimizer]:
            self._drop(run)

    def resume(self, paused: Run, optimizer: Optimizer) -> Run:
        """If it was paused, watch on from the step after the one that `optimizer` has just taken."""
        current = self.named.get(paused.name or "", paused)
        if current not in self._paused or not current.networks or self._script_watches(dict(current.networks)):
            return current
        optimizers = list({*current.optimizers, optimizer})
        step = current.start_step + current.steps_seen + 1
        run = Run(dict(current.networks), optimizers, self._process, start_step=step, has_own_optimizer=True)
        run.begin(name := str(current.name), earlier=current)
        self.named[name] = run
        self._resumed.add(run)
        return run

    def after_backward(self) -> None:
        if len(open_watchers) != self._open_watchers:
            self._give_way_to_the_script()
        for run in list(self.on_trial):
            run.count_backward_pass()
            if not run.has_own_optimizer and run.is_updated_by_hand():
                self._pause_earlier(run.opened_at, established_only=True)
                self.confirm(run)
            elif run.backward_passes >= PASSES_ON_TRIAL and self._is_stuck(run):
                self.confirm(run)
            elif run.backward_passes >= PASSES_ON_TRIAL and not run.has_own_optimizer:
                self._drop(run)

    def free_dropped_networks(self) -> None:
        """Make room for a new network. A watched one is part of a reference cycle, so `del` alone does not free it."""
        if (began := time.perf_counter()) < self._next_collection:
            return
        runs = (run for run in self.named.values() if run.last_step_at > self._collected_at)
        if any(run.weight_bytes >= LARGE_NETWORK_BYTES for run in runs):
            gc.collect()
            self._collected_at = time.perf_counter()
            self._next_collection = began + (self._collected_at - began) / COLLECTING_SHARE

    def finish(self) -> list[str]:
        """Close every run, and return what there is to say of them."""
        for run in list(self.on_trial):
            run.close()
            if self._is_stuck(run) or (run.has_own_optimizer and run.has_had_gradients):
                self.confirm(run)
        verdicts = []
        for name, run in self.named.items():
            run.close()
            causes = [f"  {printable(finding.message)}" for finding in active_alarms(run.findings)[:1]]
            verdicts.append("\n".join([f"{printable(name)}: {run.summary()}", *causes]))
        return verdicts + [f"Networks beyond the limit of {MAX_RUNS} were not watched."] * self.is_over_limit

    def _is_stuck(self, run: Run) -> bool:
        """The program tries to train, and nothing else is training: a loop that fails to update this network."""
        if any(other.last_step_at > run.opened_at for other in self.named.values()):
            return False
        is_meant_to_train = run.has_own_optimizer or (run.was_in_training_mode and (run.optimizers or run.steps_seen))
        return run.backward_passes > 1 and bool(is_meant_to_train)

    def _pause_earlier(self, made_at: float, established_only: bool = False) -> None:
        """A trained network may serve the next as a teacher, which its watcher would take for a loop gone wrong."""
        for run in self.named.values():
            is_over = run.steps_seen >= ESTABLISHED_STEPS or (run.last_step_at < made_at and not established_only)
            if is_over and not run.closed and run not in self._resumed:
                self._paused.add(run)
                run.close()

    def _drop(self, run: Run) -> None:
        self._dropped += 1
        self.on_trial.remove(run)
        run.close()

    def _give_way_to_the_script(self) -> None:
        for run in (*self.named.values(), *self.on_trial):
            if not run.closed and self._script_watches(dict(run.networks)):
                self._drop(run) if run in self.on_trial else run.close()
        self._open_watchers = len(open_watchers)

    def _script_watches(self, networks: Mapping[str, nn.Module]) -> bool:
        own = [watcher for watcher in open_watchers if not isinstance(watcher, Run)]
        covers = any(w.covers(part) for w in own for network in networks.values() for part in network.modules())
        self.script_watches |= covers
        return covers
