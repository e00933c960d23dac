"""One run as its logs tell it: the files of all its restarts, joined into one history."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from initwatch.findings import Finding
from initwatch.records import BLOCK_MARK, STATISTICS, LayerStats, StepPoint, StepRecord
from initwatch.report import Report
from initwatch.tensorboard.event_file import Entry, EventFile, merged_order
from initwatch.tensorboard.format import POINT, StatisticArrays, pack_point


class Run:
    """A directory's event files. A later file replaces what earlier ones hold from its first step on."""

    def __init__(self, name: str, files: Sequence[EventFile]) -> None:
        self.name = name
        self.revision = revision(files)
        self.findings: list[Finding] = []
        """All that were raised, cleared ones included."""
        self.points = np.zeros(0, POINT)
        """The loss and the learning rate of every step."""
        self._located: dict[int, tuple[EventFile, Entry]] = {}
        files = sorted(files, key=lambda file: (file.opened_at, file.path))
        self.first_started_at, self.started_at = files[0].opened_at, files[-1].opened_at
        flawed: list[EventFile] = []
        for file in files:
            if file.last_step >= 0 or file.findings:
                start = self._continue_with(file)
                # A restart makes good what an earlier watcher missed only by going over those steps again.
                flawed = [earlier for earlier in flawed if start > max(earlier.last_step + 1, earlier.start_step)]
            if file.problem or not file.is_complete:
                flawed.append(file)
        # What came before a file that cannot be read at all may be long out of date.
        if files[-1].problem and files[-1].last_step < 0:
            self._located, self.findings, self.points = {}, [], self.points[:0]
        self.is_complete = not flawed
        notes = (note for file in (*flawed, files[-1]) for note in (*file.notes, file.problem) if note)
        self.notes = tuple(dict.fromkeys(notes))
        self.recorded_steps = [step for step, (_, entry) in self._located.items() if len(entry.order)]
        """Those that have per-layer statistics."""
        self.detailed_steps = [step for step in self.recorded_steps if self._located[step][1].detailed]
        rows: list[str] = []
        for file in dict.fromkeys(file for file, _ in self._located.values()):
            rows = merged_order(rows, list(file.kinds))
        self.layer_names = [name for name in rows if not name.endswith(BLOCK_MARK)]

    def __repr__(self) -> str:
        return f"<Run {self.name!r}: {len(self.points)} steps, {len(self.findings)} findings>"

    @cached_property
    def steps(self) -> list[dict[str, Any]]:
        """A flat dict for every step. `grad_norm` is known at recorded steps only."""
        norms = {step: entry.grad_norm for step, (_, entry) in self._located.items()}
        return [
            {
                "step": step,
                "loss": loss if has_loss else None,
                "learning_rate": rate if has_rate else None,
                "grad_norm": norms.get(step),
            }
            for step, loss, rate, has_loss, has_rate in self.points.tolist()
        ]

    @cached_property
    def layers(self) -> list[dict[str, Any]]:
        """A flat dict for every layer in every recorded step."""
        return [
            {"step": step, "layer": name, "kind": stats.kind, **{f: getattr(stats, f) for f in STATISTICS}}
            for step in self.recorded_steps
            for name, stats in self.record(step).layers.items()
        ]

    def record(self, step: int) -> StepRecord:
        file, entry = self._located[step]
        [statistics] = file.statistics([entry])
        cells = statistics.values.astype(object)
        cells[~statistics.measured] = None
        names = [file.names[index] for index in entry.order]
        layers: dict[str, LayerStats] = {}
        blocks: dict[str, LayerStats] = {}
        for name, row in zip(names, cells.tolist(), strict=True):
            stats = LayerStats(**dict(zip(STATISTICS, row, strict=True)), kind=file.kinds[name])
            (blocks if name.endswith(BLOCK_MARK) else layers)[name.removesuffix(BLOCK_MARK)] = stats
        return StepRecord(step, layers, entry.detailed, entry.replayed, entry.loss, entry.grad_norm, blocks=blocks)

    def report(self, step: int | None = None) -> Report:
        """The layers as last recorded by `step`, or in the end, with all of the run's findings."""
        record = detailed = None
        if self.recorded_steps:
            record = self.record(self.recorded_steps[-1] if step is None else last_by(self.recorded_steps, step))
            if not record.detailed and self.detailed_steps and self.detailed_steps[0] < record.step:
                detailed = self.record(last_by(self.detailed_steps, record.step))
        return Report.of(record, detailed, self.findings, self.notes, is_complete=self.is_complete)

    @cached_property
    def last_loss(self) -> float | None:
        known = np.flatnonzero(self.points["has_loss"])
        return float(self.points["loss"][known[-1]]) if len(known) else None

    @cached_property
    def went_non_finite(self) -> bool:
        rules = {fault.rule for finding in self.findings for fault in (finding, *finding.consequences)}
        return "non-finite" in rules or not np.isfinite(self.points["loss"][self.points["has_loss"]]).all()

    def summary(self) -> Report:
        """A report with the run's verdict and no statistics, for which no file is read."""
        layers = dict.fromkeys(self.layer_names, LayerStats())
        return Report(layers, self.findings, notes=self.notes, is_complete=self.is_complete)

    def history(self, statistic: str, steps: Sequence[int], names: Sequence[str]) -> StatisticArrays:
        """One statistic, with a row for each of `names` and a column for each of `steps`."""
        shape, source = (len(names) + 1, len(steps)), STATISTICS.index(statistic)  # a last row takes the other names
        values, measured = np.full(shape, np.nan), np.zeros(shape, bool)
        row_of = {name: row for row, name in enumerate(names)}
        for file, group in groupby(range(len(steps)), lambda column: self._located[steps[column]][0]):
            columns = list(group)
            entries = [self._located[steps[column]][1] for column in columns]
            rows = np.array([row_of.get(name, -1) for name in file.names], int)
            for column, entry, statistics in zip(columns, entries, file.statistics(entries), strict=True):
                values[rows[entry.order], column] = statistics.values[:, source]
                measured[rows[entry.order], column] = statistics.measured[:, source]
        return StatisticArrays(values[:-1], measured[:-1])

    def sample(self, steps: Sequence[int], count: int, also: Sequence[int] = ()) -> list[int]:
        """About `count` of `steps`, evenly spread, with the first, the last, and those of findings and of `also`."""
        if len(steps) <= count:
            return list(steps)
        even = (steps[round(index)] for index in np.linspace(0, len(steps) - 1, count))
        findings = sorted(self.findings, key=lambda finding: not finding.is_alarm)[:count]
        return sorted({*even, *(last_by(steps, step) for step in (*also, *(finding.step for finding in findings)))})

    def _continue_with(self, file: EventFile) -> int:
        """Replace the history from the file's first step on, and return that step."""
        points = _points_of(file)
        start = min([file.start_step, *points["step"][:1].tolist()])
        self.points = np.concatenate([self.points[self.points["step"] < start], points]) if len(self.points) else points
        self._located = {step: place for step, place in self._located.items() if step < start}
        self._located.update((entry.step, (file, entry)) for entry in file.entries)
        earlier = [finding for finding in self.findings if finding.step < start]
        if file.findings is None:
            self.findings = earlier
            return start
        # The resumed watcher's list says what is active. What it does not repeat is kept as history.
        repeated = {(finding.rule, finding.step) for finding in file.findings}
        active = {finding.rule for finding in file.findings if finding.is_active}
        self.findings = list(file.findings)
        for finding in earlier:
            was_active = finding.cleared_step is None or finding.cleared_step > start
            if (finding.rule, finding.step) not in repeated and not (was_active and finding.rule in active):
                self.findings.append(replace(finding, cleared_step=start) if was_active else finding)
        return start


def revision(files: Sequence[EventFile]) -> int:
    """A number that changes when the files do, and that JavaScript can hold."""
    return hash(frozenset(part for file in files for part in file.sizes.items())) % 2**53


def last_by(steps: Sequence[int], step: int) -> int:
    """The last of `steps` that is not after `step`, or else the first."""
    return steps[max(bisect_right(steps, step) - 1, 0)]


def _points_of(file: EventFile) -> np.ndarray:
    """In order, with the last word on a step that was repeated. Format 1 knows only its recorded steps' losses."""
    points = file.points
    if not len(points):
        return np.frombuffer(b"".join(pack_point(StepPoint(entry.step, entry.loss)) for entry in file.entries), POINT)
    steps = points["step"]
    stands = np.append(steps[:-1] < np.minimum.accumulate(steps[::-1])[::-1][1:], True)
    return points if stands.all() else points[stands]
