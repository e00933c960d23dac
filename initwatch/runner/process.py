"""The runner's part in one process, from before torch is imported to the verdict at exit."""

from __future__ import annotations

import os
import shlex
import sys
import time
import traceback
from multiprocessing.util import Finalize
from typing import TYPE_CHECKING, NoReturn

from initwatch.runner import children
from initwatch.runner.imports import after_import
from initwatch.runner.options import Options
from initwatch.wording import counted, printable

if TYPE_CHECKING:
    from initwatch.runner.discovery import Discovery

CHILD_STATUS = 86
STOPPED_IN_A_CHILD: dict[object, int] = {CHILD_STATUS: 0, CHILD_STATUS + 1: 1}
"""Its exit status -> ours. A child that we stop must seem to fail, or its launcher would wait for its results."""


class Process:
    """`is_main` is false in the processes that multiprocessing starts."""

    def __init__(self, options: Options, is_main: bool = False) -> None:
        self.options, self.is_main = options, is_main
        self._discovery: Discovery | None = None
        self._began = time.time()
        self._rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))
        self._is_finished = self._has_failed = False
        children.follow_spawns(Process, options)
        children.follow_ranks(options)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._become_child)
        after_import("torch", self._discover)

    def training_begins(self, rank: int) -> None:
        self._rank = str(rank)
        if not self.is_main:  # multiprocessing ends its children without calling their exit handlers
            Finalize(None, self.finish, exitpriority=0)

    def stop_after(self, steps: int) -> None:
        if self.options.steps is not None and steps >= self.options.steps:
            self.stop(f"after {counted(steps, 'step')}, as --steps asks", 0)

    def stop(self, reason: str, status: int) -> NoReturn:
        self._tell(f"stopping the program {reason}.")
        raise SystemExit(status if self.is_main else CHILD_STATUS + status) from None

    def fail(self, error: Exception) -> None:
        self._has_failed = True
        details = "".join(traceback.format_exception(error))
        self._tell(f"The search for networks hit a fault of its own, and the program goes on.\n{details}")

    def finish(self) -> None:
        """Close the watchers and give the verdict."""
        if self._is_finished:
            return
        self._is_finished, runs = True, self._discovery and self._discovery.runs
        for verdict in runs.finish() if runs else ():
            self._tell(verdict)
        if self._has_failed:
            self._tell("The search for networks ended early, so some may not have been watched.")
        if not self.is_main:
            return
        if (runs and runs.named) or self._children_wrote_logs():
            logs = printable(shlex.quote(self.options.log_dir))
            self._tell(f"To see the findings in full: initwatch report {logs}")
            self._tell(f"To see the charts: tensorboard --logdir {logs}")
        elif not self._has_failed and not (runs and runs.script_watches):
            self._tell("The program was not seen to train a torch.nn.Module, so nothing was checked.")

    def _discover(self) -> None:
        try:
            from initwatch.runner.discovery import Discovery

            self._discovery = Discovery(self)
        except Exception as error:  # this runs inside the program's `import torch`
            self.fail(error)

    def _become_child(self) -> None:
        self.is_main = self._is_finished = False
        if self._discovery is not None:
            self._discovery.start_afresh()

    def _children_wrote_logs(self) -> bool:
        if "://" not in self.options.log_dir and not os.path.isdir(self.options.log_dir):
            return False
        from fsspec.core import url_to_fs

        store, path = url_to_fs(self.options.log_dir)
        return any(store.modified(file).timestamp() >= int(self._began) for file in store.find(path))

    def _tell(self, text: str) -> None:
        """Write to standard error, whatever the program has done to `logging`. Of several ranks, the first speaks."""
        if self._rank == "0" and sys.stderr is not None and not sys.stderr.closed:
            print(f"initwatch: {text}", file=sys.stderr, flush=True)
