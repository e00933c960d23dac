"""What the tracer says of a dimension, and of an output's range, is true of the real values."""

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from nets import Apply
from torch import nn

from initwatch.analysis.graph import Graph
from initwatch.analysis.loss import LossGraph
from initwatch.preflight import Preflight


def dataflow_of(model, run):
    return Preflight(model, run, None, None, None, None).measure().dataflow


def rearrange(x, move, first, second):
    first, second = first % x.dim(), second % x.dim()
    if move == "split" and x.shape[first] % 2 == 0:
        return x.unflatten(first, (2, -1))
    moves = {
        "transpose": lambda: x.transpose(first, second),
        "join": lambda: x.flatten(*sorted((first, second))),
        "stack": lambda: torch.stack([x, x], first),
        "copy": lambda: x.contiguous() * 1,
        "pick": lambda: x.select(first, -1) if x.dim() > 1 else x,
        "largest": lambda: x.amax(first) if x.dim() > 1 else x,
    }
    return moves.get(move, lambda: x.unsqueeze(first))()


MOVES = st.sampled_from(["transpose", "join", "split", "stack", "copy", "pick", "largest", "unsqueeze"])


@given(
    st.lists(st.integers(2, 4), min_size=2, max_size=4),
    st.lists(st.tuples(MOVES, *[st.integers(0, 9)] * 2), max_size=6),
)
def test_the_axis_that_is_called_the_batch_counts_the_samples(shape, moves):
    def forward(x):
        for move in moves:
            x = rearrange(x, *move)
        return x

    samples = torch.arange(float(shape[0])).view(-1, *[1] * (len(shape) - 1)).expand(shape).contiguous()
    [layout] = dataflow_of(Apply(forward), samples).roots.values()
    axes = [axis for dimension in layout for axis in dimension]
    values = forward(samples).reshape([axis.size for axis in axes])
    for position, axis in enumerate(axes):
        if axis.origin == (0, 0):
            assert values.movedim(position, -1).eq(torch.arange(shape[0])).all()
    if all(move in ("transpose", "join", "stack", "copy", "unsqueeze") for move, _, _ in moves):
        assert (0, 0) in [axis.origin for axis in axes]


STEPS = [
    torch.sigmoid,
    torch.tanh,
    F.relu,
    F.silu,
    F.hardtanh,
    lambda x: x.softmax(1),
    lambda x: x.log_softmax(1).exp(),
    lambda x: 1 - x,
    lambda x: x - 2,
    lambda x: -3 * x,
    lambda x: x / 4,
    lambda x: x + x.tanh(),
    lambda x: x.clamp(min=0.25),
    lambda x: x.clamp(-0.5, 0.5),
    lambda x: 2 / (1 + x.square()),
    lambda x: (x.sigmoid() + 0.01).log(),
]


@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4))
def test_an_output_stays_within_its_bounds(steps):
    model, x = nn.Sequential(nn.Linear(4, 3), *map(Apply, steps)), 10 * torch.randn(200, 4)
    dataflow = dataflow_of(model, x)
    [root] = dataflow.roots
    bounds = LossGraph(Graph(dataflow), dataflow).bounds.get(root)
    assert bounds is not None or steps[-1] not in STEPS[:7]
    assert bounds is None or bounds.low - 1e-5 <= model(x).min() <= model(x).max() <= bounds.high + 1e-5
