"""Finds each network as it is first called with gradients, and the optimizers that belong to it."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from initwatch.capture import compat, process_hooks
from initwatch.capture.guard import Guard
from initwatch.runner import networks
from initwatch.runner.listeners import FirstCalls, on_new_parameter_group
from initwatch.runner.networks import CallStack, held_ids, parameter_ids

if TYPE_CHECKING:
    from initwatch.runner.process import Process
    from initwatch.runner.run import Run
    from initwatch.runner.runs import Runs


class Discovery(process_hooks.Subscriber):
    """Networks that share an optimizer make one run. An optimizer is free until it has been given to a run."""

    def __init__(self, process: Process) -> None:
        self.guard = Guard(process.fail)
        self._process = process
        self._free: weakref.WeakKeyDictionary[Optimizer, float] = weakref.WeakKeyDictionary()
        """With the time at which each was made."""
        self._first_calls = FirstCalls(partial(self._guarded, self._on_first_call))
        self.start_afresh()
        on_new_parameter_group(partial(self._guarded, self._on_new_parameter_group))
        process_hooks.subscribe(self)

    def start_afresh(self) -> None:
        """Also for a forked process, whose parent's runs are not its own."""
        self.runs: Runs | None = None
        self._run_of: weakref.WeakKeyDictionary[Optimizer, Run | None] = weakref.WeakKeyDictionary()
        self._steps_of: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._has_only_backward = False
        """A backward pass came with no optimizer or network in sight, so one in eval mode may be updated by hand."""
        self._lock = threading.RLock()
        self._first_calls.forget()

    def backward_ends(self, backward: process_hooks.Backward) -> None:
        if not backward.trains:
            return
        with self._lock:
            if self.runs is not None:
                self.runs.after_backward()
            elif not (self._has_only_backward or self._free or self._run_of):
                self._has_only_backward = True
                self._first_calls.forget()

    def module_registered(self, parent: nn.Module, child: nn.Module) -> None:
        if self.runs is not None:
            self.runs.free_dropped_networks()

    def optimizer_starts(self, optimizer: Optimizer) -> None:
        self._process.stop_after(self._steps_of.get(optimizer, 0))  # for a network whose watcher counts no steps
        if self.runs is None or not self.runs.on_trial:
            return
        with self._lock:
            if (run := self._run_of.get(optimizer)) is not None:
                self.runs.confirm(run)
            elif not _has_gradients(optimizer):
                for run in [run for run in self.runs.on_trial if optimizer in run.optimizers]:
                    self._give(run, [optimizer])
                    self.runs.confirm(run)
            self.runs.drop_those_without_optimizer()  # something else trains, so they are its teachers or its loss

    def optimizer_ends(self, optimizer: Optimizer) -> None:
        if optimizer not in self._run_of:
            self._guarded(self._adopt, optimizer)
        elif (run := self._run_of[optimizer]) is not None and run.closed:
            with self._lock:
                self._run_of[optimizer] = self._runs().resume(run, optimizer)
        if self._process.options.steps is not None and self.runs is not None and optimizer in self._run_of:
            self._steps_of[optimizer] = self._steps_of.get(optimizer, 0) + 1

    def _guarded(self, listener: Callable[[Any], None], subject: object) -> None:
        if get_worker_info() is None:
            with self._lock:
                self.guard.run(listener, subject)

    def _on_new_parameter_group(self, optimizer: Optimizer) -> None:
        if optimizer in self._run_of or optimizer in self._free or process_hooks.is_muted():
            return
        self._free[optimizer] = time.perf_counter()
        self._first_calls.forget()  # a network that had no optimizer may have one now
        if self.runs is not None:
            self.runs.drop_those_without_optimizer()

    def _on_first_call(self, module: nn.Module) -> None:
        if not _is_a_real_call() or (stack := CallStack.now()).searches_for_a_rate:
            return
        root = stack.outermost_holder(module)
        self._first_calls.mark_seen(root)
        own = parameter_ids([root])
        optimizers = [optimizer for optimizer in self._free if own & held_ids([optimizer])]
        if optimizers:
            self._open(root, optimizers, _steps_taken(optimizers[0]))
            return
        may_train = (root.training or self._has_only_backward) and any(p.requires_grad for p in root.parameters())
        if may_train and stack.module_calls == 1 and not own & held_ids(self._run_of) and not self._runs().holding(own):
            # It is updated by hand, or a teacher, or its optimizer was given the wrong model's weights.
            self._runs().open(networks.named([root]), list(self._free), 0 if root.training else 1, made_at=None)

    def _adopt(self, optimizer: Optimizer) -> None:
        """It has stepped, though no call of its network was seen first: the call may be inside a compiled function."""
        if not _has_gradients(optimizer) or CallStack.now().searches_for_a_rate:
            return
        if (run := self._open(None, [optimizer], _steps_taken(optimizer) or 1)) is not None:
            self._runs().confirm(run)

    def _open(self, root: nn.Module | None, optimizers: Sequence[Optimizer], start_step: int) -> Run | None:
        wanted, run = held_ids(optimizers), None
        if wanted:
            watching = self._runs().holding(wanted)
            run = next((run for run in watching if wanted <= parameter_ids(run.networks.values())), None)
        if wanted and run is None and not self._runs().is_over_limit and (found := networks.cover(wanted, root)):
            made_at = min(self._free.get(optimizer, 0.0) for optimizer in optimizers)
            run = self._runs().open(networks.named(found), optimizers, start_step, made_at=made_at)
        self._give(run, optimizers)
        return run

    def _give(self, run: Run | None, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            self._free.pop(optimizer, None)
            self._run_of[optimizer] = run

    def _runs(self) -> Runs:
        if self.runs is None:
            from initwatch.runner.runs import Runs  # late, as a process that trains nothing needs no watcher

            self.runs = Runs(self._process)
        return self.runs


def _is_a_real_call() -> bool:
    """Not one that a compiler, a transform, a checkpoint's second run or initwatch itself makes."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or compat.inside_transform()
    return not (is_traced or compat.backward_id() != -1 or process_hooks.is_muted())


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(tensor.grad is not None for group in optimizer.param_groups for tensor in group["params"])


def _steps_taken(optimizer: Optimizer) -> int:
    """As its state counts them, so that a resumed run's weights are not judged as an initialisation."""
    state = next(iter(optimizer.state.values()), None)
    if not state:
        return 0
    return int(state.get("step", 1)) if isinstance(state, dict) else 1
