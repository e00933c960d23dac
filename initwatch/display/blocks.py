"""Finds a model's repeated blocks from its layers' names, and places the layers along an axis of depth."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from initwatch.records import BLOCK_MARK

STREAM = "residual stream"
OUTSIDE = "other layers"
FEWEST_ROLES = 3
"""With fewer, as in a Linear and its activation, a single line reads better."""
MOST_ROLES = 32
"""In one stack. With more, its blocks are not really alike."""
MOST_SIBLINGS = 4
"""More numbered siblings than this within a block, such as experts, share one role."""

_INDEX = re.compile(r"(?<![^.])\d+(?=\.|$)")


@dataclass(frozen=True)
class Stack:
    """Numbered blocks that hold the same layers, such as `model.layers.0` to `model.layers.31`."""

    blocks: list[str]
    roles: dict[str, list[list[str]]]
    """By short name, such as `q_proj`: its layers in each block. That is one layer, unless there are experts."""


@dataclass(frozen=True)
class Depths:
    """Where each layer stands on an axis from input to output. A repeated block takes one position."""

    stops: list[str]
    """The name of the layer or the block at each position."""
    position: dict[str, int]
    """Of each layer, and of each block's output."""
    stacks: list[Stack]
    outside: list[str]
    """The layers that are in no block."""

    def by_role(self) -> dict[str, list[str]]:
        """All the names of `position`, each under its role, and block by block within that."""
        groups = {STREAM: [block + BLOCK_MARK for stack in self.stacks for block in stack.blocks]}
        for stack in self.stacks:
            for role, layers in stack.roles.items():
                groups.setdefault(role, []).extend(name for names in layers for name in names)
        return groups | {OUTSIDE: self.outside}


@lru_cache(maxsize=16)
def depths(names: tuple[str, ...]) -> Depths:
    """`names` are in execution order. Unless most of them are in repeated blocks, there are no stacks."""
    stacks = _stacks(names, 0)
    block_of = {
        name: block
        for stack in stacks
        for layers in stack.roles.values()
        for block, members in zip(stack.blocks, layers, strict=True)
        for name in members
    }
    if 2 * len(block_of) < len(names):
        stacks, block_of = [], {}
    stops = {stop: index for index, stop in enumerate(dict.fromkeys(block_of.get(name, name) for name in names))}
    position = {name: stops[block_of.get(name, name)] for name in names}
    position |= {block + BLOCK_MARK: stops[block] for block in block_of.values()}
    return Depths(list(stops), position, stacks, [name for name in names if name not in block_of])


def typical(values: Iterable[float | None]) -> float | None:
    """The median, or a non-finite value if there is one: that must not be hidden."""
    known = sorted(value for value in values if value is not None)
    return next((value for value in known if not math.isfinite(value)), known[len(known) // 2] if known else None)


def _stacks(names: Sequence[str], start: int) -> list[Stack]:
    """The outermost stacks whose index stands at or after character `start` of the names."""
    candidates: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        if (index := _INDEX.search(name, start)) and index.end() < len(name):
            candidates[name[: index.start()]][name[: index.end()]].append(name)
    stacks = []
    for blocks in candidates.values():
        stack = _as_stack(blocks)
        if stack is None or any(len(names) > 1 for layers in stack.roles.values() for names in layers):
            # Stacks within the blocks: experts if the blocks have much else besides, and otherwise these are stages.
            inner = [own for block, members in blocks.items() for own in _stacks(members, len(block))]
            taken = {name for own in inner for layers in own.roles.values() for names in layers for name in names}
            rest = {block: [name for name in members if name not in taken] for block, members in blocks.items()}
            if stack is None or _as_stack(rest) is None:
                stacks += inner
                continue
        stacks.append(stack)
    return stacks


def _as_stack(blocks: dict[str, list[str]]) -> Stack | None:
    if len(blocks) < 2:
        return None
    paths = {name: name[len(block) + 1 :] for block, members in blocks.items() for name in members}
    role_of = _merging_siblings(set(paths.values()))
    roles: dict[str, list[list[str]]] = defaultdict(lambda: [[] for _ in blocks])
    for number, members in enumerate(blocks.values()):
        for name in members:
            roles[role_of[paths[name]]][number].append(name)
    repeated = sum(sum(map(bool, layers)) > 1 for layers in roles.values())
    if repeated < FEWEST_ROLES or len(roles) > MOST_ROLES:
        return None
    return Stack(list(blocks), dict(zip(_short_names(list(roles)), roles.values(), strict=True)))


def _merging_siblings(paths: set[str]) -> dict[str, str]:
    """Each path's role: itself, or `experts.*.up` where many paths differ only in an index before the last part."""
    general = {path: _INDEX.sub("*", path.rpartition(".")[0]) + path[max(path.rfind("."), 0) :] for path in paths}
    siblings = Counter(general.values())
    return {path: role if siblings[role] > MOST_SIBLINGS else path for path, role in general.items()}


def _short_names(paths: Sequence[str]) -> list[str]:
    """The shortest ending of each path that starts with a word and that no other path has."""
    endings = [[".".join(path.split(".")[cut:]) for cut in range(path.count("."), -1, -1)] for path in paths]
    uses = Counter(ending for own in endings for ending in own)
    return [next((ending for ending in own if uses[ending] == 1 and ending[:1].isalpha()), own[-1]) for own in endings]
