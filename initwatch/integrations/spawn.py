"""Carries a callback's results from a spawned or forked process to the callback that the user holds."""

from __future__ import annotations

import os
import uuid
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from initwatch.repair.result import Repair

_recipients: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class Address:
    """Names an object in the process that made it. A copy within that process gets a name of its own."""

    def __init__(self, recipient: object) -> None:
        self._process, self._recipient = os.getpid(), recipient
        self.name = uuid.uuid4().hex
        _recipients[self.name] = recipient

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._process == os.getpid():
            Address.__init__(self, self._recipient)


class Parcel:
    """Unpickling it sets the recipient's attributes."""

    def __init__(self, address: Address, attributes: dict[str, Any]) -> None:
        self._name, self._attributes = address.name, attributes

    def __reduce__(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        return _deliver, (self._name, self._attributes)


def without_undo(repair: Repair | None) -> Repair | None:
    return repair and replace(repair, _restore=_cannot_undo)


def _cannot_undo() -> None:
    raise RuntimeError("this repair was made in another process, which has ended, so it cannot be undone")


def _deliver(name: str, attributes: dict[str, Any]) -> None:
    if (recipient := _recipients.get(name)) is not None:
        vars(recipient).update(attributes)
