import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from outputs import digits
from outputs.synthetic import HE, names, vanishing, write_run

import initwatch
from initwatch.cli import main
from initwatch.rules.catalogue import NAMES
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
        (["sound", "missing"], "'missing' does not exist"),
        (["no-such-scheme://x"], "no-such-scheme"),
        (["sound", "--html", "missing/report.html"], "missing/report.html"),
    ],
)
def test_nothing_to_read_is_explained(capsys, arguments, words):
    Path("empty").mkdir()
    write_run("sound", LAYERS, range(1))
    assert main(["report", *arguments]) == 2
    output = capsys.readouterr()
    assert words in output.err and not output.out


@pytest.mark.parametrize(("version", "words"), [(2, "No data"), (99, "Upgrade initwatch")])
def test_a_run_with_no_step_to_read_is_not_sound(capsys, monkeypatch, version, words):
    monkeypatch.setattr(writer, "VERSION", version)
    writer.EventWriter("run").close()
    assert main(["report", "run", "--html", "report.html"]) == 2
    assert words in " ".join(capsys.readouterr().out.split())


def test_explain_lists_every_rule_and_prints_its_page_with_no_dead_link(capsys):
    assert main(["explain"]) == 0
    assert set(NAMES) <= set(capsys.readouterr().out.split("\n"))
    for name in NAMES:
        assert main(["explain", name]) == 0
        page = capsys.readouterr().out
        assert page.startswith(f"# {name}\n") and not re.search(r"\]\([^)]*\.md", page)


def test_explain_renders_the_page_in_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    main(["explain", "vanishing"])
    page = capsys.readouterr().out
    assert "Why it matters" in page and "## " not in page


@pytest.mark.parametrize(("name", "words"), [("vanish", "Did you mean vanishing?"), ("../README", "lists them all")])
def test_explain_refuses_what_is_no_rule(capsys, name, words):
    assert main(["explain", name]) == 2
    assert words in capsys.readouterr().err


def test_the_pytest_example_passes_and_its_failure_shows_the_users_line_and_the_fix(monkeypatch):
    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    test = runpy.run_path(str(examples / "test_start.py"))["test_the_model_can_learn"]
    sys.modules.pop("common")
    test()
    monkeypatch.setattr(initwatch, "fix", lambda *_: None, raising=False)
    with pytest.raises(AssertionError, match=r"(?s)^initwatch: 1 alarm \(vanishing\).*kaiming_normal_") as failure:
        test()
    assert failure.traceback.filter(failure)[-1].name == "test_the_model_can_learn"


def test_the_command_needs_neither_torch_nor_a_unicode_terminal():
    write_run("run", ["层", *LAYERS], range(3), fade=1e-8)
    command = [sys.executable, "-X", "importtime", "-m", "initwatch", "report", "run", "--html", "report.html"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    imported = {line.split("|")[-1].strip() for line in result.stderr.split("\n")}
    assert result.returncode == 1 and r"\u5c42" in result.stdout
    assert "plotly" in imported and "torch" not in imported
    assert "层" in Path("report.html").read_text(encoding="utf-8")
