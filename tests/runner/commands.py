"""Runs a program with and without `initwatch run`, and reads back what that left."""

import atexit
import json
import multiprocessing
import os
import runpy
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

SCRIPTS = Path(__file__).with_name("scripts")
SECONDS = 300
LOGS = "logs"
IMPORTED_ONCE = ["torch._dynamo", "initwatch.watcher", "lightning.pytorch", "transformers.trainer"]


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def runs(self):
        """Each run's report, by name."""
        from initwatch.tensorboard.reader import LogDirectory

        return {name: run.report() for name, run in LogDirectory(LOGS).runs().items()}

    @property
    def causes(self):
        """The causes of each run's alarms, root cause first."""
        return {name: [f.cause for f in report.findings if f.is_alarm] for name, report in self.runs.items()}


def write(source, name="program.py"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(dedent(source), encoding="utf-8")
    return name


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=SECONDS, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)


def initwatch_run(*arguments, **options):
    return python("-m", "initwatch", "run", "--log-dir", LOGS, *arguments, **options)


def forked(*arguments, watched=True):
    """As `initwatch_run` or `python`, in a fork of a process that has paid for the imports already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(IMPORTED_ONCE)
    # By name, as the child cannot import this module under the one that pytest gave it.
    task = json.dumps([os.getcwd(), watched, list(map(str, arguments))])
    child = context.Process(target=runpy.run_path, args=(__file__, {"TASK": task}, "forked"))
    child.start()
    child.join(SECONDS)
    child.kill()
    return Outcome(child.exitcode, Path("stdout").read_text("utf-8"), Path("stderr").read_text("utf-8"))


def _act_as_a_new_process(folder, watched, arguments):
    from initwatch import runner

    os.chdir(folder)
    for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream.fileno())
    sys.path[:0] = [str(SCRIPTS)] * 2  # the runner replaces the first
    try:
        if watched:
            sys.exit(runner.main(["--log-dir", LOGS, *arguments]))
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()


if __name__ == "forked":
    _act_as_a_new_process(*json.loads(globals()["TASK"]))
