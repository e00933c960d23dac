"""Mistakes of the loop, the settings and the evaluation are named, and sound loops like them are left alone."""

import inspect
import linecache
import re
from contextlib import ExitStack

import pytest
import torch
from rules.loops import MISTAKES, SOUND

import initwatch


def alarms_of(program, seed=0):
    watchers = []
    torch.manual_seed(seed)
    with ExitStack() as stack:
        program(lambda *arguments: watchers.append(stack.enter_context(initwatch.watch(*arguments))))
    assert all(watcher.report().is_complete for watcher in watchers)
    return [finding for watcher in watchers for finding in watcher.findings if finding.is_alarm]


@pytest.mark.parametrize("program", MISTAKES, ids=lambda program: program.__name__)
def test_a_mistake_is_the_one_alarm(program):
    alarms = alarms_of(program)
    assert [alarm.rule for alarm in alarms] == [program.rule]
    assert re.search(program.words, alarms[0].message)
    if "# source" in inspect.getsource(program):
        path, _, line = alarms[0].source.rpartition(":")
        assert "# source" in linecache.getline(path, int(line))


@pytest.mark.parametrize("program", SOUND, ids=lambda program: program.__name__)
def test_a_sound_loop_is_silent(program):
    assert alarms_of(program) == []
