import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from outputs.synthetic import names, record, vanishing, write_run

from initwatch import LayerStats
from initwatch.display.figures import depth_profile, heat_map
from initwatch.tensorboard import run_views
from initwatch.tensorboard.reader import LogDirectory


@given(st.lists(st.none() | st.floats(min_value=0) | st.just(math.nan), min_size=1, max_size=8))
def test_a_profile_draws_every_measured_layer_once(values):
    layers = {str(i): LayerStats(activation_std=value) for i, value in enumerate(values)}
    figure = depth_profile("activation_std", list(layers), {"run": layers})
    drawn = [x for trace in figure.data for x, y in zip(trace.x, trace.y, strict=True) if 0 < y < math.inf]
    assert sorted(drawn) == [i for i, value in enumerate(values) if value is not None]
    assert all(map(math.isfinite, figure.layout.yaxis.range))


def test_runs_are_aligned_by_name_or_else_by_relative_depth():
    axis = names(5)
    runs = {"own": axis[:2], "subset": axis[3:], "shallower": axis[:3], "other": ["a", "b"]}
    figure = depth_profile("activation_std", axis, {label: record(0, layers).layers for label, layers in runs.items()})
    assert [list(trace.x) for trace in figure.data] == [[0, 1], [3, 4], [0, 2, 4], [0, 4]]


def test_a_heat_map_sets_zero_and_non_finite_cells_apart():
    values = np.array([[1e-60, -1e60, 0, math.nan, math.inf, math.nan]])
    measured = np.array([[True] * 5 + [False]])
    scale, zero, broken = heat_map("activation_mean", ["a"], range(6), values, measured).data
    assert scale.z[0, :2].tolist() == [-60, 60]
    assert [np.flatnonzero(np.isfinite(trace.z)).tolist() for trace in (scale, zero, broken)] == [[0, 1], [2], [3, 4]]


def test_thinning_a_long_run_keeps_its_ends_and_the_steps_of_its_findings():
    layers = names(4)
    write_run("run", layers, range(1000), findings=[vanishing(layers, step=step) for step in (1, 333, 998)])
    view = run_views.heat_view(LogDirectory("run").runs()["."], "weight_grad_norm", cells=100)
    assert {0, 1, 333, 998, 999} <= set(view["steps"]) and len(view["steps"]) < 30
    assert view["positions"] == [0, 2]  # the activations have no weights
