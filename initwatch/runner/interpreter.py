"""Runs a program in this process as the `python` command would."""

from __future__ import annotations

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType, TracebackType

from initwatch.runner.options import Program

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_run_module_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
"""What the interpreter itself calls for `-m`. `runpy.run_module` would discard `__main__` before the exit handlers."""


def execute(program: Program) -> None:
    """Run it as `__main__`. Whatever it raises passes through."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.orig_argv = [sys.orig_argv[0], *["-m"] * program.is_module, program.target, *program.arguments]
    sys.argv = ["-m" if program.is_module else program.target, *program.arguments]
    adds_first_path = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    del sys.path[:adds_first_path]
    path = os.path.join(os.getcwd(), program.target)
    if program.is_module:
        sys.path[:0] = [os.getcwd()] * adds_first_path
        _run_module_as_main(program.target)
    elif pkgutil.get_importer(path) is not None:  # a folder or a zip file
        sys.path.insert(0, path)
        _run_module_as_main("__main__", alter_argv=False)
    else:
        sys.path[:0] = [os.path.dirname(os.path.realpath(path))] * adds_first_path
        _run_file(path, main)


def has_found_the_program() -> bool:
    return hasattr(sys.modules["__main__"], "__file__")


def _run_file(path: str, main: ModuleType) -> None:
    loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        print(f"{sys.executable}: can't open file {path!r}: [Errno {error.errno}] {error.strerror}", file=sys.stderr)
        raise SystemExit(2) from None
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    is_compiled = isinstance(loader, SourcelessFileLoader)
    code = loader.get_code("__main__") if is_compiled else compile(source, path, "exec", dont_inherit=True)
    exec(code, vars(main))  # type: ignore[arg-type]


def print_uncaught(error: BaseException) -> None:
    """Show the traceback as `python` would, without initwatch's frames.

    The caller raises the error again, so that the interpreter picks the exit status; it is not printed a second time.
    """
    _drop_our_frames(error, set())
    hook, sys.excepthook = sys.excepthook, lambda *_: None
    hook(type(error), error, error.__traceback__)


def _drop_our_frames(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    kept = None
    for entry in reversed(entries):
        path = entry.tb_frame.f_code.co_filename
        # The innermost frames stay if they are those of the program's own call to initwatch.
        is_ours = path.startswith(_PACKAGE) and (kept is not None or os.path.dirname(path) == os.path.dirname(__file__))
        if not is_ours:
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept
    _drop_our_frames(error.__cause__, seen)
    _drop_our_frames(error.__context__, seen)
