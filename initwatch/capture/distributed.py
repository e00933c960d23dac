"""Add up the ranks' sums through the process group's store.

No collective is used: one would hang for good if a rank took another branch or its watcher had failed.
"""

from __future__ import annotations

import pickle
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count
from typing import Any, TypeVar

import torch.distributed as dist

from initwatch.capture import compat
from initwatch.capture.stats.summary import Summary
from initwatch.records import Origin, StepPoint, StepRecord

PATIENCE = 20.0
"""Seconds. Ranks leave the gradient reduction together, so only a stray one takes this long, and only once."""
POLL = 0.0002
PUBLISHED_KEPT = 4

T = TypeVar("T")
_channels_in_use: set[str] = set()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


class Ranks:
    """The watchers of one model on all ranks. Rank 0 merges and hands the record back, so all have the same findings.

    Each rank counts its watchers' arrivals and departures in the store. An odd count says that one is there, and labels
    its messages, so that none is mistaken for that of an earlier watcher.
    """

    def __init__(self, layer_names: Sequence[str], note: Callable[[str], None]) -> None:
        identity = zlib.crc32("\0".join(layer_names).encode(errors="replace"))
        channels = (f"initwatch/{identity}/{index}" for index in count())
        self._channel = next(channel for channel in channels if channel not in _channels_in_use)
        _channels_in_use.add(self._channel)
        self._store = dist.PrefixStore(self._channel, compat.default_store())
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._note = note
        self._late: set[int] = set()
        self._published: list[str] = []
        self.speaks = self._rank == 0
        """Rank 0 speaks for all, unless its watcher does not answer."""
        self._visits = {self._rank: self._store.add(f"visits/{self._rank}", 1)}

    def merge(self, own: Summary) -> StepRecord:
        if own.record.origin is not None:
            own.record = replace(own.record, origin=replace(own.record.origin, rank=self._rank))
        sent = replace(own, record=replace(own.record, dataflow=None))
        return self._exchange(f"record/{own.record.step}/{own.record.skipped_steps}", own, sent, self._merged)

    def any(self, topic: str, own: bool) -> bool:
        return self._exchange(topic, own, own, any)

    def leave(self) -> None:
        _channels_in_use.discard(self._channel)
        with suppress(RuntimeError):  # the store goes with the process group, which may have ended first
            self._store.add(f"visits/{self._rank}", 1)

    def _merged(self, summaries: list[Summary]) -> StepRecord:
        if len(summaries) < self._size:
            self._note(
                f"Only {len(summaries)} of {self._size} ranks answered, and the statistics cover only their data."
            )
        return _combine(summaries, self._size)

    def _exchange(self, topic: str, own: Any, sent: Any, combine: Callable[[list[Any]], T]) -> T:
        if self._rank:
            if self._is_there(0):
                self._put(topic, sent)
            result = self._take(topic, 0, 2 * PATIENCE)
            self.speaks = result is None
            return combine([own]) if result is None else result
        answers = (self._take(topic, other, PATIENCE) for other in range(1, self._size))
        result = combine([own, *(answer for answer in answers if answer is not None)])
        self._published.append(self._put(topic, result))
        if len(self._published) > PUBLISHED_KEPT:
            self._store.delete_key(self._published.pop(0))
        return result

    def _is_there(self, other: int) -> bool:
        visits = self._store.add(f"visits/{other}", 0)
        if visits % 2:
            self._visits.setdefault(other, visits)
        return self._visits.get(other) == visits

    def _key(self, topic: str, sender: int) -> str:
        return f"{sender}/{self._visits.get(sender)}/{topic}"

    def _put(self, topic: str, value: object) -> str:
        key = self._key(topic, self._rank)
        self._store.set(key, zlib.compress(pickle.dumps(value), 1))  # type: ignore[arg-type]
        return key

    def _take(self, topic: str, sender: int, patience: float) -> Any:
        deadline = time.monotonic() + patience * (sender not in self._late)
        while True:
            may_come = self._is_there(sender) and time.monotonic() < deadline
            if self._store.check([key := self._key(topic, sender)]):
                break
            if not may_come:
                self._late.add(sender)
                return None
            time.sleep(POLL)
        self._late.discard(sender)
        value = pickle.loads(zlib.decompress(self._store.get(key)))
        if sender:
            self._store.delete_key(key)
        return value


def agree(compute: Callable[[], T]) -> T:
    """Every rank computes, and takes rank 0's result. If one fails, all raise, so that none is left waiting."""
    outcomes: list[Any] = [None] * dist.get_world_size()
    try:
        result = compute()
    except Exception as error:
        dist.all_gather_object(outcomes, (repr(error), None))
        raise
    dist.all_gather_object(outcomes, (None, None if dist.get_rank() else result))
    for other, (failure, _) in enumerate(outcomes):
        if failure is not None:
            raise RuntimeError(f"rank {other} failed: {failure}")
    return outcomes[0][1]


def gathered(own: Summary) -> StepRecord:
    """For a second run of a sharded model, which is a collective in any case."""
    summaries: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(summaries, own)
    return _combine(summaries, len(summaries))


def _combine(summaries: list[Summary], world_size: int) -> StepRecord:
    total, count = summaries[0], len(summaries)
    for other in summaries[1:]:
        total.add_layers(other)
        if total.sharded and total.gradient_squares is not None:
            total.gradient_squares += other.gradient_squares or 0.0
    partial = total.sharded and count < world_size
    for sums in total.layer_sums.values():
        # Each rank's loss is a mean over its own samples, and the run's loss is the mean of those.
        sums.gradient_squares = sums.gradient_squares and sums.gradient_squares / count**2
        if total.sharded:
            weight_squares = sums.weight_gradient_squares
            sums.weight_gradient_squares = None if partial else weight_squares and weight_squares / total.replicas
    if total.sharded:
        total.gradient_squares = None if partial else total.gradient_squares and total.gradient_squares / total.replicas
    records = [summary.record for summary in summaries]
    losses = [record.loss for record in records if record.loss is not None]
    total.record = replace(
        total.record,
        loss=sum(losses) / len(losses) if losses else None,
        points=_averaged([record.points for record in records]),
        jumps=tuple(sorted((jump for record in records for jump in record.jumps), key=lambda jump: jump.step)),
        unseen=tuple(dict.fromkeys(note for record in records for note in record.unseen)),
        origin=min((record.origin for record in records if record.origin), key=_vagueness, default=None),
    )
    return total.finish()


def _averaged(series: Sequence[Sequence[StepPoint]]) -> tuple[StepPoint, ...]:
    losses: dict[int, list[float]] = {}
    for point in chain.from_iterable(series):
        losses.setdefault(point.step, []).extend([] if point.loss is None else [point.loss])
    means = {step: sum(own) / len(own) for step, own in losses.items() if own}
    return tuple(point._replace(loss=means.get(point.step)) for point in series[0])


def _vagueness(origin: Origin) -> int:
    """Reduction spreads a NaN to every rank, but only the one that made it can say where."""
    return 2 if origin.place == "unknown" else origin.place in ("loss", "outside", "update")
