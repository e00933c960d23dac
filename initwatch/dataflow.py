"""One forward pass as a graph of operations, with what was measured at each. Free of torch."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Kind = Literal[
    "input",
    "dense",  # any product with a weight matrix: linear, convolution, matmul, einsum
    "embedding",
    "recurrent",  # a fused RNN, GRU or LSTM
    "opaque",  # a module with parameters whose inside could not be followed
    "activation",
    "norm",
    "spread",  # the divisor of a hand-written normalisation
    "scale",  # times a number or a parameter
    "sum",
    "product",  # of two values that both depend on the data
    "softmax",
    "attention",  # fused: its inputs are the query, the key and the value
    "other",
]
Role = Literal[
    "matrix",
    "recurrent",  # hidden to hidden, in a fused recurrent layer
    "embedding",
    "bias",
    "gain",  # of a normalisation
    "scale",  # any other element-wise factor, such as LayerScale
    "shift",  # added to the signal, such as a position table or a class token
    "running-mean",
    "running-variance",
    "buffer",
    "other",
]

WEIGHTED_KINDS = frozenset({"dense", "embedding", "recurrent", "opaque"})
MATRIX_ROLES = frozenset({"matrix", "recurrent"})
DRAWN_ROLES = MATRIX_ROLES | {"embedding"}
"""What an initialisation draws at random."""
RECTIFIERS = frozenset({"relu", "relu6"})
"""Activations whose slope is exactly zero at and below zero."""
SQUASHERS = {"tanh": (-1.0, 1.0), "sigmoid": (0.0, 1.0), "hardsigmoid": (0.0, 1.0)}
"""Activations that saturate, with their range."""
LOGISTIC = frozenset({"sigmoid", "log_sigmoid", "binary_cross_entropy_with_logits"})
"""Operations that read their operand as the logits of yes-or-no answers."""
DISTANCES = frozenset({"pow", "square", "abs", "norm", "linalg_norm", "linalg_vector_norm"})
"""They turn a difference into a distance."""


def is_weighted(kind: Kind, operation: str) -> bool:
    """Whether an operation is a layer, of the model or of another network."""
    return (
        kind in WEIGHTED_KINDS
        or operation in ("linear", "embedding")
        or operation.startswith(("conv", "lstm", "gru", "rnn_"))
    )


def is_named_loss(operation: str) -> bool:
    """Whether it is one of torch's loss functions."""
    return operation.endswith("_loss") or "cross_entropy" in operation or operation == "kl_div"


class GradientSigns(NamedTuple):
    """A gradient's entries: how many, the shares that are negative and not zero, their sum and their absolute sum."""

    size: int
    negative: float
    nonzero: float
    net: float
    total: float


class OddRows(NamedTuple):
    """A matrix's rows from `start` on have entries of `size`, and the earlier ones of `usual_size`."""

    start: int
    size: float
    usual_size: float


class Initialiser(NamedTuple):
    """The method that sets a module's tensors: its own, or one of `owner` that takes the module."""

    module: str
    method: str
    owner: str | None = None


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer, and how the forward pass uses it."""

    name: str
    layer: str
    role: Role
    shape: tuple[int, ...]
    mean: float
    std: float
    lowest: float
    highest: float
    trainable: bool = True
    is_buffer: bool = False
    is_narrow: bool = False
    """Stored in 16 bits."""
    fan_in: float = 1
    fan_out: float = 1
    blocks: int = 1
    """Matrices stacked along the units: a recurrent layer's gates, or a fused query, key and value."""
    unit_axis: int | None = 0
    """The axis that counts output units; None where it is not one axis of the stored tensor."""
    multiplier: float | None = 1.0
    """The size of the weight as used over its size as stored; None where rescaling it has no such plain effect."""
    magnitude: str | None = None
    """Under weight normalisation, the parameter that holds the length."""
    padding_row: int | None = None
    identical_units: bool = False
    is_negated: bool = False
    """Its sign is flipped on the way to its use, as in `exp(-exp(weight))`."""
    is_patterned: bool = False
    """Its values differ, but follow a formula and not a random draw."""
    odd_rows: OddRows | None = None
    initialiser: Initialiser | None = None
    """Looked up only for buffers and frozen parameters."""
    path: str | None = None
    """What `get_parameter` calls it, which differs from `name` where a wrapper lies inside the model."""
    row_correlation: tuple[float, int] | None = None
    """How many standard deviations more alike a matrix's rows are than a random one's, and how many were compared."""
    trained: bool | None = False
    """Filled in by `Graph`. None: it cannot be told."""
    has_gradient: bool = False
    """Measured only for weights that are all zero."""
    like: str | None = None
    """For a weight that did not run, such as an idle expert's: the sibling whose use it borrows."""

    @property
    def rms(self) -> float:
        return math.hypot(self.mean, self.std)

    @property
    def is_zero(self) -> bool:
        return self.lowest == self.highest == 0

    @property
    def is_constant(self) -> bool:
        return self.lowest == self.highest

    @property
    def gain(self) -> float:
        """What it multiplies a signal's size by."""
        return self.rms * (self.multiplier or 1.0) * math.sqrt(self.fan_in)


def unnumbered(name: str, count: int = 0) -> str:
    """The same for the weights that play one part in each of several numbered blocks."""
    return re.sub(r"\d+", "#", name, count=count)


class Place(NamedTuple):
    """An operation, and where it ran."""

    operation: str
    layer: str | None
    source: str | None


class Axis(NamedTuple):
    """One of the things that a tensor's dimension counts. A flattened dimension counts several."""

    size: int
    origin: tuple[int, ...] | None = None
    """The input's node and its dimension, then the number of the piece for each time that it was split."""
    is_features: bool = False
    """It counts a layer's units."""
    moved: Place | None = None
    """The reshape that put an input's axis somewhere else by its size alone, and so scrambled the values."""


Layout = tuple[tuple[Axis, ...], ...]
"""The axes of each dimension. A dimension of size 1 has none."""


@dataclass(frozen=True)
class Span:
    """The values that a softmax, a norm or a sequence layer takes together, or that a position encoding numbers."""

    along: tuple[Axis, ...]
    beside: tuple[Axis, ...]
    """The axes that it treats as separate rows or sequences."""
    width: int
    sees_ahead: bool = False
    """Each position's result depends on the next position."""


@dataclass(frozen=True)
class Comparison:
    """A prediction that meets a target on the way to the loss. The statistics are the target's."""

    prediction: int
    layout: Layout
    """Of the prediction."""
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    """Of the prediction and of the target."""
    is_swapped: bool = False
    """The target comes first among the arguments."""
    is_given: bool = True
    """The target needs no gradient."""
    is_index: bool = False
    """The target holds whole numbers that pick a class."""
    ignored: float = 0.0
    """The share of those that the loss leaves out."""
    lowest: float = 0.0
    highest: float = 0.0
    values: tuple[float, ...] = ()
    """A sample, without those that the loss ignores."""
    copies: tuple[tuple[int, ...], int] | None = None
    """If the target is an input: the origin of that input's time axis, and by how many positions it is shifted."""
    slope: float | None = None
    """The mean sign of the loss's gradient at the result. For a difference, at the distance made of it."""


@dataclass(frozen=True)
class Node:
    """One operation. Figures are those of its result, and None where there is none to measure."""

    index: int
    kind: Kind
    operation: str
    layer: str | None
    """The innermost module that was running; None outside the model."""
    inputs: tuple[int, ...] = ()
    weights: tuple[str, ...] = ()
    constant: float | None = None
    """The factor of a scale, or the slope of a leaky ReLU."""
    tracks_gradient: bool = True
    size: int = 0
    samples: int = 0
    mean: float | None = None
    rms: float | None = None
    signal: float | None = None
    grad_norm: float | None = None
    dead: float | None = None
    saturated: float | None = None
    peak: float | None = None
    """Of a softmax or attention: the mean of each row's largest probability."""
    time_gain: float | None = None
    """Of a recurrent layer: how much a gradient grows on its way back through `time_steps`."""
    time_steps: int = 0
    time_fade: float | None = None
    """Of a recurrent layer: the share of a gradient that gets back to the first of `time_steps`."""
    gradient_signs: GradientSigns | None = None
    """At the logits of a `LOGISTIC` operation, or at a recurrent layer's output sequence."""
    channels_first: bool | None = None
    units: tuple[int, int] | None = None
    """Of a gate that reads a slice of a fused projection: the range of units in that slice."""
    stacked_layers: int = 1
    """Of a fused recurrent module."""
    source: str | None = None
    """The user's nearest line, as "path:line"."""
    numbers: tuple[float | None, ...] = ()
    """Its first few arguments, with None for each that is not a plain number."""
    differentiable: bool = True
    """A gradient could go back from it to a weight."""
    in_custom_function: bool = False
    """It ran in the `forward` of an `autograd.Function`, such as a reentrant checkpoint."""
    is_cut: bool = False
    """An input is differentiable, and its result is not."""
    cut_weight: Place | None = None
    """Where a trainable weight that it uses was taken off the graph."""
    foreign_shape: tuple[int, ...] | None = None
    """Of a trainable matrix that it uses, and that is not the model's."""
    made_at: str | None = None
    """The line that made that matrix, if it was made during the pass."""
    span: Span | None = None
    comparison: Comparison | None = None
    feature_sizes: tuple[float, ...] = ()
    """Of a first layer: the root mean square of each feature that it is given."""


@dataclass(frozen=True)
class Dataflow:
    """`nodes` are in execution order, so every input of a node comes before it."""

    nodes: tuple[Node, ...] = ()
    weights: Mapping[str, Weight] = field(default_factory=dict)
    selected: frozenset[str] = frozenset()
    """The modules that `include` and `exclude` leave in."""
    roots: Mapping[int, Layout] = field(default_factory=dict)
    """The nodes that the backward pass started from: the loss or, where that was not followed, the outputs."""
    dropouts: tuple[tuple[Place, float], ...] = ()
    """Each with the share that it dropped. They are not nodes."""
