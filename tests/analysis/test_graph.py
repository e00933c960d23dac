"""The shape of a dataflow, and the gains along it."""

import pytest
from analysis.sketch import Sketch, stack

from initwatch.analysis import gains


def layers(stages):
    return [[node.layer for node in stage.weighted] for stage in stages]


def test_a_plain_stack_has_a_stage_for_each_layer():
    graph = stack([1, 1])
    assert layers(graph.trunks[0]) == [["0"], ["1"], ["head"]]
    assert all(stage.is_plain for stage in graph.trunks[0])
    assert graph.head_weights == {"head"} and graph.end.layer == "head"


@pytest.mark.parametrize("normalised", [False, True])
def test_a_residual_block_is_one_stage_with_a_way_around_it(normalised):
    net = Sketch()
    stream = net.dense("stem", net.x)
    inner = net.dense("inner", net.add("norm", "layer_norm", stream) if normalised else stream)
    last = net.dense("last", net.relu(inner))
    head = net.dense("head", net.sum(stream, last))
    graph = net.graph()
    assert layers(graph.trunks[0]) == [["stem"], ["inner", "last"], ["head"]]
    assert graph.branch_ends == {last: normalised} and graph.trunks[0][1].layers_in_series == 0
    assert not graph.blocks([graph.nodes[inner]]) and graph.blocks([graph.nodes[head]])


def test_an_activation_is_found_behind_a_constant_and_a_norm():
    net = Sketch()
    layer = net.dense("a", net.x)
    net.relu(net.add("norm", "layer_norm", net.add("scale", "mul", layer, constant=-30.0)))
    follower = net.graph().follower(net.nodes[layer])
    assert (follower.activation.operation, follower.factor, follower.is_normalised) == ("relu", 30, True)


@pytest.mark.parametrize("feeds_itself", [False, True])
def test_a_matrix_used_often_is_a_loop_only_if_it_feeds_itself(feeds_itself):
    net = Sketch()
    x = net.x
    for _ in range(5):
        x = net.dense("shared", x if feeds_itself else net.x)
    assert ("shared" in net.graph().loops) == feeds_itself


@pytest.mark.parametrize(("depth", "left"), [(1, 1.0), (2, 1e-4), (8, 1e-6)])
def test_parallel_branches_are_excused_only_part_of_their_fading(depth, left):
    net, ends = Sketch(), []
    for branch in "ab":
        x = net.x
        for index in range(depth):
            x = net.dense(f"{branch}{index}", x)
        ends.append(x)
    net.dense("head", net.sum(*ends, signal=1e-8), signal=1e-8)
    chain = gains.Chain.of(net.graph().trunks[0], gains.forward)
    assert chain.total == pytest.approx(1e-8) and chain.without_weakest == pytest.approx(left)


def test_a_gradient_from_a_second_head_is_not_taken_for_growth():
    net = Sketch()
    features = net.relu(net.dense("body", net.x))
    net.dense("busy head", features)
    net.dense("idle head", features, grad_norm=1e-5)
    assert gains.Chain.of(net.graph().trunks[0], gains.backward).total == 1
