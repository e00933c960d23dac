"""Carries the runner into the processes that a program starts in order to train."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from multiprocessing import spawn
from typing import Any

from initwatch.runner.options import Options


def follow_spawns(start: Callable[[Options], object], options: Options) -> None:
    """Have multiprocessing's spawned processes call `start(options)` before they import the script."""
    prepare = spawn.get_preparation_data

    @wraps(prepare)
    def get_preparation_data(name: str) -> dict[str, Any]:
        return {**prepare(name), "initwatch": _CallWhenUnpickled(start, options)}

    spawn.get_preparation_data = get_preparation_data


class _CallWhenUnpickled:
    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._call


def follow_ranks(options: Options) -> None:
    """Put `initwatch run` into the commands by which a launcher, such as Lightning's, starts the other ranks."""
    launch = subprocess.Popen.__init__

    @wraps(launch)
    def __init__(self: Any, args: Any, *others: Any, **keywords: Any) -> None:
        rank = (keywords.get("env") or os.environ).get("LOCAL_RANK")
        if rank not in (None, os.environ.get("LOCAL_RANK")) and isinstance(args, list | tuple):
            args = _under_the_runner(args, options)
        launch(self, args, *others, **keywords)

    subprocess.Popen.__init__ = __init__  # type: ignore[method-assign]


def _under_the_runner(command: Sequence[Any], options: Options) -> Sequence[Any]:
    """Leaves alone any command but `python [-u] SCRIPT ...` and `python [-u] -m MODULE ...`."""
    start = 2 if list(command[1:2]) == ["-u"] else 1
    python, program = list(command[:start]), list(command[start:])
    is_plain = bool(program) and (program[0] == "-m" or not str(program[0]).startswith("-"))
    if python[:1] != [sys.executable] or not is_plain or program[:2] == ["-m", "initwatch"]:
        return command
    return [*python, "-m", "initwatch", "run", *options.as_arguments(), *program]
