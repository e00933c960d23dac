"""Chooses each step's plan."""

from __future__ import annotations

from collections.abc import Container

from initwatch.capture.loop.schedule import UNRECORDED, Plan, Schedule
from initwatch.records import StepRecord

ATTENTION_KINDS = ("attention", "softmax")
FIRST_REGULAR_PROBE = 32
"""Attention scores grow over hundreds of steps, so one early reading is enough to compare with."""


class StepPlanner:
    """The first step is traced. After it, a step is recorded when one is due: a step with no passes puts that off."""

    def __init__(self, schedule: Schedule, *, histograms: bool) -> None:
        self.last_detailed: int | None = None
        self.final_step: int | None = None
        """Where a trainer knows it."""
        self._schedule, self._histograms = schedule, histograms
        self._due = self._first = 0
        self._has_attention = self._has_probed = False

    def plan(self, number: int, follow_ups: Container[int], retrace: bool) -> Plan:
        last = self.last_detailed
        is_extra = number in follow_ups or number == self.final_step
        if last is not None and number < self._due and not is_extra:
            return UNRECORDED
        detailed = last is None or is_extra or self._schedule.is_detailed(number, last)
        traced = last is None or retrace
        is_probe_due = not self._has_probed or number - self._first >= FIRST_REGULAR_PROBE
        return Plan(
            recorded=True,
            detailed=detailed,
            traced=traced,
            probed=detailed and not traced and self._has_attention and is_probe_due,
            sampled=self._histograms,
        )

    def recorded(self, record: StepRecord, plan: Plan) -> None:
        self._due = self._schedule.next_recorded(record.step, is_replayed=plan.replayed)
        self._has_probed |= plan.probed
        if record.dataflow is not None and self.last_detailed is None:
            self._first = record.step
            inside = (node for node in record.dataflow.nodes if node.layer is not None)
            self._has_attention = any(node.kind in ATTENTION_KINDS for node in inside)
        if record.detailed:
            self.last_detailed = record.step
