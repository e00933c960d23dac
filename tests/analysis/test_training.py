"""Which weights count as trained."""

import torch
from analysis.sketch import stack
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from initwatch.analysis.training import TRAINED_SIGMAS
from initwatch.capture.trace.structure import row_correlation

TRAINED = {"row_correlation": (50.0, 64)}
DRAWS = [
    nn.init.normal_,
    nn.init.uniform_,
    nn.init.orthogonal_,
    lambda w: nn.init.sparse_(w, 0.7),
    lambda w: nn.init.normal_(w)[: len(w) // 2].mul_(100),
    lambda w: nn.init.normal_(w, 5.0, 1e-2),
]


@given(st.integers(8, 300), st.integers(8, 300), st.sampled_from(DRAWS), st.integers(0, 999))
def test_a_random_draw_is_never_taken_for_trained(rows, columns, draw, seed):
    torch.manual_seed(seed)
    weight = torch.empty(rows, columns)
    draw(weight)
    assert (row_correlation(weight) or [0])[0] < TRAINED_SIGMAS


def test_a_random_looking_matrix_among_trained_ones_is_in_doubt_unless_its_scale_is_absurd():
    for gain, verdict in [(1, None), (500, False)]:
        weights = stack([1, gain, 1], _0=TRAINED, _2=TRAINED).weights
        assert [weight.trained for weight in weights.values()][:3] == [True, verdict, True]


def test_a_weight_can_still_be_freed_after_it_was_measured():
    """As FSDP frees a gathered weight."""
    weight = torch.randn(32, 32)
    row_correlation(weight)
    weight.untyped_storage().resize_(0)
    assert weight.untyped_storage().size() == 0
