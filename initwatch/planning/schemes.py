"""He, Xavier and orthogonal, with the fans and the activation that the dataflow shows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from initwatch.analysis.gates import Carry, bias_of, is_gate
from initwatch.analysis.graph import Graph
from initwatch.dataflow import DRAWN_ROLES, MATRIX_ROLES, Node, Weight
from initwatch.planning.edits import Edit, filled, normal, rounded

SCHEMES = ("auto", "he", "xavier", "orthogonal")
RELU_FAMILY = frozenset({"relu", "relu6", "leaky_relu", "prelu", "rrelu", "gelu", "silu", "mish", "hardswish"})
SOFT_RELUS = frozenset({"elu", "celu", "softplus"})
DEFAULT_SLOPES = {"prelu": 0.25, "rrelu": 0.23}
TANH_GAIN = 5 / 3
HEAD_STD = 0.01
DEEP = 8
"""Up to this many residual branches, scaling their last layers is enough."""
TABLE_STD = 0.02
TIED_LOGIT = 3.0
"""A tied embedding also makes the logits, and a token's logit for itself is up to the width times its std."""
COORDINATES = 4
"""A sine network's first layer sets its frequencies. With this few inputs it takes the wide draw of SIREN."""
NEUTRAL_VALUES = {"gain": 1, "scale": 1, "running-variance": 1}
FEWEST_TO_CENTRE = 8
"""Inputs of a unit. Making fewer weights sum to zero would take away too much of what it can tell apart."""
SIGMOID_SLOPE = 0.25
LARGEST_GATE_BIAS, LARGEST_HEAD_BIAS = 10, 1e6
"""Beyond these, a bias is no longer taken for a forget gate's, a class prior or the targets' mean."""


def carrying(graph: Graph, carry: Carry, size: float) -> list[Edit]:
    """Give a gate a bias of `size` towards keeping the earlier value. Nothing if its bias cannot be found."""
    bias = bias_of(graph, carry.sigmoid)
    value = -size if carry.is_complement else size
    return [replace(filled(bias.weight, value, "reset-bias"), rows=bias.rows)] if bias else []


def tied_std(width: int) -> float:
    return min(max(TIED_LOGIT / width, TABLE_STD), width**-0.5)


@dataclass(frozen=True)
class Style:
    scheme: str = "auto"
    distribution: str = "normal"
    mode: str = "fan_in"
    small_head: bool = True
    damp_branches: bool = False
    """Also shrink normalised branches, and the inner layers of a deep stack of bare ones."""
    critical: bool = False
    """Use the gain at which the activation's slope at zero is undone, as very deep tanh and sigmoid stacks need."""
    gentle_loops: bool = False
    """Leave out a ReLU's gain in a recurrence, where it is on the edge of blowing up."""


REPAIR_STYLE = Style(small_head=False, damp_branches=True, gentle_loops=True)
"""The head keeps the signal's size: a small one would make the layers before it wait for their gradient."""


class Schemes:
    def __init__(self, graph: Graph, style: Style = REPAIR_STYLE) -> None:
        self._graph, self._style = graph, style
        tied = [weight for weight in graph.weights.values() if self.is_tied(weight)]
        self._tied_stds = {weight.shape[-1]: self._tied_std(weight) for weight in tied}
        """By width: the tables that are added to a tied one must be as small as it is."""
        self._branches = {flag: sum(n == flag for n in graph.branch_ends.values()) for flag in (False, True)}

    @cached_property
    def _is_rectified_stack(self) -> bool:
        stages = [stage for trunk in self._graph.trunks for stage in trunk[:-1]]
        rectified = (s.is_plain and any(node.operation in RELU_FAMILY for node in s.nodes) for s in stages)
        return len(stages) > 2 and all(rectified)

    def is_tied(self, weight: Weight) -> bool:
        return {"embedding", "dense"} <= {node.kind for node in self._graph.uses.get(weight.name, ())}

    def is_loop(self, weight: Weight) -> bool:
        return weight.role == "recurrent" or weight.name in self._graph.loops

    def edit(self, weight: Weight) -> Edit:
        """The usual starting values for a weight that plays its part."""
        if weight.role not in DRAWN_ROLES:
            if weight.role in ("shift", "other") and len(weight.shape) > 1:
                return normal(weight, TABLE_STD, "reinitialize")
            return filled(weight, NEUTRAL_VALUES.get(weight.role, 0) * (weight.multiplier is not None), "reinitialize")
        graph, style = self._graph, self._style
        node = graph.node_of(weight)
        if weight.role == "embedding" or self.is_tied(weight):
            std = self._tied_stds.get(weight.shape[-1]) or 1 / self._constant(graph.consumers[node.index])
            return normal(weight, std, distribution=style.distribution)
        follower = graph.follower(node)
        activation, slope = _activation(node, follower.activation)
        weight = self._split_if_fused(weight, follower.attention)
        if style.scheme == "auto" and weight.name in graph.head_weights and activation not in RELU_FAMILY:
            if style.small_head or not self._is_rectified_stack:
                return self._plain(weight, HEAD_STD if style.small_head else 1 / math.sqrt(weight.fan_in))
            return replace(self._he(weight, math.sqrt(2), "relu", 0.0), action=None)  # He throughout, as is usual
        gain = _gain(activation, slope)
        if activation in ("sin", "cos"):
            if graph.depth[node.index] == 1 and weight.fan_in <= COORDINATES and follower.factor > 1:
                return self._plain(weight, 1 / (weight.fan_in * math.sqrt(3)))
            return self._plain(weight, math.sqrt(2 / weight.fan_in) / follower.factor)
        if style.critical and activation in ("tanh", "sigmoid") and weight.unit_axis is not None:
            if activation == "tanh":
                return self.orthogonal(weight, 1.0)
            edit = self._plain(weight, 1 / SIGMOID_SLOPE / math.sqrt(weight.fan_in), "xavier")
            return replace(edit, centred=weight.fan_in > FEWEST_TO_CENTRE)
        scheme = style.scheme
        if scheme == "auto":
            is_orthogonal = self.is_loop(weight) or follower.attention is not None
            scheme = "orthogonal" if is_orthogonal else "he" if activation in RELU_FAMILY | SOFT_RELUS else "xavier"
        if scheme == "orthogonal":
            is_rectified = activation in RELU_FAMILY and not style.gentle_loops
            return self.orthogonal(weight, gain if is_rectified or not self.is_loop(weight) else 1.0)
        edit = self._he(weight, gain, activation, slope) if scheme == "he" else self._xavier(weight, gain)
        return self._scaled_if_branch_end(edit, node) if style.scheme == "auto" else edit

    def with_companions(self, edits: Iterable[Edit]) -> Iterator[Edit]:
        """Each edit, then what must change with it: a weight norm's length, and the layer's bias."""
        by_layer: dict[str, list[Weight]] = {}
        for weight in self._graph.weights.values():
            if weight.role == "bias" and not weight.is_zero:
                by_layer.setdefault(weight.layer, []).append(weight)
        for edit in edits:
            yield edit
            weight = edit.weight
            if weight.magnitude and edit.std:
                length = self._graph.weights[weight.magnitude]
                yield filled(length, edit.std * math.sqrt(math.prod(weight.shape) / math.prod(length.shape)))
            if weight.role in MATRIX_ROLES and not edit.rows:
                biases = by_layer.pop(weight.layer, [])
                yield from (filled(bias, 0) for bias in biases if bias.trainable and not self.is_deliberate(bias))

    def is_deliberate(self, bias: Weight) -> bool:
        """Whether it is a class prior or a gate's: beyond torch's default range, in a head, a gate or a recurrence."""
        graph = self._graph
        node = graph.node_of(bias)
        matrices = graph.weights_of(node)
        is_head = bias.name in graph.head_weights
        if not (is_head or node.kind == "recurrent" or is_gate(graph, node)):
            return False
        largest = max(bias.highest, -bias.lowest)
        default_bound = 1.001 / math.sqrt(matrices[-1].fan_in) if matrices else 0.0
        return default_bound < largest < (LARGEST_HEAD_BIAS if is_head else LARGEST_GATE_BIAS)

    def _tied_std(self, weight: Weight) -> float:
        """A model that scales its logits down by itself has room for a larger table."""
        graph = self._graph
        head = next(node for node in graph.uses[weight.name] if node.kind == "dense")
        after = graph.follower(head)
        # A division before a tanh is a soft cap, which multiplies back afterwards.
        scale = self._constant(graph.nodes[i] for i in head.inputs) * (1.0 if after.activation else after.factor)
        return tied_std(weight.shape[-1]) / min(scale, 1.0)

    def _constant(self, nodes: Iterable[Node]) -> float:
        """The factor of the first among them that multiplies by a number."""
        return abs(next((node.constant for node in nodes if node.kind == "scale" and node.constant), 1.0))

    def _split_if_fused(self, weight: Weight, attention: Node | None) -> Weight:
        """One matrix for queries, keys and values is three, each with its own fan-out."""
        if attention is None or weight.blocks > 1 or weight.fan_out % 3 or weight.unit_axis is None:
            return weight
        is_fused = weight.fan_out == 3 * weight.fan_in or attention.inputs.count(self._graph.node_of(weight).index) == 3
        return replace(weight, blocks=3, fan_out=weight.fan_out // 3) if is_fused else weight

    def _scaled_if_branch_end(self, edit: Edit, node: Node) -> Edit:
        graph = self._graph
        normalised = graph.branch_ends.get(node.index)
        if (
            node.index in graph.inside_bare_branches
            and self._style.damp_branches
            and self._branches[False] > DEEP
            and edit.std
        ):
            # As in Fixup: the branches' updates add up, so their inner layers must shrink with their number too.
            return self._restyled(edit, edit.std * (DEEP / self._branches[False]) ** 0.5, "scale-residual")
        if normalised is None or self._branches[normalised] < 2 or edit.std is None:
            return edit
        if not normalised:
            return self._restyled(edit, edit.std / self._branches[False], "scale-residual")
        if self._style.damp_branches and node.index in graph.joins_stream:
            return self._restyled(edit, edit.std / math.sqrt(self._branches[True]), edit.action)
        return edit

    def _restyled(self, edit: Edit, std: float, action: str | None) -> Edit:
        return normal(edit.weight, std, action, self._style.distribution)

    def _plain(self, weight: Weight, std: float, action: str | None = None) -> Edit:
        return normal(weight, std / _multiplier(weight), action, self._style.distribution)

    def _he(self, weight: Weight, gain: float, activation: str | None, slope: float) -> Edit:
        style = self._style
        fan = weight.fan_in if style.mode == "fan_in" else weight.fan_out
        if fan != _torch_fans(weight)[style.mode == "fan_out"] or _multiplier(weight) != 1:
            return self._plain(weight, gain / math.sqrt(fan), "he")
        nonlinearity = "linear" if gain == 1 else "tanh" if activation == "tanh" else "leaky_relu" if slope else "relu"
        options: list[tuple[str, float | str]] = [("a", slope)] * bool(slope)
        options += [("mode", "fan_out")] * (style.mode == "fan_out") + [("nonlinearity", nonlinearity)]
        return Edit(weight, f"kaiming_{style.distribution}_", tuple(options), gain / math.sqrt(fan), "he")

    def _xavier(self, weight: Weight, gain: float) -> Edit:
        fans = weight.fan_in + weight.fan_out
        std = gain * math.sqrt(2 / fans)
        if fans != sum(_torch_fans(weight)) or _multiplier(weight) != 1:
            return self._plain(weight, std, "xavier")
        return Edit(weight, f"xavier_{self._style.distribution}_", _gain_option(gain), std, "xavier")

    def orthogonal(self, weight: Weight, gain: float) -> Edit:
        shape = list(weight.shape)
        blocks = weight.blocks if weight.unit_axis is not None else 1
        shape[weight.unit_axis or 0] //= blocks
        rows, columns = shape[0], math.prod(shape[1:])
        if len(shape) < 2 or (weight.unit_axis is None and len(shape) == 2):
            return self._plain(weight, gain / math.sqrt(weight.fan_in), "orthogonal")
        if weight.fan_in not in (rows, columns) or weight.fan_in * weight.fan_out < rows * columns:
            gain *= math.sqrt(max(rows, columns) / weight.fan_in)  # groups, or a stack of experts: match the variance
        gain /= _multiplier(weight)
        return Edit(
            weight, "orthogonal_", _gain_option(gain), gain / math.sqrt(max(rows, columns)), "orthogonal", blocks
        )


def _activation(node: Node, follower: Node | None) -> tuple[str | None, float]:
    if node.kind == "recurrent":
        return "relu" if "relu" in node.operation else None, 0.0
    if follower is None:
        return None, 0.0
    return follower.operation, follower.constant or DEFAULT_SLOPES.get(follower.operation, 0.0)


def _gain(activation: str | None, slope: float) -> float:
    if activation in RELU_FAMILY | SOFT_RELUS:
        return math.sqrt(2 / (1 + slope**2))
    return TANH_GAIN if activation == "tanh" else 1.0


def _gain_option(gain: float) -> tuple[tuple[str, float], ...]:
    return () if gain == 1 else (("gain", float(f"{gain:.5g}") if gain > 0.1 else rounded(gain)),)


def _multiplier(weight: Weight) -> float:
    """Under weight normalisation the length is set apart, so the direction's own scale is free."""
    return 1.0 if weight.magnitude else weight.multiplier or 1.0


def _torch_fans(weight: Weight) -> tuple[int, int]:
    """What torch.nn.init makes of the shape alone."""
    if len(weight.shape) < 2:
        return 0, 0
    area = math.prod(weight.shape[2:])
    return weight.shape[1] * area, weight.shape[0] * area
