"""How a rule declares itself to the engine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from initwatch.findings import Finding
from initwatch.planning.plans import Remedy
from initwatch.rules.context import RuleContext

When = Literal["start", "traced", "detailed", "later", "recorded", "suspect", "user"]
"""Which records a rule is shown.

start     the first one of a fresh run, which has a dataflow; and later ones that have one, while it still fires
traced    the same, in a resumed run too
detailed  every detailed one
later     every detailed one after the first, unless its step went non-finite
recorded  every one, even with no layers
suspect   those in which the run is found to have stalled or blown up, and nothing else accounts for that
user      every one with layers: a rule of the user's own
"""

Outcome = Literal["stall", "blow-up"]
"""The two ways in which a fault shows in the course of a run."""

SIGNAL_RULES = ("vanishing", "exploding", "collapse", "first-loss", "residual-growth", "saturated-units", "dead-units")
"""The rules for the start that judge the signal, and so blame the weights for whatever else spoils it."""


class Rank(IntEnum):
    """Among the findings of one step, the lowest rank is the root cause. A rule adds up to 99 to its band."""

    MISTAKE = 100
    """Certain from the code or the values alone."""
    DATA = 200
    START = 300
    LOOP = 400
    SUSPECT = 500
    """Sound programs do the same, so it is named only once the run bears it out."""
    SYMPTOM = 600
    USER = 700


@dataclass(frozen=True, eq=False)
class Rule:
    """A check from a `RuleContext` to at most one finding. Several may share a name, and so a page."""

    name: str
    check: Callable[[RuleContext], Finding | None]
    when: When
    rank: int
    symptom_of: Outcome | None = None
    """Its finding goes under an active alarm that leads to this outcome."""
    leads_to: tuple[Outcome, ...] = ("stall", "blow-up")
    """What its fault can account for."""
    explains: tuple[str, ...] = ()
    """Rules whose findings go under its own, as its fault misleads them. Their alarms also bear out a suspect."""
    is_event: bool = False
    """Each of its findings tells of something that is over, and so never clears."""
    remedy: Callable[[RuleContext], Remedy] | None = None
    """For a fault of the initialisation: what its advice, and `fix()`, should change."""


def borne_out(
    name: str,
    check: Callable[[RuleContext], Finding | None],
    rank: int,
    leads_to: tuple[Outcome, ...] = ("stall",),
    explains: tuple[str, ...] = (),
) -> tuple[Rule, Rule]:
    """A suspect that is so far off that slow learning bears it out, and not only a stall or a blow-up."""

    def when_slow(context: RuleContext) -> Finding | None:
        return check(context) if context.has_learnt_little else None

    return (
        Rule(name, check, "suspect", rank, leads_to=leads_to, explains=explains),
        Rule(name, when_slow, "later", Rank.SYMPTOM + 80, symptom_of="stall", leads_to=leads_to),
    )
