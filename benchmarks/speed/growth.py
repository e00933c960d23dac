"""How memory, logs and time grow with the length of a run and the number of layers."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.speed import monitors
from benchmarks.speed.lockstep import Lap, alone
from benchmarks.speed.monitors import Monitor, is_recorded
from benchmarks.speed.overhead import race
from benchmarks.speed.results import Options, Result, at_most
from benchmarks.speed.workloads import TINY, WORKLOADS, Training, Workload, fading_tower, tower

MEGABYTE = 1e6
OPENING_STEPS = 60
"""Eight of them are recorded."""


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
    workloads = {model: WORKLOADS[model] for model in options.models("gpt2-small-batch")}
    workloads["mlp, 128 batches a step"] = replace(WORKLOADS["mlp"], batches_a_step=128)
    for model, workload in workloads.items():
        plain, watched = (
            alone(partial(_peaks, workload, monitor, [5], options.device), fresh=True).value[0]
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
    """extra time at default settings as the number of tiny layers grows"""
    for kind, build in {"sound": tower, "with an alarm": fading_tower}.items():
        extra = {}
        for count in (200, 2000):
            timings = race(build(count), {"watched": monitors.watched}, [1] * OPENING_STEPS, options.device)
            watched, plain = timings["watched"].laps, timings["unwatched"].laps
            extra[count] = sum(watched) - sum(plain)
            yield Result(f"{kind}, {count} layers: the first {OPENING_STEPS} steps", f"{extra[count]:+.2f} s")
        yield at_most(f"{kind}: 2,000 layers / 200 layers", extra[2000] / extra[200], 12, "{:.1f}")
        first = (watched[1] - plain[1]) / median(plain[2:-1])
        yield at_most(f"{kind}, 2,000 layers: the first step, in unwatched steps", first, 10, "{:+.1f}")
