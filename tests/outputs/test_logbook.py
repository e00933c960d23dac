"""Every step reaches the log, and a log that lost some never reads as a sound run."""

import errno
import math
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st
from outputs.synthetic import names, record, vanishing, write_run

from initwatch import StepRecord, logbook
from initwatch.cli import main
from initwatch.logbook import Logbook, default_log_dir
from initwatch.records import StepPoint
from initwatch.tensorboard import sink
from initwatch.tensorboard.reader import LogDirectory

LAYERS = names(4)


def read(log_dir):
    return LogDirectory(log_dir).runs()["."]


def opened(log_dir, start=0, writer=None):
    notes = []
    return Logbook(log_dir, writer, start, notes.append, writes=True), notes


def log(book, steps, loss=1.0):
    for step in steps:
        book.add_point(StepPoint(step, loss, (0.1,)))
        book.write_record(record(step, LAYERS), [])
        book.write_verdict([], [], is_complete=True)


class Store(MemoryFileSystem):
    """Like gcsfs, it takes appending for overwriting."""

    protocol = "store"
    before_upload = staticmethod(lambda: None)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("store://"))

    def _open(self, path, mode="rb", **options):
        if "r" not in mode:
            self.before_upload()
        return super()._open(path, mode.replace("a", "w"), **options)


@pytest.fixture
def url(monkeypatch, tmp_path):
    fsspec.register_implementation("store", Store, clobber=True)
    monkeypatch.setattr(sink, "UPLOAD_EVERY_SECONDS", 0.001)
    return f"store://bucket/{tmp_path.name}"


@given(st.lists(st.tuples(st.integers(0, 9), st.none() | st.floats(), st.lists(st.floats(0, 1), max_size=2))))
def test_points_come_back_exactly_and_a_repeated_step_replaces_those_from_it_on(points):
    expected = []
    with tempfile.TemporaryDirectory() as log_dir:
        book, _ = opened(log_dir)
        for step, loss, rates in points:
            book.add_point(StepPoint(step, loss, tuple(rates)))
            row = {"step": step, "loss": loss, "learning_rate": max(rates, default=None), "grad_norm": None}
            expected = [*(old for old in expected if old["step"] < step), row]
        book.close()
        assert repr(read(log_dir).steps) == repr(expected)


def test_points_reach_a_live_log_with_a_record_or_after_a_while(monkeypatch):
    monkeypatch.setattr(logbook, "WRITE_POINTS_EVERY_SECONDS", 1000)
    book, _ = opened("run")
    for step in range(5):
        book.add_point(StepPoint(step, 1.0))
    assert len(read("run").steps) == 1
    book.write_record(StepRecord(4), [])
    assert len(read("run").steps) == 5
    later = time.monotonic() + 1001
    monkeypatch.setattr(time, "monotonic", lambda: later)
    book.add_point(StepPoint(5, 1.0))
    assert len(read("run").steps) == 6
    book.close()


def test_a_record_without_layers_does_not_hide_the_last_that_had_some():
    book, _ = opened("run")
    log(book, [0])
    book.write_record(record(1, [*LAYERS, "added"]), [])
    book.write_record(StepRecord(2, loss=math.nan), [])
    book.close()
    report = read("run").report()
    assert (report.step, list(report.layers)) == (1, [*LAYERS, "added"])


@pytest.mark.parametrize("steps", [0, 3])
def test_a_watcher_that_stopped_is_no_sound_run(capsys, steps):
    book, _ = opened("runs/stopped")
    log(book, range(steps))
    book.write_verdict([], ["Watching stopped."], is_complete=False)
    book.close()
    write_run("runs/sound", LAYERS, range(2))
    assert main(["report", "runs"]) == 2
    assert "Watching stopped." in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(("restart", "ok"), [(0, True), (3, True), (9, False)])
def test_a_restart_makes_good_only_the_steps_that_it_goes_over(restart, ok):
    book, _ = opened("run")
    log(book, range(3))
    book.write_verdict([], ["Watching stopped."], is_complete=False)
    book.close()
    write_run("run", LAYERS, [restart])
    assert read("run").report().ok == ok


def test_a_flipped_bit_anywhere_is_reported():
    write_run("run", LAYERS, range(3))
    [file] = Path("run").iterdir()
    data = file.read_bytes()
    for position in [*range(40), *range(40, len(data), 53), len(data) - 1]:
        file.write_bytes(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])
        report = read("run").report()
        assert not report.ok and "damaged" in repr(report)


def test_an_alarm_from_before_the_damage_is_still_reported():
    write_run("run", LAYERS, range(3), findings=[vanishing(LAYERS)])
    with next(Path("run").iterdir()).open("ab") as file:
        file.write(bytes(40))
    assert main(["report", "run"]) == 1


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file size")
@pytest.mark.parametrize("room", [0, 20000])
def test_a_full_disk_is_a_note_and_the_log_says_so(room):
    script = (
        "import resource; from outputs.synthetic import *; from initwatch.logbook import Logbook\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))\n"
        "book = Logbook('run', None, 0, print, writes=True)\n"
        "for step in range(100): book.write_record(record(step, names(6)), [])\n"
        "book.close(); print(book.is_intact)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-B", "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout.count("training and diagnosis go on") == 1 and result.stdout.endswith("False\n")
    run = read("run")
    assert bool(run.recorded_steps) == bool(room) and not run.report().ok and "disk was full" in run.notes[0]


def test_a_log_that_was_deleted_in_mid_run_is_noted():
    book, notes = opened("run")
    shutil.rmtree("run")
    book.close()
    assert "was deleted" in notes[0]


def test_default_directories_never_collide():
    books = [opened(None)[0] for _ in range(5)]
    for book in books:
        book.close()
    assert {path.parent for path in Path("runs").glob("*/*tfevents*")} == {Path(book.log_dir) for book in books}
    assert len(os.listdir("runs")) == 5


@pytest.mark.parametrize("log_dir", [None, default_log_dir("runs/mine")], ids=["none", "under-runs"])
def test_a_default_directory_that_cannot_be_made_is_a_note(log_dir):
    Path("runs").touch()
    book, notes = opened(log_dir)
    log(book, range(2))
    book.close()
    assert not book.is_intact and len(notes) == 1 and f"[Errno {errno.ENOTDIR}]" in notes[0]


@pytest.mark.parametrize("log_dir", ["file/run", "file://file/run", "no-such-scheme://run"])
def test_a_wrong_directory_is_named(log_dir):
    Path("file").touch()
    with pytest.raises(OSError, match=f"log_dir '{log_dir}'"):
        opened(log_dir)


def test_a_store_that_cannot_append_and_that_fails_now_and_then(url, monkeypatch):
    monkeypatch.setattr(sink, "PART_BYTES", 3000)
    uploads, uploaded = [], threading.Semaphore(0)

    def every_third_fails():
        uploads.append(None)
        if len(uploads) % 3 == 0 and len(uploads) < 20:
            raise ConnectionError
        uploaded.release()

    monkeypatch.setattr(Store, "before_upload", staticmethod(every_third_fails))
    (book, notes), live = opened(url), LogDirectory(url)
    for step in range(30):
        log(book, [step])
        assert uploaded.acquire(timeout=20)
        live.runs()
    book.close()
    run = live.runs()["."]
    assert not notes and run.report().ok and run.recorded_steps == list(range(30))
    assert run.record(29) == record(29, LAYERS)

    Store().rm(sorted(Store().ls(url, detail=False))[2])
    assert "a part of it is missing" in live.runs()["."].notes[0]


def test_an_upload_that_hangs_holds_up_nothing_but_closing(url, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(Store, "before_upload", staticmethod(released.wait))
    monkeypatch.setattr(sink, "UPLOAD_TIMEOUT_SECONDS", 0.05)
    book, notes = opened(url)
    log(book, range(3))
    assert not notes
    book.close()
    released.set()
    assert "too slow" in notes[0]
