"""A zero that will move is told from one that never can."""

import pytest
from analysis.sketch import Sketch

from initwatch.analysis.zeros import gates_in_series, is_second_factor, stuck_weights

SILENT = {"rms": 0.0, "signal": 0.0}


def names(weights):
    return [weight.name for weight in weights]


@pytest.mark.parametrize(("first", "stuck"), [(1.0, []), (0.0, ["a", "b"])])
def test_an_adapter_is_stuck_only_if_both_factors_are_zero(first, stuck):
    net = Sketch()
    a = net.dense("a", net.x, first, rms=first, grad_norm=0.0)
    net.dense("head", net.sum(net.dense("base", net.x), net.dense("b", a, 0.0, **SILENT)))
    graph = net.graph()
    assert names(stuck_weights(graph)) == stuck
    assert is_second_factor(graph, graph.weights["b"]) == bool(stuck)


@pytest.mark.parametrize(("activation", "stuck"), [("relu", ["zero"]), ("tanh", [])])
def test_a_zero_is_stuck_before_an_activation_with_no_slope_there(activation, stuck):
    net = Sketch()
    zero = net.dense("zero", net.x, 0.0, grad_norm=float(not stuck), **SILENT)
    net.dense("head", net.add("activation", activation, zero, **SILENT), **SILENT)
    assert names(stuck_weights(net.graph())) == stuck


def test_a_zero_branch_behind_a_zero_head_moves_once_the_head_has():
    net = Sketch()
    stream = net.dense("stem", net.x, grad_norm=0.0)
    branch = net.dense("branch", stream, 0.0, grad_norm=0.0, **SILENT)
    net.dense("head", net.sum(stream, branch, grad_norm=0.0), 0.0, **SILENT)
    graph = net.graph()
    assert stuck_weights(graph) == [] and names(gates_in_series(graph)) == ["head"]
