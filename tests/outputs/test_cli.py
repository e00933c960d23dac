import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from outputs import digits
from outputs.synthetic import HE, names, vanishing, write_run

from initwatch.cli import main
from initwatch.tensorboard import writer

LAYERS = names(6)


@pytest.mark.parametrize(
    ("findings", "status", "words"),
    [
        ([], 0, "No alarm"),
        ([vanishing(LAYERS)], 1, HE),
        ([vanishing(LAYERS, cleared_step=2)], 0, "cleared at step 2"),
        ([vanishing(LAYERS, severity="info")], 0, "[info]"),
    ],
)
def test_the_status_says_whether_an_alarm_is_active(capsys, findings, status, words):
    write_run("run", LAYERS, range(3), findings=findings)
    assert main(["report", "run"]) == status
    assert words in capsys.readouterr().out


def test_several_runs_as_text_and_as_json(capsys):
    write_run("runs/default init", LAYERS, range(3), fade=1e-8)
    write_run("runs/hé", LAYERS, range(3))
    assert main(["report", "runs"]) == 1
    assert "== hé ==\ninitwatch: No alarm" in capsys.readouterr().out
    assert main(["report", "runs", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert not result["ok"] and result["runs"]["hé"]["ok"]
    assert result["runs"]["default init"]["findings"] == [vanishing(LAYERS[:4]).to_dict()]


def test_a_real_run_reads_back_as_its_watcher_reported_it(capsys):
    watcher = digits.train("run", he=False, steps=5)
    capsys.readouterr()
    assert main(["report", "run", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["runs"]["."] == watcher.report().to_dict()


def test_one_event_file_can_be_named():
    write_run("run", LAYERS, range(3), fade=1e-8)
    assert main(["report", str(next(Path("run").iterdir()))]) == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing"], "'missing' does not exist"),
        (["empty"], "no initwatch run under 'empty'"),
        (["unstarted"], "no step could be read"),
        (["newer"], "Upgrade initwatch"),
        (["no-such-scheme://x"], "no-such-scheme"),
        (["sound", "--html", "missing/report.html"], "missing/report.html"),
    ],
)
def test_nothing_to_read_is_explained(capsys, monkeypatch, arguments, words):
    Path("empty").mkdir()
    writer.EventWriter("unstarted").close()
    write_run("sound", LAYERS, range(1))
    monkeypatch.setattr(writer, "VERSION", 99)
    write_run("newer", LAYERS, range(1))
    assert main(["report", *arguments]) == 2
    output = capsys.readouterr()
    assert words in output.err and not output.out


def test_the_command_needs_neither_torch_nor_a_unicode_terminal():
    write_run("run", ["层", *LAYERS], range(3), fade=1e-8)
    command = [sys.executable, "-X", "importtime", "-m", "initwatch", "report", "run", "--html", "report.html"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    imported = {line.split("|")[-1].strip() for line in result.stderr.split("\n")}
    assert result.returncode == 1 and r"\u5c42" in result.stdout
    assert "plotly" in imported and "torch" not in imported
    assert "层" in Path("report.html").read_text(encoding="utf-8")
