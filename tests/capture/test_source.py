"""The user's nearest line is found through any number of library frames."""

import linecache
import threading

import torch
from torch import nn

from initwatch.capture.source import user_line


def text_of(source):
    path, _, line = source.rpartition(":")
    return linecache.getline(path, int(line)).strip()


def in_library(source):
    """A function that seems to come from an installed package."""
    return eval(compile(source, "/opt/env/lib/site-packages/library.py", "eval"), {"user_line": user_line})


def test_the_callers_line():
    assert text_of(user_line()) == text_of(f"{__file__}:{test_the_callers_line.__code__.co_firstlineno + 1}")


def test_torch_and_installed_packages_are_skipped():
    lines, model = [], nn.Sequential(nn.Linear(2, 2))
    model[0].register_forward_hook(in_library("lambda lines: lambda *_: lines.append(user_line())")(lines))
    model(torch.ones(2))
    assert [text_of(line) for line in lines] == ["model(torch.ones(2))"]


def test_no_line_where_only_libraries_run():
    lines = []
    thread = threading.Thread(target=in_library("lambda lines: lines.append(user_line())"), args=(lines,))
    thread.start()
    thread.join()
    assert lines == [None]
