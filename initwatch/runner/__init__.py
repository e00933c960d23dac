"""`initwatch run`: runs an unedited program as `python` would, and watches the networks that it trains."""

from __future__ import annotations

import atexit
from collections.abc import Sequence

from initwatch.runner import interpreter
from initwatch.runner.options import parse
from initwatch.runner.process import STOPPED_IN_A_CHILD, Process


def main(arguments: Sequence[str]) -> int:
    """`arguments` are those after `initwatch run`. The program's own exit, or its error, passes through."""
    options, program = parse(arguments)
    process = Process(options, is_main=True)
    atexit.register(process.finish)  # the first to be registered runs last, after the program's threads and handlers
    try:
        interpreter.execute(program)
    except SystemExit:
        if not interpreter.has_found_the_program():
            atexit.unregister(process.finish)
        raise
    except BaseException as error:
        if (status := STOPPED_IN_A_CHILD.get(getattr(error, "exit_code", None))) is not None:
            return status
        interpreter.print_uncaught(error)
        if isinstance(error, KeyboardInterrupt):
            process.finish()  # an import in an exit handler can make Python forget to end by the signal
        raise
    return 0
