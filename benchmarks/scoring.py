"""What is asked of each case. initwatch is reached through its public interface alone."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks import baselines
from benchmarks.case import Case, Setup, final_loss, progress

if TYPE_CHECKING:
    from initwatch import Finding, Repair

LEARNS = 0.88
"""A healthy case ends under this share of the best constant prediction's loss."""
FAILS = 0.4
"""A faulty case makes less than this share of its twin's progress."""
RESCUED = 0.8
"""A repaired case makes at least this share of the progress of its twin, or of its untouched self."""

BASELINES = {"lsuv": baselines.lsuv, "he": baselines.he_everywhere}
METHODS = ("fix", *BASELINES)


class Mark(NamedTuple):
    question: str
    passed: bool
    detail: str = ""
    binding: bool = True
    """False for a baseline's marks, which are counted but cannot fail the run."""


def digest(tensor: Tensor) -> bytes:
    return hashlib.sha1(tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy()).digest()


def fingerprint(model: nn.Module) -> dict[str, bytes]:
    """The bits of every parameter and buffer, and of the random stream."""
    tensors = chain(model.named_parameters(), model.named_buffers(), [("random state", torch.get_rng_state())])
    return {name: digest(tensor) for name, tensor in tensors}


def changed_since(before: dict[str, bytes], model: nn.Module) -> list[str]:
    after = fingerprint(model)
    return [name for name in before | after if before.get(name) != after.get(name)]


def alarms(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity in ("warning", "error")]


def describe(findings: Sequence[Finding]) -> str:
    return " | ".join(f"[{f.rule}, {f.cause}, step {f.step}] {f.message}" for f in findings[:3]) or "no alarm"


def check_alarms(setup: Setup) -> list[Finding]:
    import initwatch

    return alarms(initwatch.check(setup.model, setup.first_loss, optimizer=setup.optimizer).findings)


def fix(setup: Setup) -> Repair:
    import initwatch

    return initwatch.fix(setup.model, setup.first_loss, optimizer=setup.optimizer)


def labels(case: Case, seed: int) -> Iterator[Mark]:
    """Prove by training that healthy cases learn, that faulty ones do not, and that their twins do."""
    sound = case.twin or case
    share = final_loss(sound, seed) / sound.task.chance
    yield Mark("twin learns" if case.twin else "healthy case learns", share < LEARNS, f"{share:.2f} of chance")
    if case.twin:
        made = progress(final_loss(case, seed), case.twin, seed)
        yield Mark("faulty case does not learn", made < FAILS, f"{made:.0%} of its twin's progress")


def diagnose(case: Case, seed: int) -> Iterator[Mark]:
    """Run check(), then train under watch(), both with default settings."""
    import initwatch

    unwatched = case.build(seed)
    unwatched.train()
    expected = fingerprint(unwatched.model)

    setup = case.build(seed)
    checked = check_alarms(setup)
    with tempfile.TemporaryDirectory() as logs, initwatch.watch(setup.model, setup.optimizer, log_dir=logs) as watcher:
        setup.train(watcher.observe)
    watched = alarms(watcher.findings)

    differing = changed_since(expected, setup.model)
    yield Mark("training bit-identical", not differing, ", ".join(differing[:3]))
    if case.cause == "healthy":
        yield Mark("healthy: check() silent", not checked, describe(checked))
        yield Mark("healthy: watch() silent", not watched, describe(watched))
        return
    kind = "init fault" if case.cause == "init" else "look-alike"
    accepted = {case.cause, "unknown"} if case.undecidable else {case.cause}
    right = bool(watched) and watched[0].cause in accepted
    yield Mark(f"{kind}: watch() catches it", bool(watched))
    yield Mark(f"{kind}: watch() gives the cause", right, f"wanted {case.cause}; {describe(watched)}")
    if case.cause == "learning-rate":
        yield _suggested_rate_works(case, watched, seed)
    if case.cause == "init":
        yield Mark(f"{kind}: check() gives the cause", bool(checked) and checked[0].cause == "init", describe(checked))
    else:
        blamed = [finding for finding in checked + watched if finding.cause == "init"]
        yield Mark(f"{kind}: init not blamed", not blamed, describe(blamed))


def _suggested_rate_works(case: Case, found: Sequence[Finding], seed: int) -> Mark:
    """Train again from the start, with the same optimizer at that rate throughout."""
    question, rate = "suggested rate works", found[0].evidence.get("suggested_learning_rate") if found else None
    if rate is None:
        return Mark(question, False, f"none given; {describe(found)}")
    setup = replace(case, schedule=None).build(seed)
    for group in setup.optimizer.param_groups:
        group["lr"] = rate
    made = progress(setup.train(), case.twin, seed)
    return Mark(question, made >= RESCUED, f"{rate:g} makes {made:.0%} of its twin's progress")


def repair(case: Case, seed: int, methods: Sequence[str] = METHODS) -> Iterator[Mark]:
    """Apply fix() and the blind baselines to the same cases, then train."""
    for method in methods:
        setup = case.build(seed)
        before = fingerprint(setup.model)
        result = BASELINES.get(method, fix)(setup)
        detail = f"before: {describe(alarms(result.before.findings))}; code: {result.code!r}" if result else ""
        for question, passed, figure in _repair_outcome(setup, changed_since(before, setup.model), seed):
            yield Mark(f"{method}: {question}", passed, f"{figure} {detail}", binding=method == "fix")
        if method == "fix" and case.cause == "init":
            fresh = case.build(seed)
            exec(result.code or "", {"model": fresh.model})
            left = check_alarms(fresh)
            yield Mark("fix: its code clears the alarms", not left, f"{describe(left)}; code: {result.code!r}")


def _repair_outcome(setup: Setup, changed: list[str], seed: int) -> Iterator[tuple[str, bool, str]]:
    case = setup.case
    if case.cause != "init":
        kind = "healthy" if case.cause == "healthy" else "look-alike"
        yield f"{kind} left bit-identical", not changed, f"{len(changed)} tensors changed."
    if case.cause == "init":
        made = progress(setup.train(), case.twin, seed)
        yield "init fault rescued", made >= RESCUED, f"{made:.0%} of its twin's progress."
    elif case.cause == "healthy":
        made = progress(setup.train(), case, seed) if changed else 1.0
        yield "healthy unharmed", made >= RESCUED, f"{made:.0%} of its progress when left alone."
