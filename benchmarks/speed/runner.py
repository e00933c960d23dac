"""What `initwatch run` costs beyond `watch()`, over a whole process from its start to its exit."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from statistics import fmean

import torch

from benchmarks.speed import monitors
from benchmarks.speed.lockstep import JobFailed, silence
from benchmarks.speed.overhead import DEFAULT_STEPS
from benchmarks.speed.results import Options, Result, at_most
from benchmarks.speed.workloads import TINY, WORKLOADS, Training

ALLOWED_SECONDS = 0.3
ROUNDS = 3
TINY_STEPS = 10_000
"""Enough for the cost of each step to show."""


def run(options: Options) -> Iterator[Result]:
    """CPU time of a whole process under `initwatch run`, less that with watch() in the script; both share one core"""
    for model, steps in {**dict.fromkeys(options.models("mlp"), DEFAULT_STEPS), "tiny": TINY_STEPS}.items():
        rounds = [_race(model, steps, options.device) for _ in range(ROUNDS)]
        extra = [unedited - edited for unedited, edited in rounds]
        note = f"{min(extra):+.2f} to {max(extra):+.2f} s in {ROUNDS} rounds of {fmean(r[1] for r in rounds):.1f} s"
        yield at_most(f"{model}, {steps:,} steps", fmean(extra), ALLOWED_SECONDS, "{:+.2f} s", note)


def _race(model: str, steps: int, device: str) -> list[float]:
    """Run both at once on one core, so that the machine's slow spells fall on both alike."""
    from initwatch.tensorboard.reader import LogDirectory

    script, core = ["-m", __name__, model, str(steps), device], max(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as logs:
        commands = ["-m", "initwatch", "run", "--log-dir", f"{logs}/unedited", *script], [*script, f"{logs}/edited"]
        processes = [subprocess.Popen([sys.executable, *command], stderr=subprocess.DEVNULL) for command in commands]
        for process in processes:
            os.sched_setaffinity(process.pid, {core})
        ends = [os.wait4(process.pid, 0) for process in processes]
        runs = LogDirectory(logs).runs()
        if any(status for _, status, _ in ends) or len(runs) != len(commands):
            raise JobFailed(f"{model}: a process failed, or was not watched")
        for logged in runs.values():
            monitors.require_watched_to_the_end(logged.report(), steps)
    return [usage.ru_utime + usage.ru_stime for _, _, usage in ends]


def _train(model: str, steps: str, device: str, logs: str | None = None) -> None:
    silence()
    torch.set_num_threads(1)
    training = Training({**WORKLOADS, "tiny": TINY}[model], device)
    with (monitors.watched if logs else monitors.unwatched)(training, logs) as step:
        for _ in range(int(steps)):
            step()


if __name__ == "__main__":
    _train(*sys.argv[1:])
