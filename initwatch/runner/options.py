"""The command line of `initwatch run`."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from initwatch.findings import SEVERITIES, Severity


@dataclass(frozen=True)
class Options:
    log_dir: str
    """A URL or an absolute path, as the program may change its directory."""
    every: int | None = None
    steps: int | None = None
    stop_on: Severity | None = None

    def as_arguments(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={value}" for name, value in vars(self).items() if value is not None]


@dataclass(frozen=True)
class Program:
    """What follows `python` on a command line."""

    target: str
    is_module: bool
    arguments: Sequence[str]


def parse(arguments: Sequence[str]) -> tuple[Options, Program]:
    """Our options end at the script or at `-m`. All that follows is the program's, whatever it looks like."""
    parser, start = _parser(), 0
    while start < len(arguments) and arguments[start].startswith("-") and not _ends_options(arguments[start]):
        start += 1 if "=" in arguments[start] else 2
    ours, rest = parser.parse_args(arguments[:start]), list(arguments[start:])
    is_module = bool(rest) and rest[0].startswith("-m")
    if rest[:1] in (["-m"], ["--"]):
        del rest[0]
    elif is_module:
        rest[0] = rest[0].removeprefix("-m")
    if not rest:
        parser.error("name a script, or a module after -m")
    log_dir = ours.log_dir or os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{os.urandom(4).hex()}")
    if "://" not in log_dir:
        log_dir = os.path.abspath(os.path.expanduser(log_dir))
        nearest = next(path for path in (Path(log_dir), *Path(log_dir).parents) if os.path.exists(path))
        if ours.log_dir and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            parser.error(f"--log-dir cannot be written to: {str(nearest)!r} is not a writable directory")
    return Options(log_dir, ours.every, ours.steps, ours.stop_on), Program(rest[0], is_module, rest[1:])


def _ends_options(argument: str) -> bool:
    return argument == "--" or argument.startswith("-m")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="initwatch run",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a Python program as `python` would, and watch every network that it trains.",
        epilog="The exit status is the program's own; 0 after --steps, and 1 after --stop-on.",
        allow_abbrev=False,
    )
    parser.add_argument("--log-dir", metavar="DIR", help="where the logs go; default: a new folder under runs/")
    parser.add_argument("--every", metavar="N", type=_count, help="record per-layer statistics every N steps")
    parser.add_argument("--steps", metavar="N", type=_count, help="stop the program after N training steps")
    parser.add_argument("--stop-on", choices=SEVERITIES, help="stop the program at a finding this severe")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more, not {text!r}")
    return int(text)
