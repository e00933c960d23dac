"""Which changes the planner offers, and in what order."""

from analysis.sketch import stack

from initwatch.planning.edits import filled
from initwatch.planning.plans import LARGER, LEVEL_ENOUGH, SMALLER, Planner, Remedy

HE = 2**0.5


def first_plan(graph, *remedies, protect=True):
    return next(Planner(graph, remedies).plans(protect=protect), None)


def names(plan):
    return [edit.name for edit in plan.edits]


def test_a_lone_outlier_is_redrawn_alone():
    plan = first_plan(stack([HE, 100 * HE, HE]), Remedy(SMALLER))
    direction, factor = plan.direction(SMALLER)
    assert (names(plan), plan.action, direction, round(factor)) == (["1"], "he", SMALLER, 100)


def test_a_lone_outlier_is_not_enough_where_the_rest_fades_too():
    graph = stack([0.01, *[0.5] * 8])
    assert names(first_plan(graph, Remedy(LARGER))) == ["0"]
    assert len(names(first_plan(graph, Remedy(LARGER, rest_gain=LEVEL_ENOUGH)))) >= 9


def test_trained_and_frozen_weights_are_protected():
    for facts in ({"row_correlation": (50.0, 64)}, {"trainable": False}):
        graph = stack([HE, 100, HE, HE], _1=facts)
        assert "1" not in names(first_plan(graph, Remedy(SMALLER)))
        assert names(first_plan(graph, Remedy(SMALLER), protect=False)) == ["1"]


def test_a_fault_that_is_not_one_of_scale_gets_its_own_edits_first():
    graph = stack([100, HE, HE])
    own = filled(graph.weights["2"], 1)
    assert first_plan(graph, Remedy(edits=[own]), Remedy(SMALLER)).edits == (own,)


def test_the_fallback_is_used_only_if_nothing_stands_out():
    for gain, changed in [(HE, ["head"]), (100, ["0"])]:
        graph = stack([gain, HE, HE])
        assert names(first_plan(graph, Remedy(SMALLER, fallback=[filled(graph.weights["head"], 0)]))) == changed
