"""What is asked of each program. initwatch is reached through `watch(model, optimizer)` alone."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

from torch import nn
from torch.optim import Optimizer

from benchmarks.programs.program import Program, Trial
from benchmarks.scoring import Mark, alarms, describe, fingerprint

if TYPE_CHECKING:
    from initwatch import Finding

LEARNS = 0.6
"""A sound program ends under this error."""
HURTS = 0.15
"""A mistake adds at least this much to the error."""
STEP_TOLERANCE = 3


def labels(program: Program, seed: int) -> Iterator[Mark]:
    """Prove by training that each program learns without its mistake, and does worse with it."""
    error = program.run(Trial(bug=False), seed)
    yield Mark("learns without a mistake", error < LEARNS, f"error {error:.2f}")
    if program.causes:
        spoilt = program.run(Trial(bug=True), seed)
        yield Mark("the mistake hurts", not spoilt < error + HURTS, f"error {spoilt:.2f}, against {error:.2f}")


def diagnose(program: Program, seed: int) -> Iterator[Mark]:
    """Train under watch() with default settings, without the mistake and with it."""
    unwatched, watched = Trial(bug=False), Trial(bug=False)
    program.run(unwatched, seed)
    expected = [fingerprint(model) for model in unwatched.models]
    found = watched_alarms(program, watched, seed)
    yield Mark("training bit-identical", [fingerprint(model) for model in watched.models] == expected)
    yield Mark(f"no false alarm: {'twins' if program.causes else 'sound programs'}", not found, describe(found[:1]))
    if program.causes:
        yield from judge(program, watched_alarms(program, Trial(bug=True), seed))


def watched_alarms(program: Program, trial: Trial, seed: int) -> list[Finding]:
    import initwatch

    watchers = []
    with ExitStack() as stack:

        def watch(model: nn.Module, optimizer: Optimizer | None) -> None:
            logs = stack.enter_context(tempfile.TemporaryDirectory())
            watchers.append(stack.enter_context(initwatch.watch(model, optimizer, log_dir=logs)))

        trial.on_watch = watch
        program.run(trial, seed)
    return alarms(finding for watcher in watchers for finding in watcher.findings)


def judge(program: Program, found: list[Finding]) -> Iterator[Mark]:
    """Mark a faulty program's first alarm on its cause, its words, its step and its line."""
    first, said = found[0] if found else None, describe(found[:1])
    named = first is not None and _names_the_mistake(program, first)
    yield Mark("named", named, f"wanted {'/'.join(program.causes)}, /{program.pattern}/; {said}")
    yield Mark(f"named: {program.group}", named, binding=False)
    yield Mark("not sent the wrong way", first is None or first.cause in ("unknown", *program.causes), said)
    if program.marked_lines:
        source = getattr(first, "source", None)
        given = named and source is not None and os.path.abspath(source) in program.marked_lines
        # An unnamed mistake has been printed already.
        yield Mark("line given", given, f"gave {source}", binding=named)


def _names_the_mistake(program: Program, alarm: Finding) -> bool:
    on_time = program.step is None or abs(alarm.step - program.step) <= STEP_TOLERANCE
    return on_time and alarm.cause in program.causes and bool(re.search(program.pattern, alarm.message, re.IGNORECASE))
