"""`initwatch.read`, and `initwatch report A B`."""

import json
import math
import random
import subprocess
import sys
from dataclasses import replace

import pandas
import pytest
from outputs.synthetic import names, record, transformer

import initwatch
from initwatch.cli import main
from initwatch.comparison import LayerGap, LossGap, compare
from initwatch.logbook import Logbook
from initwatch.records import StepPoint

LAYERS = names(6)


def logged(log_dir, loss=lambda step: 1 / (1 + step), std_factor=lambda step: 1, layers=LAYERS):
    book = Logbook(log_dir, None, 0, pytest.fail, writes=True)
    for step in range(500):
        book.add_point(StepPoint(step, loss(step), (0.1, 0.2)))
        if step % 50 == 0:
            own = record(step, layers, grad_norm=3.0)
            stats = own.layers[layers[2]]
            own.layers[layers[2]] = replace(stats, activation_std=stats.activation_std * std_factor(step))
            book.write_record(own, [])
    book.close()
    return initwatch.read(log_dir)["."]


def test_a_run_goes_straight_into_data_frames():
    run = logged("run")
    steps, layers = pandas.DataFrame(run.steps).set_index("step"), pandas.DataFrame(run.layers)
    assert steps.loc[50].to_dict() == {"loss": 1 / 51, "learning_rate": 0.2, "grad_norm": 3.0} and len(steps) == 500
    stds = layers.pivot(index="step", columns="layer", values="activation_std")
    assert stds.shape == (10, 6) and stds.loc[100, LAYERS[1]] == record(100, LAYERS).layers[LAYERS[1]].activation_std
    assert run.report(149).step == 100 and run.findings == []


def test_reading_needs_no_torch_and_names_a_wrong_path():
    logged("run")
    script = "import sys, initwatch; assert initwatch.read('run')['.'].layers and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
    with pytest.raises(FileNotFoundError, match="'missing' does not exist"):
        initwatch.read("missing")


def test_block_outputs_are_kept_apart_from_the_layers():
    book = Logbook("run", None, 0, pytest.fail, writes=True)
    book.write_record(transformer(0), [])
    book.close()
    run = initwatch.read("run")["."]
    assert run.record(0) == transformer(0) and run.layer_names == list(transformer(0).layers)


@pytest.mark.parametrize("factor", [100, 0, math.nan])
def test_the_step_and_the_layer_where_two_runs_part(factor):
    one = logged("a")
    other = logged(
        "b",
        lambda step: (1 + (step >= 120) / 100 + (step == 300) * 50) / (1 + step),
        lambda step: {150: 2, 300: factor}.get(step, 1),
    )
    comparison = compare(one, other)
    assert comparison.loss == LossGap(120, 300, (1 / 301, 51.01 / 301))
    std = record(300, LAYERS).layers[LAYERS[2]].activation_std
    assert repr(comparison.layers) == repr([LayerGap(LAYERS[2], "activation_std", 300, (std, std * factor))])


def test_a_lasting_gap_outweighs_one_unlucky_batch():
    noise = random.Random(0)
    one = logged("a", lambda step: 1e-4 if step == 40 else noise.uniform(0.9, 1.1))
    other = logged("b", lambda step: noise.uniform(0.9, 1.1) * (3 if 300 <= step < 350 else 1))
    assert 300 <= compare(one, other).loss.widest_step < 350


def test_the_command_compares_each_run_with_the_first(capsys):
    logged("a"), logged("same"), logged("nan", lambda step: math.nan if step >= 137 else 1 / (1 + step))
    logged("unlike", lambda step: None, layers=list("abc"))
    main(["report", "a", "same", "nan", "unlike"])
    same, nan, unlike = " ".join(capsys.readouterr().out.split()).split("A = a against B = ")[1:]
    assert "losses are the same" in same and "statistics are the same" in same
    assert "first differ at step 137, and differ most near step 137: 0.007246 against nan" in nan
    assert "No step has a loss in both" in unlike and "cannot be compared" in unlike
    main(["report", "a", "nan", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert list(result["runs"]) == ["a", "nan"] and result["comparisons"][0]["loss"]["losses"] == [1 / 138, "nan"]
