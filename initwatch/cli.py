"""The `initwatch` command. It never imports torch."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from initwatch.display.terminal import report_text
from initwatch.display.text import active_alarms, printable
from initwatch.report import Report

NO_ALARM, ALARM, CANNOT_TELL = 0, 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return _report(options.logdir, options.html, options.json)
    except (OSError, ValueError, ImportError) as error:  # the last two: fsspec does not know the URL's scheme
        print(f"initwatch: {printable(str(error))}", file=sys.stderr)
        return CANNOT_TELL


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="initwatch", description="Read what initwatch recorded.")
    report = parser.add_subparsers(dest="command", required=True).add_parser(
        "report",
        help="print the findings of the runs under a directory",
        description="Print the findings of the runs under a directory.",
        epilog="Exit status: 0 if all is sound, 1 for an active alarm in any run, else 2 if a run was not seen whole.",
    )
    report.add_argument("logdir", metavar="LOGDIR", help="a run, a directory of runs, or an fsspec URL")
    report.add_argument("--html", metavar="FILE", type=Path, help="also write a self-contained HTML report")
    report.add_argument("--json", action="store_true", help="print JSON instead of text")
    return parser


def _report(logdir: str, html: Path | None, as_json: bool) -> int:
    from initwatch.tensorboard.reader import LogDirectory  # late, so that --help is instant

    directory = LogDirectory(logdir)
    runs = directory.runs()
    if not runs:
        raise OSError(f"no initwatch run under {logdir!r}" if directory.exists() else f"{logdir!r} does not exist")
    reports = {name: run.report() for name, run in runs.items()}
    has_alarm = any(active_alarms(report.findings) for report in reports.values())
    if not has_alarm and not any(report.layers for report in reports.values()):
        notes = dict.fromkeys(note for report in reports.values() for note in report.notes)
        raise OSError(" ".join([f"no step could be read under {logdir!r}.", *notes]))

    if html:
        from initwatch.tensorboard.run_views import report_document

        html.write_text(report_document(f"initwatch: {logdir}", list(runs.values())), encoding="utf-8")
    _print(_json(reports) if as_json else _text(reports))
    return ALARM if has_alarm else NO_ALARM if all(reports.values()) else CANNOT_TELL


def _json(reports: dict[str, Report]) -> str:
    runs = {name: report.to_dict() for name, report in reports.items()}
    return json.dumps({"ok": all(report.ok for report in reports.values()), "runs": runs}, indent=2)


def _text(reports: dict[str, Report]) -> str:
    if list(reports) == ["."]:
        return report_text(reports["."])
    return "\n\n".join(
        f"== {printable(name)} ==\n{report_text(report, table=len(reports) == 1)}" for name, report in reports.items()
    )


def _print(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a layer's name need not fit the terminal's encoding
    try:
        print(text, flush=True)
    except BrokenPipeError:  # `| head` has seen enough; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
