"""Finds the runs under a directory.

It reads the files itself, as TensorBoard's loaders keep only 10 or 100 steps of a tag, chosen at random.
"""

from __future__ import annotations

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from initwatch.tensorboard.event_file import EventFile
from initwatch.tensorboard.format import split_part_name
from initwatch.tensorboard.run import Run, revision


def read(log_dir: str | os.PathLike[str]) -> dict[str, Run]:
    """The runs under a directory or an fsspec URL, by their path from it. A run in the directory itself is `.`."""
    return LogDirectory(log_dir).read()


class LogDirectory:
    """A path or an fsspec URL. It remembers how far it has read, so asking again is cheap."""

    def __init__(self, location: str | os.PathLike[str], prefix: str = "", *, names_root: bool = False) -> None:
        """With `names_root`, a run in the directory itself takes the directory's name, and not `.`."""
        self._prefix, self._names_root = prefix, names_root
        self._location = location = os.fspath(location)
        if "://" in location:
            self._filesystem, root = url_to_fs(location)
        else:
            self._filesystem = LocalFileSystem()
            root = os.path.abspath(os.path.expanduser(location)).replace(os.sep, "/")
        self._root = root
        self._files: dict[str, EventFile] = {}
        self._runs: dict[str, Run] = {}

    def read(self) -> dict[str, Run]:
        """As `runs`, but it is an error if there is none."""
        if runs := self.runs():
            return runs
        if self._filesystem.exists(self._root):
            raise FileNotFoundError(f"there is no initwatch run under {self._location!r}")
        raise FileNotFoundError(f"{self._location!r} does not exist")

    def runs(self) -> dict[str, Run]:
        """By name, which is the directory's path from the root, after `prefix`, as in TensorBoard."""
        self._filesystem.invalidate_cache()
        known, self._files = self._files, {}
        by_run = defaultdict(list)
        parts: dict[str, dict[str, int]] = defaultdict(dict)
        for path, size in self._event_files(self._root, set()):
            parts[split_part_name(path)[0]][path] = size
        for path, sizes in parts.items():
            is_known = path in known and known[path].has_grown_into(sizes)
            file = self._files[path] = known[path] if is_known else EventFile(self._filesystem, path)
            file.catch_up(sizes)
            if file.is_ours:
                name = "." if self._root in sizes else posixpath.relpath(posixpath.dirname(path), self._root)
                by_run[(self._prefix or name) if name == "." else posixpath.join(self._prefix, name)].append(file)
        own_name = posixpath.basename(self._root.rstrip("/"))
        if self._names_root and "." in by_run and own_name:
            by_run[own_name + "/" * (own_name in by_run)] = by_run.pop(".")
        self._runs = {name: self._current(name, by_run[name]) for name in sorted(by_run)}
        return self._runs

    def _current(self, name: str, files: list[EventFile]) -> Run:
        run = self._runs.get(name)
        return run if run and run.revision == revision(files) else Run(name, files)

    def _event_files(self, directory: str, ancestors: set[str]) -> Iterator[tuple[str, int]]:
        real = os.path.realpath(directory)  # links are followed, but not in circles
        if real in ancestors:
            return
        try:
            entries = self._filesystem.ls(directory, detail=True)
        except OSError:  # not there yet, just deleted, or not ours to read
            return
        for entry in entries:
            path, is_link = entry["name"], entry.get("islink")
            if entry["type"] == "directory" or (is_link and self._filesystem.isdir(path)):
                yield from self._event_files(path, ancestors | {real})
            elif "tfevents" in posixpath.basename(path) and (entry["type"] == "file" or self._filesystem.isfile(path)):
                yield path, entry["size"]
