"""What is written is what is read, by our reader and by TensorBoard's, whatever happened to the run."""

import json
import math
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from outputs.synthetic import MARKUP, names, record, vanishing, write_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar import layout_pb2
from torch.utils.tensorboard import SummaryWriter

from initwatch import LayerStats, StepRecord
from initwatch.findings import plain
from initwatch.records import STATISTICS
from initwatch.tensorboard import writer as writer_module
from initwatch.tensorboard.reader import LogDirectory
from initwatch.tensorboard.writer import EventWriter

SAMPLES = Path(__file__).parent / "samples"
LAYERS = names(6)

statistics = st.none() | st.floats() | st.sampled_from([0.0, 1e-60, 1e60, math.nan, math.inf])
stats = st.builds(LayerStats, *[statistics] * len(STATISTICS), kind=st.just("Linear"))


def read(log_dir):
    return LogDirectory(log_dir).runs()["."]


def stock(log_dir):
    return EventAccumulator(str(log_dir), size_guidance={"histograms": 0}).Reload()


@given(
    st.lists(st.dictionaries(st.sampled_from(["", "0", "é.\ud800", MARKUP]), stats), min_size=1, max_size=4), statistics
)
def test_any_statistics_of_any_subset_of_layers_come_back_exactly(steps, loss):
    records = [StepRecord(i, layers, i % 2 == 0, i == 1, loss, loss) for i, layers in enumerate(steps)]
    with tempfile.TemporaryDirectory() as log_dir:
        writer = EventWriter(log_dir)
        for step_record in records:
            writer.write_step(step_record, {})
        writer.close()
        run = read(log_dir)
        assert repr([run.record(step) for step in range(len(steps))]) == repr(records)  # by repr, as NaN equals nothing
        history = run.history("activation_std", run.recorded_steps, run.layer_names)
        expected = [
            [layers.get(name, LayerStats()).activation_std for layers in steps if layers] for name in run.layer_names
        ]
        assert repr(np.where(history.measured, history.values, None).tolist()) == repr(expected)


def test_the_sample_of_format_1_still_reads():
    report = read(SAMPLES / "format-1").report()
    assert report.to_dict() == json.loads((SAMPLES / "format-1.json").read_text()) | {"blocks": {}}


def test_the_sample_of_format_2_still_reads():
    run, expected = read(SAMPLES / "format-2"), json.loads((SAMPLES / "format-2.json").read_text())
    assert {"report": run.report().to_dict(), "steps": plain(run.steps)} == expected


def test_a_log_with_other_statistics_than_ours_is_read_by_their_names(monkeypatch):
    monkeypatch.setattr(writer_module, "STATISTICS", ("unheard_of", "activation_mean", *STATISTICS[2:]))
    write_run("run", ["a"], [0], recorded=lambda step: StepRecord(0, {"a": LayerStats(1.0, 2.0, 3.0)}))
    assert read("run").record(0).layers == {"a": LayerStats(activation_mean=2.0, signal_std=3.0)}


def test_a_newer_format_is_explained_and_never_shown_as_healthy(monkeypatch):
    write_run("run", LAYERS, range(3))
    monkeypatch.setattr(writer_module, "VERSION", 99)
    write_run("run", LAYERS, range(3))
    report = read("run").report()
    assert not report.ok
    assert "Upgrade initwatch" in report.notes[0]


def test_a_file_cut_anywhere_gives_what_was_written_and_the_rest_when_it_comes():
    write_run("whole", LAYERS, range(5), fade=1e-8)
    [source] = Path("whole").iterdir()
    data, growing, counts = source.read_bytes(), LogDirectory("cut"), []
    Path("cut").mkdir()
    for size in [*range(0, len(data), 97), len(data)]:
        Path("cut", source.name).write_bytes(data[:size])
        run = growing.runs().get(".")
        counts.append(len(run.recorded_steps) if run else 0)
        assert not run or (not run.notes and run.recorded_steps == read("cut").recorded_steps)
    assert counts == sorted(counts) and set(counts) == set(range(6))
    assert run.report() == read("whole").report()


def test_a_restart_replaces_the_steps_that_it_repeats():
    early, late = vanishing(LAYERS), vanishing(LAYERS, rule="exploding", step=8)
    write_run("run", LAYERS, range(10), fade=1e-8, findings=[early, late])
    write_run("run", LAYERS, range(5, 8))
    run = read("run")
    assert run.recorded_steps == list(range(8))
    assert run.record(4) == record(4, LAYERS, 1e-8) and run.record(5) == record(5, LAYERS)
    assert run.findings == [replace(early, cleared_step=5)]
    assert [point.step for point in stock("run").Scalars("initwatch/alarms")] == list(range(8))


@pytest.mark.parametrize("step", [0, 5], ids=["restored from the checkpoint", "found again"])
def test_a_finding_that_outlives_a_restart_is_listed_once(step):
    write_run("run", LAYERS, range(5), fade=1e-8)
    write_run("run", LAYERS, range(5, 8), findings=[vanishing(LAYERS, step=step)])
    assert read("run").findings == [vanishing(LAYERS, step=step)]


def test_a_restart_that_recorded_nothing_erases_nothing():
    write_run("run", LAYERS, range(3), fade=1e-8)
    EventWriter("run").close()
    assert read("run").recorded_steps == [0, 1, 2] and read("run").findings


def test_runs_are_found_among_other_files():
    write_run("logs/a b/é [1]", LAYERS, range(2))
    write_run("elsewhere", LAYERS, range(2))
    Path("logs/linked").symlink_to(Path("elsewhere").resolve())
    Path("logs/loop").symlink_to(Path("logs").resolve())
    Path("logs/events.out.tfevents.broken").symlink_to("nowhere")
    Path("logs/events.out.tfevents.noise").write_bytes(bytes(range(256)))
    Path("logs/events.out.tfevents.directory").mkdir()
    with SummaryWriter("logs/other") as other:
        other.add_text("initwatch.data/header", "not ours")
    assert list(LogDirectory("logs").runs()) == ["a b/é [1]", "linked"]


def test_an_expert_that_runs_late_takes_its_place_among_the_layers():
    writer = EventWriter("run")
    writer.write_step(record(0, ["gate", "expert.0", "head"]), {})
    writer.write_step(record(1, ["gate", "expert.0", "expert.1", "head"]), {})
    assert read("run").layer_names == ["gate", "expert.0", "expert.1", "head"]  # visible before any flush or close
    writer.close()
    assert [point.step for point in stock("run").Scalars("initwatch.activation_std/expert.1")] == [1]


def test_a_report_takes_secondary_statistics_from_the_last_detailed_step():
    writer = EventWriter("run")
    writer.write_step(StepRecord(0, {"a": LayerStats(activation_std=1.0, dead_fraction=0.5)}), {})
    writer.write_step(StepRecord(1, {"a": LayerStats(activation_std=2.0)}, detailed=False), {})
    writer.close()
    report = read("run").report()
    assert (report.step, report.detail_step) == (1, 0)
    assert report.layers["a"] == LayerStats(activation_std=2.0, dead_fraction=0.5)


def test_stock_scalars_cover_a_small_model_and_a_sample_of_a_large_one():
    write_run("small", ["", *LAYERS], range(2))
    events = stock("small")
    for name, expected in record(1, ["", *LAYERS]).layers.items():
        point = events.Scalars(f"initwatch.grad_norm_ratio/{name or '(model)'}")[1]
        assert point.value == pytest.approx(expected.grad_norm_ratio)
    layout = layout_pb2.Layout.FromString(events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0])
    assert layout.category[0].chart[0].multiline.tag == ["^initwatch.median/activation_std$"]
    stds = sorted(stats.activation_std for stats in record(1, ["", *LAYERS]).layers.values())
    assert events.Scalars("initwatch.median/activation_std")[1].value == pytest.approx(stds[3])

    write_run("large", names(1000), range(1))
    charted = [tag.split("/")[1] for tag in stock("large").Tags()["scalars"] if "activation_std/" in tag]
    assert len(charted) == 50 and (charted[0], charted[-1]) == (names(1000)[0], names(1000)[-1])


def test_markup_stays_text_in_the_text_tab():
    write_run("run", [MARKUP], range(1), findings=[vanishing([MARKUP], message="a\n```\n# b")])
    text = stock("run").Tensors("initwatch/findings")[0].tensor_proto.string_val[0]
    html = markdown_to_safe_html(text)
    assert html.startswith("<pre><code>") and html.count("<") == 4
    assert "&lt;img" in html


@given(st.lists(st.floats(), max_size=20))
def test_a_histogram_counts_every_finite_value(values):
    with tempfile.TemporaryDirectory() as log_dir:
        writer = EventWriter(log_dir)
        writer.write_histograms(3, {"h": np.array(values)})
        writer.close()
        events = stock(log_dir)
    counts = [sum(events.Histograms(tag)[0].histogram_value.bucket) for tag in events.Tags()["histograms"]]
    finite = sum(map(math.isfinite, values))
    assert counts == ([finite] if finite else [])


def test_a_url_is_written_and_read():
    url = "memory://outputs/run"
    write_run(url, LAYERS, range(40), fade=1e-8)
    assert read(url).recorded_steps == list(range(40)) and read(url).findings
    assert len(stock(url).Scalars("initwatch/alarms")) == 40
    fsspec.filesystem("memory").rm("outputs", recursive=True)


@pytest.mark.parametrize("first_purge", [None, 0])
def test_scalars_outlast_the_purges_of_the_users_own_writer(first_purge):
    for purge, steps in ((first_purge, range(6)), (4, range(4, 9)), (7, range(7, 10))):
        with SummaryWriter("run", purge_step=purge) as own:
            for step in steps:
                own.add_scalar("own", 1.0, step)
            own.flush()
            write_run("run", LAYERS, steps)
    for tag in ("own", "initwatch/alarms", f"initwatch.activation_std/{LAYERS[0]}"):
        assert [point.step for point in stock("run").Scalars(tag)] == list(range(10))
    assert read("run").report().ok and read("run").recorded_steps == list(range(10))


def test_a_users_writer_is_flushed_and_left_open():
    with SummaryWriter("run") as own:
        own.add_scalar("loss", 1.0, 0)
        writer = EventWriter("run", own)
        writer.write_step(record(0, LAYERS), {"initwatch/alarms": 0})
        writer.close()
        assert own.file_writer is not None
        assert {"loss", "initwatch/alarms"} <= set(stock("run").Tags()["scalars"])
    assert "initwatch" not in max(os.listdir("run"))  # TensorBoard's Python loader follows the last file
