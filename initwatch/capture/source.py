"""Finds the line of the user's own code that is running."""

from __future__ import annotations

import os
import sys
import sysconfig
from functools import cache
from types import FrameType

import torch

_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})
# torch and initwatch may be installed from a checkout, outside any folder of packages.
_LIBRARY_ROOTS = tuple(
    os.path.join(folder, "")
    for folder in (
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("scripts"),
        os.path.dirname(torch.__file__),
        os.path.dirname(os.path.dirname(__file__)),
    )
)


def user_line(frame: FrameType | None = None) -> str | None:
    """The nearest running line that is the user's, as "path:line"; None if only libraries are on the stack.

    The search starts at `frame`, or at the caller. Python, torch, initwatch and installed packages are skipped.
    """
    frame = frame or sys._getframe(1)
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


@cache
def is_users(path: str) -> bool:
    """Whether code that was compiled from `path` is the user's own."""
    is_generated = path.startswith(("<frozen ", "<eval_with_key>"))
    is_installed = not _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep))
    return not (is_generated or is_installed or path.startswith(_LIBRARY_ROOTS))
