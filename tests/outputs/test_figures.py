import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from outputs.synthetic import names, record, transformer, vanishing, write_run

from initwatch import LayerStats, Report
from initwatch.display.heat_map import heat_map
from initwatch.display.profile import Profiled, depth_profile
from initwatch.display.timeline import BUCKETS, thinned
from initwatch.tensorboard import run_views
from initwatch.tensorboard.reader import LogDirectory


@given(st.lists(st.none() | st.floats(min_value=0) | st.just(math.nan), min_size=1, max_size=8))
def test_a_profile_draws_every_measured_layer_once(values):
    layers = {str(i): LayerStats(activation_std=value) for i, value in enumerate(values)}
    figure = depth_profile("activation_std", list(layers), [Profiled("run", Report(layers))])
    drawn = [x for trace in figure.data for x, y in zip(trace.x, trace.y, strict=True) if 0 < y < math.inf]
    assert sorted(drawn) == [i for i, value in enumerate(values) if value is not None]


def test_runs_are_aligned_by_name_or_else_by_relative_depth():
    axis = names(5)
    runs = {"own": axis[:2], "subset": axis[3:], "shallower": axis[:3], "other": ["a", "b"]}
    profiled = [Profiled(label, Report(record(0, layers).layers)) for label, layers in runs.items()]
    figure = depth_profile("activation_std", axis, profiled)
    assert [list(trace.x) for trace in figure.data] == [[0, 1], [3, 4], [0, 2, 4], [0, 4]]


def test_a_heat_map_sets_zero_and_non_finite_cells_apart():
    values = np.array([[1e-60, -1e60, 0, math.nan, math.inf, math.nan]])
    measured = np.array([[True] * 5 + [False]])
    scale, zero, broken = heat_map("activation_mean", {"": ["a"]}, range(6), values, measured).data
    assert scale.z[0, :2].tolist() == [-60, 60]
    assert [np.flatnonzero(np.isfinite(trace.z)).tolist() for trace in (scale, zero, broken)] == [[0, 1], [2], [3, 4]]


def test_thinning_a_long_run_keeps_its_ends_and_the_steps_of_its_findings():
    layers = names(4)
    write_run("run", layers, range(1000), findings=[vanishing(layers, step=step) for step in (1, 333, 998)])
    view = run_views.heat_view(LogDirectory("run").runs()["."], "weight_grad_norm", cells=100)
    assert {0, 1, 333, 998, 999} <= set(view["steps"]) and len(view["steps"]) < 30
    assert view["figure"]["data"][0]["y"] == [f"{name}\u200b" for name in layers[::2]]  # activations have no weights


def test_a_role_is_drawn_block_by_block_and_the_band_only_for_a_plain_chain():
    step = transformer(0)
    figure = depth_profile("activation_std", list(step.layers), [Profiled("", Report.of(step, None, []))])
    lines = {trace.name: list(trace.y) for trace in figure.data}
    assert lines["q_proj"] == [step.layers[f"model.layers.{i}.self_attn.q_proj"].activation_std for i in range(8)]
    assert lines["residual stream"] == [stats.activation_std for stats in step.blocks.values()]
    assert figure.layout.xaxis.ticktext == tuple("01234567") and "usual range" not in figure.to_json()
    for kind, has_band in (("ReLU", True), ("BatchNorm2d", False)):
        report = Report({"a": LayerStats(activation_std=1.0, kind=kind)})
        assert ("usual range" in depth_profile("activation_std", ["a"], [Profiled("", report)]).to_json()) == has_band


@given(st.integers(2, 50_000), st.data())
def test_thinning_a_curve_keeps_its_ends_a_spike_and_a_nan(length, data):
    spike, nan = data.draw(st.lists(st.integers(0, length - 1), min_size=2, max_size=2, unique=True))
    values = np.random.default_rng(length).random(length)
    values[spike], values[nan] = 9, math.nan
    kept = thinned(values)
    assert {0, spike, nan, length - 1} <= set(kept) and len(kept) <= 3 * BUCKETS + 2
