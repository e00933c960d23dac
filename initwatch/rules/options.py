"""Which rules run, and with what thresholds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from functools import partial

from initwatch.findings import Finding
from initwatch.records import StepRecord
from initwatch.rules.catalogue import NAMES, RULES
from initwatch.rules.context import RuleContext
from initwatch.rules.rule import Rank, Rule
from initwatch.rules.thresholds import Thresholds

UserRule = Callable[[StepRecord], Finding | None]


class Rules:
    """Switch built-in rules `off` by name, change `thresholds`, and add `extra` rules of your own (experimental)."""

    def __init__(
        self,
        off: Iterable[str] = (),
        thresholds: Mapping[str, float] | None = None,
        extra: UserRule | Iterable[UserRule] = (),
    ) -> None:
        off, thresholds = [off] if isinstance(off, str) else list(off), dict(thresholds or {})
        extra = [extra] if callable(extra) else list(extra)
        _require_known("off", off, NAMES)
        _require_known("thresholds", thresholds, [field.name for field in fields(Thresholds)])
        for name, value in thresholds.items():
            if not isinstance(value, int | float) or not value >= 0:
                raise ValueError(f"rules: threshold {name!r} must be a number that is not negative, not {value!r}")
        for function in extra:
            if not callable(function):
                raise TypeError(f"rules must be a Rules object or a list of functions, but holds {function!r}")
        self.limits = Thresholds(**thresholds)  # type: ignore[arg-type]
        self._off, self._extra = off, extra

    @property
    def active(self) -> tuple[Rule, ...]:
        return (*(rule for rule in RULES if rule.name not in self._off), *map(_as_rule, self._extra))


RulesOption = Rules | Iterable[UserRule] | None


def as_rules(option: RulesOption) -> Rules:
    """A list of functions is short for `Rules(extra=...)`."""
    if isinstance(option, Rules):
        return option
    if option is not None and not isinstance(option, Iterable):
        raise TypeError(f"rules must be a Rules object or a list of functions, not {type(option).__name__}")
    return Rules(extra=option or ())


def _as_rule(function: UserRule) -> Rule:
    return Rule(
        getattr(function, "__name__", repr(function)), partial(_apply, function), "user", Rank.USER, leads_to=()
    )


def _apply(function: UserRule, context: RuleContext) -> Finding | None:
    return function(context.record)


def _require_known(argument: str, names: Iterable[str], known: Iterable[str]) -> None:
    if unknown := sorted(set(names) - set(known)):
        raise ValueError(f"rules: {argument} names {unknown[0]!r}, which is not one of {', '.join(known)}")
