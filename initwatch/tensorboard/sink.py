"""Where a log's bytes go: a file on disk, or objects behind an fsspec URL."""

from __future__ import annotations

import os
import socket
import threading
import time
from collections import deque
from contextlib import suppress

from initwatch.tensorboard.format import FILE_PREFIX, INCOMPLETE, part_name

UPLOAD_TIMEOUT_SECONDS = 30
UPLOAD_EVERY_SECONDS = 5
PART_BYTES = 1 << 20
MAX_WAITING_BYTES = 128 << 20


def open_sink(log_dir: str) -> LocalSink | RemoteSink:
    name = f"{FILE_PREFIX}{time.time_ns()}.{socket.gethostname()}.{os.getpid()}"
    directory = log_dir.removeprefix("file://")
    return RemoteSink(directory, name) if "://" in directory else LocalSink(directory, name)


class LocalSink:
    """Writes at once: that is cheaper than handing over to a thread, and a killed run loses nothing."""

    def __init__(self, directory: str, name: str) -> None:
        os.makedirs(directory, exist_ok=True)
        self.path = os.path.abspath(os.path.join(directory, name))
        self._file = open(self.path, "ab")  # noqa: SIM115

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()

    def close(self) -> None:
        is_deleted = not os.fstat(self._file.fileno()).st_nlink and not os.path.exists(self.path)
        self._file.close()
        if is_deleted:
            raise OSError(f"{self.path} was deleted during the run")

    def abandon(self) -> None:
        """Mark the log as cut short. A full disk has no room for an event, but a file can still be renamed."""
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            os.rename(self.path, self.path + INCOMPLETE)


class RemoteSink:
    """Uploads from a thread, so that only `close` waits for the network.

    It never appends, which some stores refuse and others take for overwriting. It uploads the current part whole,
    and starts another once that is large. So an upload that failed can simply be tried again.
    """

    def __init__(self, url: str, name: str) -> None:
        from fsspec.core import get_filesystem_class, split_protocol

        get_filesystem_class(split_protocol(url.split("::")[0])[0])  # an unknown scheme is the caller's mistake
        self.path = f"{url.rstrip('/')}/{name}"
        self._waiting: deque[bytes] = deque()
        self._bytes_written = self._bytes_uploaded = 0
        self._error: Exception | None = None
        self._closing = threading.Event()
        self._is_abandoned = False
        # A daemon, as an upload that hangs must not keep the process alive.
        self._uploader = threading.Thread(target=self._upload, args=(url, name), name="initwatch-upload", daemon=True)
        self._uploader.start()

    def write(self, data: bytes) -> None:
        has_never_worked = self._error is not None and not self._bytes_uploaded
        if has_never_worked or self._bytes_written - self._bytes_uploaded > MAX_WAITING_BYTES:
            raise self._failure()
        self._bytes_written += len(data)
        self._waiting.append(data)

    def close(self) -> None:
        self._closing.set()
        self._uploader.join(UPLOAD_TIMEOUT_SECONDS)
        if self._bytes_uploaded < self._bytes_written:
            raise self._failure()

    def abandon(self) -> None:
        self._is_abandoned = True
        self._waiting.clear()
        self._closing.set()

    def _failure(self) -> OSError:
        return OSError(f"could not upload {self.path}: {self._error or 'the store is too slow'}")

    def _upload(self, url: str, name: str) -> None:
        from fsspec.core import url_to_fs

        try:
            filesystem, directory = url_to_fs(url)
            filesystem.makedirs(directory, exist_ok=True)
        except Exception as error:  # each store has errors of its own
            self._error = error
            return
        path = f"{directory.rstrip('/')}/{name}"
        number, part, earlier_bytes, is_last = 0, b"", 0, False
        while not is_last:
            is_last = self._closing.wait(UPLOAD_EVERY_SECONDS if self._bytes_uploaded or self._error else 0.1)
            try:
                part += b"".join([self._waiting.popleft() for _ in range(len(self._waiting))])
                if earlier_bytes + len(part) > self._bytes_uploaded:
                    filesystem.pipe_file(part_name(path, number), part)
                    self._bytes_uploaded, self._error = earlier_bytes + len(part), None
            except Exception as error:
                self._error = error
            if len(part) > PART_BYTES and self._error is None:
                number, part, earlier_bytes = number + 1, b"", self._bytes_uploaded
        if self._is_abandoned or self._error:
            with suppress(Exception):
                filesystem.pipe_file(part_name(path, number + 1) + INCOMPLETE, b"")
