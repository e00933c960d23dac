"""Carries a callback's results from a spawned or forked process to the callback that the user holds."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from initwatch.repair.result import Repair

_recipients: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def address_of(recipient: object) -> int:
    _recipients[id(recipient)] = recipient
    return id(recipient)


class Parcel:
    """Unpickling it sets the recipient's attributes."""

    def __init__(self, address: int, attributes: dict[str, Any]) -> None:
        self._address, self._attributes = address, attributes

    def __reduce__(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        return _deliver, (self._address, self._attributes)


def without_undo(repair: Repair | None) -> Repair | None:
    return repair and replace(repair, _restore=_cannot_undo)


def _cannot_undo() -> None:
    raise RuntimeError("this repair was made in another process, which has ended, so it cannot be undone")


def _deliver(address: int, attributes: dict[str, Any]) -> None:
    if (recipient := _recipients.get(address)) is not None:
        vars(recipient).update(attributes)
