"""One batch shows each everyday mistake, with its line, to `check()` and to a watched run alike."""

import re

import pytest
import torch
from rules.mistakes import FAULTY, SOUND

import initwatch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def checked(program, bug):
    torch.manual_seed(0)
    model, loss = program(bug)
    return initwatch.check(model, loss, optimizer=torch.optim.Adam(model.parameters())).findings


def watched(program, bug):
    torch.manual_seed(0)
    model, loss = program(bug)
    optimizer = torch.optim.Adam(model.parameters())
    with initwatch.watch(model, optimizer) as watcher:
        for _ in range(3):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    assert watcher.report().notes == ()
    return watcher.findings


either_way = pytest.mark.parametrize("diagnose", [checked, watched])


@either_way
@pytest.mark.parametrize("name", FAULTY)
def test_a_mistake_is_named_with_its_line(name, diagnose):
    program, rule, words = FAULTY[name]
    findings = diagnose(program, True)
    assert [finding.rule for finding in findings] in ([rule], [rule, "non-finite"]), findings
    assert re.search(words, findings[0].message)
    assert findings[0].source_line.endswith("# here")
    assert diagnose(program, False) == []


@either_way
@pytest.mark.parametrize("name", SOUND)
def test_a_look_alike_is_silent(name, diagnose):
    assert diagnose(SOUND[name], False) == []
