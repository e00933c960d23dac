"""Under `initwatch run`, a program sees and does what it would under `python`."""

import py_compile
import signal
import zipfile
from pathlib import Path

import pytest
from runner.commands import LOGS, initwatch_run, python, write

NOTHING_TRAINED = "initwatch: The program was not seen to train a torch.nn.Module, so nothing was checked.\n"
LOOKS_AROUND = """
    import atexit, pickle, random, sys

    class Point: ...

    main = sys.modules["__main__"]
    print(sys.argv, sys.orig_argv[1:], sys.path, vars(main) is globals(), sorted(globals()), "torch" in sys.modules)
    print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__), type(__builtins__), input())
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Point()))) is Point))
"""


def assert_as_python(*arguments):
    expected, got = python(*arguments, input="typed"), initwatch_run(*arguments, input="typed")
    assert (got.status, got.stdout) == (expected.status, expected.stdout)
    assert got.stderr.removesuffix(NOTHING_TRAINED) == expected.stderr
    assert not Path(LOGS).exists()
    return got


@pytest.mark.parametrize(
    "target",
    [
        ["a b/é.py"],
        ["./link.py"],
        ["compiled.pyc"],
        ["package"],
        ["app.zip"],
        ["-m", "package"],
        ["-m", "package.part"],
    ],
    ids=" ".join,
)
def test_what_the_program_sees(target):
    for name in ("a b/é.py", "package/__main__.py", "package/part.py"):
        write(LOOKS_AROUND, name)
    Path("link.py").symlink_to("a b/é.py")
    py_compile.compile("a b/é.py", "compiled.pyc")
    with zipfile.ZipFile("app.zip", "w") as archive:
        archive.write("a b/é.py", "__main__.py")
    got = assert_as_python(*target, "--steps", "0", "--", "-m", "--help", "")
    assert got.status == 0
    assert got.stdout.endswith("typed\nTrue\n")
    assert got.stderr == NOTHING_TRAINED


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('no data')", 1),
        ("def load():\n    open('absent')\ntry:\n    load()\nexcept OSError:\n    raise ValueError('bad')", 1),
        ("def broken(:", 1),
        ("import sys\nsys.excepthook = lambda kind, *_: print(kind)\n1 / 0", 1),
        (
            # A background job starts with SIGINT ignored.
            "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
            "try:\n    signal.raise_signal(signal.SIGINT)\nfinally:\n    print('saved')",
            -signal.SIGINT,
        ),
        ("import threading\nthreading.Timer(0.1, print, ['late']).start()", 0),
    ],
)
def test_how_the_program_ends(source, status):
    assert assert_as_python(write(source)).status == status


def test_a_module_that_raises():
    write("1 / 0", "module.py")
    assert "ZeroDivisionError" in assert_as_python("-m", "module").stderr


@pytest.mark.parametrize("target", [["absent.py"], ["-m", "absent"]])
def test_a_missing_program_gets_only_pythons_error(target):
    assert initwatch_run(*target) == python(*target)
