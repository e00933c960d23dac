"""The `initwatch` command. Only `initwatch run` imports torch."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from initwatch.display import manual
from initwatch.display.terminal import report_text
from initwatch.display.text import active_alarms
from initwatch.wording import printable, wrapped

SOUND, ALARM, CANNOT_TELL = 0, 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] == ["run"]:  # before argparse, which would take the script's own options for ours
        from initwatch import runner

        return runner.main(arguments[1:])
    options = _parser().parse_args(arguments)
    try:
        if options.command == "explain":
            return _explain(options.rule)
        return _report(list(dict.fromkeys(options.logdirs)), options.html, options.json)
    except (OSError, ValueError, ImportError) as error:  # the last two: fsspec does not know the URL's scheme
        print(f"initwatch: {printable(str(error))}", file=sys.stderr)
        return CANNOT_TELL


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="initwatch", description="Find out why a PyTorch model will not train.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help="run a training script, watched, with no edit to it")
    report = commands.add_parser(
        "report",
        help="print the findings of recorded runs, or compare runs",
        description="Print the findings of the runs under a directory. Given several, compare each with the first.",
        epilog="Exit status: 1 if any run has an active alarm; else 2 if a run was not seen whole or cannot be read; "
        "else 0.",
    )
    report.add_argument("logdirs", metavar="LOGDIR", nargs="+", help="a run, a directory of runs, or an fsspec URL")
    report.add_argument("--html", metavar="FILE", type=Path, help="also write a self-contained HTML report")
    report.add_argument("--json", action="store_true", help="print JSON instead of text")
    explain = commands.add_parser(
        "explain",
        help="print a rule's page, or the list of rules",
        description="Print what a rule looks for, why that matters and what to do about it.",
    )
    explain.add_argument("rule", metavar="RULE", nargs="?", help="as a finding names it; leave it out for the list")
    return parser


def _explain(rule: str | None) -> int:
    pages = manual.pages()
    if rule is None:
        lines = [line for name in pages for line in (name, *wrapped(manual.summary(name), "    "))]
        _print("\n".join([*lines, "", "For a rule's whole page: initwatch explain RULE"]))
    elif rule not in pages:
        guesses = " or ".join(get_close_matches(rule.lower(), pages))
        hint = f"Did you mean {guesses}? " if guesses else ""
        raise ValueError(f"there is no rule named {rule!r}. {hint}`initwatch explain` lists them all.")
    elif sys.stdout.isatty():
        from rich.console import Console
        from rich.markdown import Markdown

        Console().print(Markdown(pages[rule]))
    else:
        _print(pages[rule].rstrip())
    return SOUND


def _report(logdirs: Sequence[str], html: Path | None, as_json: bool) -> int:
    # Late, so that the other commands start at once.
    from initwatch.comparison import compare, comparison_text
    from initwatch.tensorboard.reader import LogDirectory

    is_comparison = len(logdirs) > 1
    runs = [run for path in logdirs for run in LogDirectory(path, path if is_comparison else "").read().values()]
    reports = {run.name: run.report() for run in runs}
    has_alarm = any(active_alarms(report.findings) for report in reports.values())
    comparisons = [compare(runs[0], run) for run in runs[1:] if is_comparison]
    if html:
        from initwatch.tensorboard.report_file import report_document

        html.write_text(report_document(f"initwatch: {', '.join(logdirs)}", runs), encoding="utf-8")
    if as_json:
        result = {"ok": all(reports.values()), "runs": {name: report.to_dict() for name, report in reports.items()}}
        compared = {"comparisons": [comparison.to_dict() for comparison in comparisons]} if comparisons else {}
        _print(json.dumps(result | compared, indent=2))
    elif list(reports) == ["."]:
        _print(report_text(reports["."]))
    else:
        sections = [(printable(name), report_text(report, table=len(runs) == 1)) for name, report in reports.items()]
        sections += [("Comparison", comparison_text(runs, comparisons))] if comparisons else []
        _print("\n\n".join(f"== {title} ==\n{text}" for title, text in sections))
    return ALARM if has_alarm else SOUND if all(reports.values()) else CANNOT_TELL


def _print(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a layer's name need not fit the terminal's encoding
    try:
        print(text, flush=True)
    except BrokenPipeError:  # `| head` has seen enough; Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
