"""An event file that bytes are appended to, on disk or behind an fsspec URL."""

from __future__ import annotations

import os
import socket
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

UPLOAD_TIMEOUT_SECONDS = 60


def open_sink(log_dir: str) -> LocalSink | RemoteSink:
    # TensorBoard's Python loader follows only the file that sorts last. The "0" keeps that the user's own.
    name = f"events.out.tfevents.0.initwatch.{time.time_ns()}.{socket.gethostname()}.{os.getpid()}"
    return RemoteSink(log_dir, name) if "://" in log_dir else LocalSink(log_dir, name)


class LocalSink:
    """Writes at once: that is cheaper than handing over to a thread, and a killed run loses nothing."""

    def __init__(self, directory: str, name: str) -> None:
        os.makedirs(directory, exist_ok=True)
        self._file = open(os.path.join(directory, name), "ab")  # noqa: SIM115

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._file.flush()

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()


class RemoteSink:
    """Appends from a thread, so that training does not wait for the network. `write` never blocks."""

    def __init__(self, url: str, name: str) -> None:
        from fsspec.core import url_to_fs

        self._filesystem, directory = url_to_fs(url)
        self._path = f"{directory.rstrip('/')}/{name}"
        self._filesystem.makedirs(directory, exist_ok=True)
        self._filesystem.pipe_file(self._path, b"")
        self._pending: deque[bytes] = deque()
        self._error: Exception | None = None
        self._uploader = ThreadPoolExecutor(1, "initwatch-upload")

    def write(self, data: bytes) -> None:
        self._raise_if_failed()
        self._pending.append(data)
        self._uploader.submit(self._upload)

    def flush(self) -> None:
        self._uploader.submit(self._upload).result(UPLOAD_TIMEOUT_SECONDS)
        self._raise_if_failed()

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._uploader.shutdown(wait=False, cancel_futures=True)

    def _upload(self) -> None:
        data = b"".join([self._pending.popleft() for _ in range(len(self._pending))])
        if not data or self._error:
            return
        try:
            # Object stores show nothing of a file until it is closed.
            with self._filesystem.open(self._path, "ab") as file:
                file.write(data)
        except Exception as error:
            self._error = error

    def _raise_if_failed(self) -> None:
        if self._error:
            raise OSError(f"could not append to {self._path}: {self._error}") from self._error
