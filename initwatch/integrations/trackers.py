"""Sends the verdict and the findings, as text, to Weights & Biases and MLflow."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from initwatch.announce import say
from initwatch.display.terminal import report_text
from initwatch.display.text import verdict
from initwatch.findings import Finding
from initwatch.watcher import Watcher
from initwatch.wording import printable

VERDICT, FINDINGS = "initwatch/verdict", "initwatch/findings"
MLFLOW_TAG_LENGTH = 5000
"""The most that every MLflow store takes."""

Send = Callable[[str, str], None]
"""Takes the one-sentence verdict and the whole text, each of which replaces the one before."""


def to_wandb(run: Any) -> Send:
    # The summary, unlike `run.log`, does not advance the run's step.
    return lambda sentence, text: run.summary.update({VERDICT: sentence, FINDINGS: text})


def to_mlflow(client: Any, run_id: str) -> Send:
    def send(sentence: str, text: str) -> None:
        client.set_tag(run_id, VERDICT, sentence[:MLFLOW_TAG_LENGTH])
        client.log_text(run_id, text, f"{FINDINGS}.txt")

    return send


class Trackers:
    """Keeps the trackers' text up to date. One that fails is dropped, and training goes on."""

    def __init__(self, senders: Iterable[Send] = ()) -> None:
        self._senders = list(senders)
        self._sent: tuple[list[Finding], bool] | None = None

    def update(self, watcher: Watcher) -> None:
        """Send after the first step, whenever the findings change, and once the watcher has closed."""
        if not self._senders or not (watcher.steps_seen or watcher.findings or watcher.closed):
            return
        if (state := (watcher.findings, watcher.closed)) == self._sent:
            return
        self._sent, report = state, watcher.report()
        sentence, text = verdict(report), report_text(report, table=False)
        self._senders = list(filter(partial(_was_sent, sentence, text), self._senders))


def _was_sent(sentence: str, text: str, send: Send) -> bool:
    try:
        send(sentence, text)
    except Exception as error:
        say(logging.WARNING, printable(f"The experiment tracker gets no more findings, as it raised {error!r}"))
        return False
    return True
