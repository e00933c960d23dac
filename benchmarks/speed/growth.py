"""How memory, logs and time grow with the length of a run and the number of layers."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.speed import monitors
from benchmarks.speed.lockstep import Lap, alone
from benchmarks.speed.monitors import Monitor, is_recorded
from benchmarks.speed.overhead import steady_extras
from benchmarks.speed.results import Options, Result, at_most
from benchmarks.speed.workloads import TINY, WORKLOADS, Training, Workload, tower

MEGABYTE = 1e6
LINEAR_SLACK = 1.25
"""Time counts as linear if a layer among 2,000 costs at most this many times what one among 200 does."""


def _peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    # getrusage's peak would start from the parent process's.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _peaks(workload: Workload, monitor: Monitor, rounds: list[int], device: str, _lap: Lap) -> list[int]:
    training, peaks = Training(workload, device), []
    with tempfile.TemporaryDirectory() as logs, monitor(training, logs) as step:
        for steps in rounds:
            for _ in range(steps):
                step()
            peaks.append(_peak_bytes(device))
    return peaks


def memory(options: Options) -> Iterator[Result]:
    """peak resident memory (on a GPU, peak allocated memory), each run in a new interpreter"""
    for model in options.models("gpt2-small-batch"):
        plain, watched = (
            alone(partial(_peaks, WORKLOADS[model], monitor, [5], options.device), fresh=True).value[0]
            for monitor in (monitors.unwatched, monitors.watched)
        )
        note = f"{(watched - plain) / MEGABYTE:+.0f} MB on {plain / MEGABYTE:.0f} MB"
        yield at_most(f"{model}: 5 steps, against unwatched", watched / plain - 1, 0.02, "{:+.1%}", note)
    early, late = alone(partial(_peaks, TINY, monitors.watched, [10_000, 90_000], "cpu"), fresh=True).value
    note = f"{(late - early) / MEGABYTE:+.1f} MB"
    yield at_most("tiny model: growth from step 10,000 to 100,000", late / early - 1, 0.01, "{:+.1%}", note)


def logs(_options: Options) -> Iterator[Result]:
    """size of the default logs of 1,000 layers"""
    short, long, projected = 60, 260, 1_000_000
    size = {
        steps: alone(partial(monitors.train, tower(1000), monitors.watched, [steps])).value for steps in (short, long)
    }
    per_record = (size[long] - size[short]) / sum(map(is_recorded, range(short, long)))
    yield Result("per recorded step", f"{per_record / 1e3:.1f} kB")
    total = size[long] + per_record * sum(map(is_recorded, range(long, projected)))
    how = f"{long} steps run, the rest computed from the figure above"
    yield at_most(f"{projected:,} steps", total / MEGABYTE, 200, "{:.0f} MB", how)


def layers(options: Options) -> Iterator[Result]:
    """extra time per recorded step as the number of layers grows"""
    per_layer = {}
    for count in (200, 600, 2000):
        extra = steady_extras(tower(count), {"watched": monitors.watched_every_step}, 24, options.device)["watched"]
        per_layer[count] = extra.seconds / count
        yield Result(f"{count} layers", f"{1e6 * per_layer[count]:.1f} µs a layer; {extra}")
    yield at_most("a layer among 2,000 / a layer among 200", per_layer[2000] / per_layer[200], LINEAR_SLACK, "{:.2f}")
