"""What a repair did, and the way back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from initwatch.report import Report


@dataclass(frozen=True, repr=False)
class Repair:
    """`changed` names the tensors that were written; it is empty for a dry run, a proposal or a sound model."""

    message: str
    """What was done, or why nothing was."""
    before: Report
    after: Report
    """The model with `code` applied; `before` when there is no code."""
    changed: tuple[str, ...] = ()
    proposed: tuple[str, ...] = ()
    """The tensors that `code` would write, when it was not applied."""
    code: str = ""
    """Plain PyTorch that makes the same change to a module named `model`."""
    curves: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """The loss in each step of the trial, under "untouched" and "repaired". Empty if nothing was trained."""
    is_proven: bool = False
    """A copy with `code` applied trained clearly better than an untouched one."""
    _restore: Callable[[], None] = field(default=lambda: None, compare=False)

    def undo(self) -> None:
        """Put back every bit of the tensors in `changed`."""
        self._restore()

    def __repr__(self) -> str:
        from initwatch.display.terminal import repair_text

        return repair_text(self)

    def _repr_html_(self) -> str:
        from initwatch.display.notebook import repair_html

        return repair_html(self)
