"""Each example runs from any directory, shows what it promises, and learns."""

import logging
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from initwatch.cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"
CHANCE, LEARNT = 0.15, 0.7
"""Accuracies on the ten digits, with room for another platform's rounding."""


@pytest.fixture
def run_example(monkeypatch, caplog):
    """Runs a script as `python` would, and returns its variables."""
    monkeypatch.syspath_prepend(EXAMPLES)
    caplog.set_level(logging.INFO, "initwatch")  # also puts back the level, which an example changes
    yield lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    sys.modules.pop("common", None)


def event_files(log_dir):
    return list(Path(log_dir).rglob("events.out.tfevents.*"))


def has_alarm(log_dir):
    return {0: False, 1: True}[main(["report", str(log_dir)])]


def test_demo_fails_is_repaired_and_learns(run_example, capsys, caplog):
    stale = Path("runs/demo/default/events.out.tfevents.0.stale")
    stale.parent.mkdir(parents=True)
    stale.touch()

    demo = run_example("demo")

    assert demo["default_accuracy"] < CHANCE and demo["repaired_accuracy"] > LEARNT
    assert "Vanishing gradients" in caplog.text and "Use He initialisation" in caplog.text
    assert "the start is sound" in caplog.messages[-2]
    assert "kaiming_normal_" in demo["repair"].code and demo["repair"].code.count("for ") == 1
    executable, *arguments = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert Path(executable) == Path(sys.executable).with_name("tensorboard")
    assert arguments == ["--logdir", str(Path("runs/demo").resolve())]
    assert not stale.exists()
    assert has_alarm("runs/demo/default") and not has_alarm("runs/demo/repaired")


def test_plain_loop_learns_with_an_all_clear_from_initwatch(run_example, caplog):
    example = run_example("plain_loop")

    assert example["test_accuracy"] > LEARNT
    message, _closing = caplog.messages
    assert "the start is sound" in message
    assert not has_alarm("runs/plain_loop")


def test_lightning_repairs_before_the_first_update(run_example):
    example = run_example("lightning_trainer")

    callback = example["callback"]
    assert callback.repair.before.findings[0].rule == "vanishing"
    assert callback.findings == []
    assert example["test_accuracy"] > LEARNT
    assert not has_alarm("runs/lightning_trainer")


def test_of_six_starts_only_he_learns_and_the_rest_get_the_right_direction(run_example):
    example = run_example("compare_schemes")

    accuracies, findings = example["accuracies"], example["findings"]
    assert accuracies.pop("he") > 1.5 * max(accuracies.values())
    assert findings.pop("he") == []
    advice = {name: [advice.action for advice in found[0].advice] for name, found in findings.items()}
    assert advice == {
        "zeros": ["he", "increase-variance"],
        "std-0.01": ["he", "increase-variance"],
        "std-1": ["he", "decrease-variance"],
        "default": ["he", "increase-variance"],
        "xavier": ["he", "increase-variance"],
    }
    assert {path.parent.name for path in event_files("runs/compare_schemes")} == set(example["SCHEMES"])


@pytest.mark.parametrize(
    ("name", "rule", "culprit"),
    [
        ("repair_rnn", "gain-through-time", "rnn.weight_hh_l0"),
        ("repair_transformer", "saturated-attention", "encoder.layers.0.self_attn.in_proj_weight"),
    ],
)
def test_a_sequence_model_learns_once_repaired(run_example, name, rule, culprit):
    example = run_example(name)

    repair = example["repair"]
    assert repair.before.findings[0].rule == rule
    assert culprit in repair.changed and repair.after.ok
    assert example["broken_accuracy"] < LEARNT < example["repaired_accuracy"]


def test_fine_tuning_repairs_only_the_new_head(run_example):
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    except OSError as error:
        pytest.skip(f"the pretrained model cannot be downloaded: {error}")

    example = run_example("fine_tune")

    callback = example["callback"]
    assert callback.repair.changed == ("classifier.weight",)
    assert callback.findings == []
    assert example["test_accuracy"] > 0.9
    assert not has_alarm("runs/fine_tune")


def test_following_the_scaling_check_levels_a_transformer():
    example = runpy.run_path(str(EXAMPLES / "scale_transformer.py"))  # without its sweep of 42 runs
    assert [finding.cause for finding in example["scaling"].findings] == ["learning-rate"] and example["rescaled"].ok
    losses = {name: example["final_loss"](256, example[name], 0.04) for name in ("adam", "scaled_adam")}
    assert losses["scaled_adam"] < 2.5 < losses["adam"]
