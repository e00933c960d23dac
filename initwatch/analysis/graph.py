"""Questions about a dataflow's shape: what follows a layer, where the skips are, what everything passes through."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from initwatch.analysis.training import with_training
from initwatch.dataflow import DRAWN_ROLES, MATRIX_ROLES, WEIGHTED_KINDS, Dataflow, Node, Weight

LOOK_AHEAD = 12
"""Operations between a weight and its activation or attention: room for a hand-written norm and rotary embeddings."""
STEPS_PAST_A_LAYER = 2
"""Where a weight's output goes straight into another layer, only an activation this near still counts as its own."""
STEPS_TO_SOFTMAX = 4
"""From attention scores: room for a scale, a mask and a bias."""
ANCESTOR_SEARCH = 2000
MAX_TRUNKS = 8
LOOP_USES = 4
"""A weight that feeds itself this often is a hand-written recurrence."""
PASS_THROUGH = frozenset({"scale", "sum", "norm", "spread", "other"})


@dataclass(frozen=True)
class Stage:
    """A stretch of the network that everything passes through: a layer with its activation, or a residual block."""

    start: Node
    end: Node
    nodes: tuple[Node, ...]
    """Those after `start`, up to and with `end`."""
    has_side_exit: bool = False
    """A gradient also comes into it from another output, such as a second head."""

    @cached_property
    def weighted(self) -> list[Node]:
        return [node for node in self.nodes if node.kind in WEIGHTED_KINDS]

    @property
    def is_normalised(self) -> bool:
        return any(node.kind == "norm" for node in self.nodes)

    @cached_property
    def layers_in_series(self) -> int:
        """The fewest weighted layers on any way through it: 0 for a residual block."""
        fewest = {self.start.index: 0}
        for node in self.nodes:
            before = min((fewest[index] for index in node.inputs if index in fewest), default=0)
            fewest[node.index] = before + (node.kind in WEIGHTED_KINDS) * node.stacked_layers
        return fewest[self.end.index]

    @property
    def is_plain(self) -> bool:
        return len(self.weighted) == 1 and not any(len(set(node.inputs)) > 1 for node in self.nodes)

    @property
    def forward_gain(self) -> float | None:
        """Of the part that depends on the input, where the batch shows that."""
        if self.start.rms is None:  # token ids
            return self.end.signal or self.end.rms
        if self.start.signal and self.end.signal is not None:
            return ratio(self.end.signal, self.start.signal)
        return ratio(self.end.rms, self.start.rms)

    @property
    def backward_gain(self) -> float | None:
        gain = ratio(self.start.grad_norm, self.end.grad_norm)
        return min(gain, 1.0) if gain and self.has_side_exit else gain


@dataclass(frozen=True)
class Follower:
    """What a weighted node's output meets first."""

    activation: Node | None = None
    factor: float = 1.0
    """The constant that it is multiplied by on the way."""
    is_normalised: bool = False
    attention: Node | None = None


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole and math.isfinite(part) and math.isfinite(whole) else None


class Graph:
    def __init__(self, dataflow: Dataflow) -> None:
        self.nodes, self.weights, self.selected = (
            list(dataflow.nodes),
            with_training(dataflow.weights),
            dataflow.selected,
        )
        self.consumers: list[list[Node]] = [[] for _ in self.nodes]
        self.depth: list[int] = []
        """The most weighted nodes on any path up to each node."""
        self.uses: dict[str, list[Node]] = {}
        for node in self.nodes:
            if node.kind == "norm" and len({self.depth[index] for index in node.inputs}) > 1:
                # Its divisor is not computed from the signal: it is a graph's degrees, say.
                node = self.nodes[node.index] = replace(node, kind="product")
            for index in dict.fromkeys(node.inputs):
                self.consumers[index].append(node)
            self.depth.append(max((self.depth[i] for i in node.inputs), default=0) + (node.kind in WEIGHTED_KINDS))
            for name in node.weights:
                self.uses.setdefault(name, []).append(node)

    def weights_of(self, node: Node, roles: Collection[str] = DRAWN_ROLES) -> list[Weight]:
        return [self.weights[name] for name in node.weights if self.weights[name].role in roles]

    def node_of(self, weight: Weight) -> Node:
        return self.uses[weight.like or weight.name][0]

    def is_fresh(self, nodes: Collection[Node]) -> bool:
        """Whether any of their matrices is a watched one that training has not shaped."""
        matrices = [weight for node in nodes for weight in self.weights_of(node)]
        return any(weight.trained is False and weight.layer in self.selected for weight in matrices)

    @cached_property
    def weighted_by_layer(self) -> dict[str | None, list[Node]]:
        found: dict[str | None, list[Node]] = {}
        for node in self.nodes:
            if node.kind in WEIGHTED_KINDS:
                found.setdefault(node.layer, []).append(node)
        return found

    @cached_property
    def end(self) -> Node | None:
        """The model's result before any loss: the deepest weighted node, with the sums and norms that close it."""

        def closes(node: Node) -> bool:
            merges = node.kind in ("sum", "product") and len(set(node.inputs)) > 1 and node.operation != "sub"
            return node.layer is not None and node.size > 1 and (merges or node.kind == "norm")

        candidates = [node for node in self.nodes if node.kind in WEIGHTED_KINDS or closes(node)]
        reached = [node for node in candidates if node.grad_norm is not None] or candidates
        return max(reached, key=lambda node: (self.depth[node.index], node.index), default=None)

    @cached_property
    def heads(self) -> list[Node]:
        """The dense layers that make the model's outputs."""
        feeds_more = [False] * len(self.nodes)
        for node in reversed(self.nodes):
            inside = node.kind in WEIGHTED_KINDS or (node.kind in ("norm", "attention") and node.layer is not None)
            for index in node.inputs:
                feeds_more[index] |= inside or feeds_more[node.index]
        dense = (node for node in self.nodes if node.kind == "dense" and not feeds_more[node.index])
        return [node for node in dense if node.index not in self.branch_ends]

    @cached_property
    def head_weights(self) -> frozenset[str]:
        heads = {node.index for node in self.heads}
        names = {name for node in self.heads for name in node.weights}
        return frozenset(n for n in names if all(use.index in heads or use.kind != "dense" for use in self.uses[n]))

    @cached_property
    def inputs(self) -> list[Node]:
        """The inputs that weights act on, unlike masks and initial states of zeros."""
        first_fed = [False] * len(self.nodes)
        for node in reversed(self.nodes):
            is_first = node.kind in WEIGHTED_KINDS and self.depth[node.index] == 1
            for index in node.inputs:
                first_fed[index] |= is_first or (first_fed[node.index] and not self.depth[node.index])
        return [node for node in self.nodes if node.kind == "input" and first_fed[node.index]]

    @cached_property
    def trunks(self) -> list[list[Stage]]:
        """For each input, the stages between it and the end."""
        sources = [node for node in self.inputs if node.rms != 0 and node.index in self.above_end]
        return [stages for node in sources[:MAX_TRUNKS] if (stages := self._stages(node))]

    @cached_property
    def above_end(self) -> frozenset[int]:
        above = set() if self.end is None else {self.end.index}
        for node in reversed(self.nodes):
            if node.index in above:
                above.update(node.inputs)
        return frozenset(above)

    def blocks(self, nodes: Collection[Node]) -> bool:
        """Whether some input has no way to the end that avoids them."""
        if not nodes or self.end is None:
            return False
        closed = {node.index for node in nodes}
        connected = [node for node in self.inputs if node.index in self.above_end and node.rms != 0]
        return not connected or any(self.end.index not in self.below(n, closed) for n in connected[:MAX_TRUNKS])

    def follower(self, node: Node) -> Follower:
        frontier, seen = [(node, 1.0, False)], {node.index}
        first: Follower | None = None
        for step in range(LOOK_AHEAD):
            onward = []
            for above, factor, normalised in frontier:
                for below in self.consumers[above.index]:
                    if below.kind == "activation":
                        return Follower(below, factor, normalised)
                    if self._is_attention(below):
                        return Follower(None, factor, normalised, below)
                    if below.kind in WEIGHTED_KINDS:
                        first = first or Follower(None, factor, normalised)
                    elif (
                        self._passes_through(below)
                        and below.index not in seen
                        and not (first and step > STEPS_PAST_A_LAYER)
                    ):
                        seen.add(below.index)
                        scaled = factor * abs(below.constant or 1.0) if below.kind == "scale" else factor
                        # A norm after a residual sum acts on the whole stream, not on this layer.
                        is_norm = below.kind == "norm" and node.index not in self.joins_stream
                        onward.append((below, scaled, normalised or is_norm))
            if not onward:
                break
            frontier = onward
        return first or Follower(None, frontier[0][1], frontier[0][2])

    @cached_property
    def residual_sums(self) -> dict[int, tuple[Node, Node]]:
        """Each sum of a signal and a function of it, with its skip and its branch."""
        found = {}
        for node in self.nodes:
            if node.kind == "sum" and len(set(node.inputs)) == 2:
                skip, branch = sorted(set(node.inputs), key=lambda index: (self.depth[index], index))
                if self.depth[branch] > self.depth[skip] and self.descends(self.nodes[branch], self.nodes[skip]):
                    found[node.index] = self.nodes[skip], self.nodes[branch]
        return found

    @cached_property
    def branch_ends(self) -> dict[int, bool]:
        """The last dense node of each residual branch, and whether the branch is normalised."""
        found: dict[int, bool] = {}
        for total, (skip, branch) in self.residual_sums.items():
            inside = list(self._above(branch, stop=skip.index))
            after = self.consumers[total]
            # A norm after a chain of sums is a pre-norm model's final one.
            is_post_norm = {node.kind for node in after} == {"norm"} and skip.index not in self.residual_sums
            normalised = is_post_norm or any(node.kind == "norm" for node in (skip, *inside))
            deepest = self.depth[branch.index]
            found |= {n.index: normalised for n in inside if n.kind == "dense" and self.depth[n.index] == deepest}
        return found

    @cached_property
    def inside_bare_branches(self) -> frozenset[int]:
        """The dense nodes before the last in residual branches that are not normalised."""
        found: set[int] = set()
        for skip, branch in self.residual_sums.values():
            dense = {node.index for node in self._above(branch, stop=skip.index) if node.kind == "dense"}
            if any(self.branch_ends.get(index) is False for index in dense):
                found |= dense
        return frozenset(found - self.branch_ends.keys())

    @cached_property
    def joins_stream(self) -> frozenset[int]:
        """The branch ends whose output is added as it is, with no norm of its own."""
        return frozenset(i for i in self.branch_ends if not any(c.kind == "norm" for c in self.consumers[i]))

    @cached_property
    def loops(self) -> dict[str, list[Node]]:
        """Matrices that feed themselves, with their uses in order of time."""
        repeated = ((n, uses) for n, uses in self.uses.items() if len(uses) >= LOOP_USES)
        return {
            name: uses
            for name, uses in repeated
            if self.weights[name].role in MATRIX_ROLES and self.descends(uses[-1], uses[-2])
        }

    def descends(self, node: Node, ancestor: Node) -> bool:
        return any(ancestor.index in above.inputs for above in self._above(node, stop=ancestor.index))

    def _above(self, node: Node, stop: int) -> Iterator[Node]:
        """The node, and those that feed it and ran after `stop`."""
        pending, seen = [node], {node.index}
        while pending and len(seen) < ANCESTOR_SEARCH:
            yield (current := pending.pop())
            fresh = {index for index in current.inputs if index > stop} - seen
            seen |= fresh
            pending += (self.nodes[index] for index in sorted(fresh))

    def layers_feeding(self, node: Node) -> list[Node]:
        """The nearest weighted node on each way back from it, or the node itself if it is one."""
        pending, seen, found = [node], {node.index}, []
        while pending:
            if (current := pending.pop()).kind in WEIGHTED_KINDS:
                found.append(current)
            else:
                pending += (self.nodes[index] for index in sorted(set(current.inputs) - seen))
                seen.update(current.inputs)
        return found

    def below(self, node: Node, closed: Collection[int] = ()) -> set[int]:
        """The node, and all that it reaches without passing through `closed`."""
        below = {node.index}
        for other in self.nodes[node.index + 1 :]:
            if other.index not in closed and not below.isdisjoint(other.inputs):
                below.add(other.index)
        return below

    def _passes_through(self, node: Node) -> bool:
        """Also a product with something that was given, such as a mask or a graph's adjacency."""
        is_masked = node.kind == "product" and sum(self.depth[index] > 0 for index in node.inputs) == 1
        return is_masked or node.kind in PASS_THROUGH

    def _is_attention(self, node: Node) -> bool:
        if node.kind != "product" or node.operation in ("mul", "div"):
            return node.kind == "attention"
        if any(self.nodes[index].kind == "softmax" for index in node.inputs):
            return True
        for _ in range(STEPS_TO_SOFTMAX):
            node = next(iter(self.consumers[node.index]), node)
            if node.kind not in PASS_THROUGH:
                break
        return node.kind == "softmax"

    def _stages(self, source: Node) -> list[Stage]:
        path = [self.nodes[index] for index in sorted(self.below(source) & self.above_end)]
        on_path = {node.index: position for position, node in enumerate(path)}
        boundaries: list[int] = []
        reach = last_cut = 0
        for position, node in enumerate(path):
            if node.kind in WEIGHTED_KINDS and (not boundaries or self._has_weights(path, boundaries[-1], last_cut)):
                boundaries.append(last_cut)
            if reach <= position and (node.rms is not None or not self.depth[node.index]):
                last_cut = position  # no edge passes over it
            reach = max([reach, *(on_path.get(below.index, 0) for below in self.consumers[node.index])])
        ends = [*boundaries[1:], len(path) - 1]
        exits = [any(c.grad_norm and c.index not in self.above_end for c in self.consumers[n.index]) for n in path]
        spans = zip(boundaries, ends, strict=False)
        return [Stage(path[a], path[b], tuple(path[a + 1 : b + 1]), any(exits[a:b])) for a, b in spans]

    def _has_weights(self, path: list[Node], after: int, until: int) -> bool:
        return self.depth[path[until].index] > self.depth[path[after].index]
