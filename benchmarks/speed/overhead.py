"""Time added to training steps."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import groupby

from benchmarks.speed import monitors
from benchmarks.speed.lockstep import Timing, lockstep
from benchmarks.speed.monitors import Monitor
from benchmarks.speed.results import Extra, Options, Result, at_most
from benchmarks.speed.workloads import WORKLOADS, Workload

SETTLING_STEPS = 40
ROUND_STEPS = 5
DEFAULT_STEPS, ALLOWED_SHARE, ALLOWED_ONCE = 400, 0.01, 0.25
LONG_RUN = 20_000

PEERS = {
    "torch-module-monitor, writing nothing": monitors.module_monitor,
    "torch-module-monitor, TensorBoard": partial(monitors.module_monitor, writes=True),
    "monitorch, TensorBoard": monitors.monitorch,
}


def race(
    workload: Workload,
    rows: Mapping[str, Monitor],
    rounds: list[int],
    device: str,
    may_fail: Collection[str] = (),
    compiled: bool = False,
) -> dict[str, Timing]:
    """Train under each monitor, and under none as the row "unwatched", taking turns."""
    jobs = {
        name: partial(monitors.train, workload, monitor, rounds, device=device, compiled=compiled)
        for name, monitor in {"unwatched": monitors.unwatched, **rows}.items()
    }
    return lockstep(jobs, device, may_fail=may_fail)


def steady_extras(
    workload: Workload, rows: Mapping[str, Monitor], rounds: int, device: str, may_fail: Collection[str] = ()
) -> dict[str, Extra | str]:
    """Each row's extra time per step once it has settled, or the error that stopped it."""
    timings = race(workload, rows, [SETTLING_STEPS] + [ROUND_STEPS] * rounds, device, may_fail)
    plain = timings.pop("unwatched").laps[2:-1]
    return {
        name: timing.error or Extra.between(timing.laps[2:-1], plain, ROUND_STEPS) for name, timing in timings.items()
    }


def against_default_budget(what: str, timings: Mapping[str, Timing]) -> Result:
    plain = sum(timings["unwatched"].laps)
    extra = sum(timings["watched"].laps) - plain
    return at_most(
        what, extra, ALLOWED_SHARE * plain + ALLOWED_ONCE, "{:.2f} s", f"{extra / plain:+.1%} on {plain:.1f} s"
    )


def peers(options: Options) -> Iterator[Result]:
    """extra time per recorded step, ± its standard error"""
    ours = {"plain step": monitors.watched_every_step, "detailed step": monitors.watched_in_detail}
    rows = {"floor": monitors.floor, **PEERS, **ours}
    for model in options.models("mlp", "resnet", "llama"):
        extras = steady_extras(WORKLOADS[model], rows, 40 if model == "mlp" else 16, options.device, may_fail=PEERS)
        for name, extra in extras.items():
            figure = str(extra) if isinstance(extra, Extra) else f"fails: {extra.strip().splitlines()[-1][:100]}"
            yield Result(f"{model}: {name}", figure)
        cheapest = min(extras[name].seconds for name in PEERS if isinstance(extras[name], Extra))
        # On the MLP, half of the cheapest peer's time is about the floor.
        for name, limit in zip(ours, (0.6 if model == "mlp" else 0.5, 1.0), strict=True):
            ratio = extras[name].seconds / cheapest if cheapest > 0 else float("inf")
            yield at_most(f"{model}: {name} / cheapest peer", ratio, limit, "{:.2f}")


def default(options: Options) -> Iterator[Result]:
    """extra time of 400 steps at default settings, attaching and closing included; 1% + 0.25 s is allowed"""
    for model in options.models("mlp", "mlp-with-alarm", "llama"):
        rounds = [ROUND_STEPS] * (DEFAULT_STEPS // ROUND_STEPS)
        timings = race(WORKLOADS[model], {"watched": monitors.watched}, rounds, options.device)
        watched, plain = timings["watched"].laps, timings["unwatched"].laps
        settled = 1 + SETTLING_STEPS // ROUND_STEPS
        first = sum(watched[1:settled]) - sum(plain[1:settled])
        parts = f"{watched[0]:.3f} s, {first:+.3f} s, {watched[-1]:.3f} s"
        yield Result(f"{model}: attaching, first {SETTLING_STEPS} steps, closing", parts)
        yield Result(f"{model}: later steps", str(Extra.between(watched[settled:-1], plain[settled:-1], ROUND_STEPS)))
        yield against_default_budget(f"{model}: in all", timings)


def compiled(options: Options) -> Iterator[Result]:
    """extra time under torch.compile at default settings"""
    steps = LONG_RUN if options.full else 501
    is_recorded = partial(monitors.is_recorded, compiled=True)
    alike = (list(own) for _, own in groupby(range(SETTLING_STEPS, steps), is_recorded))
    later = [own[start : start + ROUND_STEPS] for own in alike for start in range(0, len(own), ROUND_STEPS)]
    rounds = [SETTLING_STEPS, *map(len, later)]
    for model in options.models("mlp", "llama"):
        # Fills the compiler's cache on disk, which would otherwise favour whichever twin comes second.
        race(WORKLOADS[model], {}, [1], options.device, compiled=True)
        timings = race(WORKLOADS[model], {"watched": monitors.watched}, rounds, options.device, compiled=True)
        watched, plain = timings["watched"].laps, timings["unwatched"].laps
        total, extra = sum(plain), sum(watched) - sum(plain)
        once = sum(watched[:2]) - sum(plain[:2]) + watched[-1]
        yield Result(f"{model}: attaching, first {SETTLING_STEPS} steps and closing", f"{once:+.2f} s")
        for kind, recorded in (("unrecorded", False), ("recorded", True)):
            laps = {lap: len(own) for lap, own in enumerate(later, 2) if is_recorded(own[0]) == recorded}
            each = Extra.between(*([times[lap] / count for lap, count in laps.items()] for times in (watched, plain)))
            yield Result(f"{model}: {kind} step", str(each))
            remaining = sum(is_recorded(step) == recorded for step in range(steps, LONG_RUN))
            total, extra = total + remaining * each.baseline, extra + remaining * each.seconds
        how = "run in full" if options.full else f"{steps} steps run, the rest computed from the two figures above"
        yield at_most(f"{model}: {LONG_RUN:,} steps", extra / total, ALLOWED_SHARE, "{:+.2%}", how)
