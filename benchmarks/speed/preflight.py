"""The cost of check() and fix() on GPT-2 small (124 million parameters), and of check_scaling()."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Adam

from benchmarks.edits import matrices, normal
from benchmarks.speed.lockstep import Lap, alone
from benchmarks.speed.results import Options, Result, at_most
from benchmarks.speed.workloads import CLASSES, WORKLOADS, Training, mlp

TIMED_STEPS = 3
SCALING_STEPS = SCALING_REPEATS = 3


def _job(model: str, device: str, entry_point: str, broken: bool, lap: Lap) -> bool:
    """Laps: some training steps, then one call on a fresh model. Returns whether the model ends up sound."""
    import initwatch

    call = getattr(initwatch, entry_point)
    training = Training(WORKLOADS[model], device)
    training.step()
    for _ in range(TIMED_STEPS):
        lap()
        training.step()
    lap()
    del training
    training = Training(WORKLOADS[model], device)
    if broken:
        with torch.no_grad():
            matrices(normal(1))(training.model)
    lap()
    result = call(training.model, partial(training.loss, next(training.batches)), optimizer=training.optimizer)
    lap()
    return (result.after if entry_point == "fix" else result).ok


def _in_steps(options: Options, entry_point: str, limit: float, broken: bool = False) -> Iterator[Result]:
    for model in options.chosen_models or ["gpt2" if options.device == "cuda" else "gpt2-small-batch"]:
        timing = alone(partial(_job, model, options.device, entry_point, broken), options.device)
        step, call = median(timing.laps[:TIMED_STEPS]), timing.laps[-1]
        what = f"{model}, {'matrices of std 1' if broken else 'sound'}: {entry_point}()"
        yield at_most(what, call / step, limit, "{:.1f} steps", f"{call:.2f} s, a step takes {step:.2f} s")
        if not timing.value:
            yield Result(what, "ends with an alarm", "no alarm", holds=False)


def check(options: Options) -> Iterator[Result]:
    """the first call of check() in a process"""
    yield from _in_steps(options, "check", 3)


def fix(options: Options) -> Iterator[Result]:
    """the first call of fix() in a process, on a model that it has to repair"""
    yield from _in_steps(options, "fix", 100, broken=True)


def _scaling_job(widths: list[int], lap: Lap) -> None:
    """Laps: the training that check_scaling() does, without it; then the call."""
    from initwatch import check_scaling

    def run(model: nn.Module) -> Tensor:
        return F.cross_entropy(model(inputs), labels)

    inputs, labels = torch.randn(64, 32), torch.randint(CLASSES, (64,))
    build, adam = (lambda width: nn.Sequential(nn.Linear(32, width), mlp(8, width))), (lambda m: Adam(m.parameters()))
    adam(build(8))  # the first optimizer imports a good part of torch
    lap()
    for width in widths * SCALING_REPEATS:
        optimizer = adam(model := build(width))
        for _ in range(SCALING_STEPS):
            optimizer.zero_grad()
            run(model).backward()
            optimizer.step()
    lap()
    check_scaling(build, run, widths, optimizer=adam, steps=SCALING_STEPS, repeats=SCALING_REPEATS)
    lap()


def scaling(_options: Options) -> Iterator[Result]:
    """check_scaling() on a 9-layer MLP, against building and training the same models without it"""
    for widths in ([32, 64, 128], [256, 512, 1024]):
        plain, call = alone(partial(_scaling_job, widths)).laps
        yield Result(f"widths {widths}", f"{call:.2f} s, {call / plain:.1f} times as long")
