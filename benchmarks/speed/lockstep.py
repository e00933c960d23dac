"""Times jobs that take turns, each in a process of its own.

Turns put a noisy machine's slow spells on all jobs alike. Separate processes keep one monitor's global hooks and
background threads out of another's figures, and out of the baseline.
"""

from __future__ import annotations

import contextlib
import io
import logging
import multiprocessing
import os
import random
import time
import traceback
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import torch

Lap = Callable[[], None]
Job = Callable[[Lap], Any]
"""Calls its argument once when set up, and then at the end of each stretch to be timed."""


class JobFailed(RuntimeError):
    pass


@dataclass
class Timing:
    laps: list[float] = field(default_factory=list)
    value: Any = None
    error: str | None = None


def silence() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


class _Stopwatch:
    """A lap is its wall time. With one torch thread, it also counts all the CPU time of background threads."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe
        self.while_waiting = 0.0
        self.wall, self.cpu = time.perf_counter(), time.process_time()

    def __call__(self) -> None:
        on_gpu = torch.cuda.is_initialized()
        if on_gpu:
            torch.cuda.synchronize()
        wall, paused = time.perf_counter() - self.wall, time.process_time()
        # Threads spin while they wait for a GPU or for each other, and then their CPU time is no cost.
        spins = on_gpu or torch.get_num_threads() > 1
        self.pipe.send(wall if spins else self.while_waiting + max(wall, paused - self.cpu))
        self.pipe.recv()
        self.wall, self.cpu = time.perf_counter(), time.process_time()
        self.while_waiting = self.cpu - paused


def _work(job: Job, pipe: Connection, one_core: bool) -> None:
    silence()
    if one_core and torch.get_num_threads() == 1:
        # Cores differ in speed by more than the smallest target, so all jobs use the same one.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    pipe.recv()
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            outcome = Timing(value=job(_Stopwatch(pipe)))
    except Exception:
        outcome = Timing(error=traceback.format_exc(limit=-3))
    pipe.send(outcome)


def lockstep(
    jobs: Mapping[str, Job],
    device: str = "cpu",
    *,
    may_fail: Collection[str] = (),
    fresh: bool = False,
    one_core: bool = True,
) -> dict[str, Timing]:
    """Run the jobs a lap at a time. `fresh` starts new interpreters; otherwise forks share the slow imports."""
    context = multiprocessing.get_context("spawn" if fresh or device == "cuda" else "forkserver")
    context.set_forkserver_preload(["benchmarks.speed.workloads"])
    timings = {name: Timing() for name in jobs}
    pipes, processes, order = {}, {}, random.Random(0)
    try:
        for name, job in jobs.items():
            pipes[name], far_end = context.Pipe()
            processes[name] = context.Process(target=_work, args=(job, far_end, one_core and device == "cpu"))
            processes[name].start()
            far_end.close()
        while pipes:
            # Any fixed pattern of turns would fall in with a monitor's own schedule.
            for name in order.sample(list(pipes), len(pipes)):
                message = _take_turn(pipes[name])
                if not isinstance(message, Timing):
                    timings[name].laps.append(message)
                    continue
                if message.error and name not in may_fail:
                    raise JobFailed(f"{name}: {message.error}")
                message.laps = timings[name].laps[1:]
                timings[name] = message
                del pipes[name]
    finally:
        for name, process in processes.items():
            if name in pipes:
                process.terminate()
            process.join()
    return timings


def _take_turn(pipe: Connection) -> float | Timing:
    try:
        pipe.send(None)
        return pipe.recv()
    except (EOFError, OSError):
        return Timing(error="the process died")


def alone(job: Job, device: str = "cpu", *, fresh: bool = False) -> Timing:
    return lockstep({"job": job}, device, fresh=fresh)["job"]
