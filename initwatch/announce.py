"""Tell the user, through `logging`, without tearing a progress bar."""

from __future__ import annotations

import logging
import sys

from tqdm import tqdm

from initwatch.findings import Finding
from initwatch.wording import printable

LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}

logger = logging.getLogger("initwatch")


class _UnlessConfigured(logging.Handler):
    """Python's own last resort drops INFO, and with it the line that says that the start is sound."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not (logger.propagate and logging.getLogger().handlers):
            print(self.format(record), file=sys.stderr)  # looked up now: a live display may have redirected it


logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def say(level: int, text: str, error: BaseException | None = None) -> None:
    if logger.isEnabledFor(level):
        # Without the lock, which is a multiprocessing one that would fix the process's start method.
        with tqdm.external_write_mode(file=sys.stderr, nolock=True):
            logger.log(level, "initwatch: %s", text, exc_info=error)


def announce(finding: Finding) -> None:
    if finding.is_active:
        say(LEVELS[finding.severity], str(finding))
    else:
        say(
            logging.INFO,
            printable(f"{finding.rule}, found at step {finding.step}, has cleared at step {finding.cleared_step}."),
        )
