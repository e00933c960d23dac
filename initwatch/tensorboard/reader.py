"""Finds the runs under a directory, and joins the files of a restarted run into one history.

It reads the files itself, as TensorBoard's loaders keep only 10 or 100 steps of a tag, chosen at random.
"""

from __future__ import annotations

import os
import posixpath
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from initwatch.findings import Finding
from initwatch.records import FIGURES, SECONDARY_FIGURES, LayerStats, StepRecord
from initwatch.report import Report
from initwatch.tensorboard.event_file import Entry, EventFile, merged_order
from initwatch.tensorboard.format import Figures


class Run:
    """A directory's event files. A later file replaces what earlier ones hold from its first step on."""

    def __init__(self, name: str, files: Sequence[EventFile]) -> None:
        self.name = name
        self.revision = sum(file.size for file in files)
        self.started_at = max(file.opened_at for file in files)
        self.findings: list[Finding] = []
        self._located: dict[int, tuple[EventFile, Entry]] = {}
        files = sorted(files, key=lambda file: (file.opened_at, file.path))
        for file in files:
            if file.entries or file.findings:
                self._continue_with(file)
        # What came before a file that cannot be read at all may be long out of date.
        if files[-1].problem and not files[-1].entries:
            self._located, self.findings = {}, []
        self.notes = (*files[-1].notes, *dict.fromkeys(file.problem for file in files if file.problem))
        self.steps = list(self._located)
        self.detailed_steps = [step for step, (_, entry) in self._located.items() if entry.detailed]
        self.layers: list[str] = []
        for file in dict.fromkeys(file for file, _ in self._located.values()):
            self.layers = merged_order(self.layers, list(file.kinds))

    def record(self, step: int) -> StepRecord:
        file, entry = self._located[step]
        [figures] = file.figures([entry])
        cells = figures.values.astype(object)
        cells[~figures.measured] = None
        names = [file.names[index] for index in entry.order]
        layers = {
            name: LayerStats(**dict(zip(FIGURES, row, strict=True)), kind=file.kinds[name])
            for name, row in zip(names, cells.tolist(), strict=True)
        }
        return StepRecord(step, layers, entry.detailed, entry.replayed, entry.loss, entry.grad_norm)

    def report(self, step: int | None = None) -> Report:
        """The layers as last recorded by `step`, or in the end, with all of the run's findings."""
        if not self.steps:
            return Report(findings=self.findings, notes=self.notes)
        record = self.record(self.steps[-1] if step is None else last_by(self.steps, step))
        layers, detail_step = dict(record.layers), None
        if not record.detailed and self.detailed_steps and self.detailed_steps[0] < record.step:
            detail_step = last_by(self.detailed_steps, record.step)
            for name, stats in self.record(detail_step).layers.items():
                if name in layers:
                    layers[name] = replace(layers[name], **{f: getattr(stats, f) for f in SECONDARY_FIGURES})
        return Report(layers, self.findings, record.step, record.replayed, detail_step, self.notes)

    def history(self, figure: str, steps: Sequence[int]) -> Figures:
        """One figure, with a row for each of `layers` and a column for each of `steps`."""
        shape, source = (len(self.layers), len(steps)), FIGURES.index(figure)
        history = Figures(np.full(shape, np.nan), np.zeros(shape, bool))
        row_of = {name: row for row, name in enumerate(self.layers)}
        for file, group in groupby(range(len(steps)), lambda column: self._located[steps[column]][0]):
            columns = list(group)
            entries = [self._located[steps[column]][1] for column in columns]
            rows = np.array([row_of.get(name, -1) for name in file.names], int)
            for column, entry, figures in zip(columns, entries, file.figures(entries), strict=True):
                history.values[rows[entry.order], column] = figures.values[:, source]
                history.measured[rows[entry.order], column] = figures.measured[:, source]
        return history

    def _continue_with(self, file: EventFile) -> None:
        start = min([file.start_step, *(entry.step for entry in file.entries[:1])])
        self._located = {step: place for step, place in self._located.items() if step < start}
        self._located.update((entry.step, (file, entry)) for entry in file.entries)
        earlier = [finding for finding in self.findings if finding.step < start]
        if file.findings is None:
            self.findings = earlier
            return
        # The resumed watcher's list says what is active. What it does not repeat is kept as history.
        repeated = {(finding.rule, finding.step) for finding in file.findings}
        active = {finding.rule for finding in file.findings if finding.is_active}
        self.findings = list(file.findings)
        for finding in earlier:
            was_active = finding.cleared_step is None or finding.cleared_step > start
            if (finding.rule, finding.step) not in repeated and not (was_active and finding.rule in active):
                self.findings.append(replace(finding, cleared_step=start) if was_active else finding)


class LogDirectory:
    """A path or an fsspec URL. It remembers how far it has read, so asking again is cheap."""

    def __init__(self, location: str | os.PathLike[str], prefix: str = "") -> None:
        self._prefix = prefix
        location = os.fspath(location)
        if "://" in location:
            self._filesystem, root = url_to_fs(location)
        else:
            self._filesystem = LocalFileSystem()
            root = os.path.abspath(os.path.expanduser(location)).replace(os.sep, "/")
        self._root = root
        self._files: dict[str, EventFile] = {}
        self._runs: dict[str, Run] = {}

    def exists(self) -> bool:
        return bool(self._filesystem.exists(self._root))

    def runs(self) -> dict[str, Run]:
        """By name, which is the directory's path from the root, after `prefix`, as in TensorBoard."""
        self._filesystem.invalidate_cache()
        known, self._files = self._files, {}
        by_run = defaultdict(list)
        for path, size in self._event_files(self._root, set()):
            file = known[path] if path in known and size >= known[path].size else EventFile(self._filesystem, path)
            self._files[path] = file
            file.catch_up(size)
            if file.is_ours:
                name = "." if path == self._root else posixpath.relpath(posixpath.dirname(path), self._root)
                by_run[posixpath.normpath(posixpath.join(self._prefix, name))].append(file)
        self._runs = {name: self._current(name, by_run[name]) for name in sorted(by_run)}
        return self._runs

    def _current(self, name: str, files: list[EventFile]) -> Run:
        run = self._runs.get(name)
        state = (sum(file.size for file in files), max(file.opened_at for file in files))
        return run if run and (run.revision, run.started_at) == state else Run(name, files)

    def _event_files(self, directory: str, ancestors: set[str]) -> Iterator[tuple[str, int]]:
        real = os.path.realpath(directory)  # links are followed, but not in circles
        if real in ancestors:
            return
        try:
            entries = self._filesystem.ls(directory, detail=True)
        except OSError:  # not there yet, just deleted, or not ours to read
            return
        for entry in entries:
            path, is_link = entry["name"], entry.get("islink")
            if entry["type"] == "directory" or (is_link and self._filesystem.isdir(path)):
                yield from self._event_files(path, ancestors | {real})
            elif "tfevents" in posixpath.basename(path) and (entry["type"] == "file" or self._filesystem.isfile(path)):
                yield path, entry["size"]


def last_by(steps: Sequence[int], step: int) -> int:
    """The last of `steps` that is not after `step`, or else the first."""
    return steps[max(bisect_right(steps, step) - 1, 0)]
