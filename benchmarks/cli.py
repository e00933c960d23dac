"""The command line that the benchmarks of diagnosis share: each miss as it happens, then the totals."""

from __future__ import annotations

import argparse
import logging
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch

from benchmarks import scoring
from benchmarks.case import Case
from benchmarks.scoring import Mark

Job = Callable[[Any, int], Iterator[Mark]]
Commands = Mapping[str, tuple[Job, Sequence[Any]]]
"""Subcommand -> the job, and the named things to run it on."""


def case_commands(cases: Sequence[Case]) -> Commands:
    return {job.__name__: (job, cases) for job in (scoring.labels, scoring.diagnose, scoring.repair)}


def main(description: str, commands: Commands) -> int:
    args = _parse(description, commands)
    job, cases = commands[args.command]
    if args.command == "repair":
        job = partial(job, methods=args.methods)
    seeds = args.seed or ([0, 1] if args.command == "labels" else [0])
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)

    began, marks = time.perf_counter(), []
    cases = [case for case in cases if not args.names or case.name in args.names]
    for case, seed in product([case for case in cases if not args.group or case.group in args.group], seeds):
        for mark in _guarded(job, case, seed):
            marks.append(mark)
            if args.verbose or (mark.binding and not mark.passed):
                verdict = "ok  " if mark.passed else "MISS"
                print(f"{verdict} {case.name} (seed {seed}): {mark.question}: {mark.detail}", flush=True)

    print(f"\nTotals for seeds {seeds}, in {time.perf_counter() - began:.0f} s")
    for question in sorted({mark.question for mark in marks}):
        results = [mark.passed for mark in marks if mark.question == question]
        print(f"  {question:<44}{sum(results):>4}/{len(results)}")
    return int(any(mark.binding and not mark.passed for mark in marks))


def _guarded(job: Job, case: Any, seed: int) -> Iterator[Mark]:
    """One case's crash is a miss, and must not hide the others' results."""
    crash = ""
    try:
        yield from job(case, seed)
    except Exception:
        crash = traceback.format_exc(limit=-3)
    yield Mark("runs without an exception", not crash, crash)


def _parse(description: str, commands: Commands) -> argparse.Namespace:
    def method_list(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(scoring.METHODS):
            raise argparse.ArgumentTypeError(f"unknown method: {', '.join(sorted(unknown))}")
        return text.split(",")

    parser = argparse.ArgumentParser(description=description)
    parser.set_defaults(group=None)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, (job, cases) in commands.items():
        command = subparsers.add_parser(name, help=job.__doc__, description=job.__doc__)
        command.add_argument("names", nargs="*", metavar="CASE", help="only these cases")
        command.add_argument("--seed", type=int, action="append", help="repeatable; default 0, and 1 too for labels")
        command.add_argument("-v", "--verbose", action="store_true", help="print passes and the baselines' misses too")
        if groups := sorted({case.group for case in cases if hasattr(case, "group")}):
            command.add_argument("--group", choices=groups, action="append", help="repeatable; only these groups")
        if name == "repair":
            every = ",".join(scoring.METHODS)
            command.add_argument("--methods", type=method_list, default=every, help=f"default: {every}")
    args = parser.parse_args()
    known = [case.name for case in commands[args.command][1]]
    if unknown := set(args.names) - set(known):
        parser.error(f"no case named {', '.join(sorted(unknown))}; there are: {', '.join(known)}")
    return args
