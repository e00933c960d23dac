"""The model's modules, under the names that users know them by."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import chain
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from initwatch.capture import compat
from initwatch.capture.tensors import is_sharded

Patterns = str | Iterable[str] | None

MAX_LAYERS = 200_000
"""The largest open mixtures of experts have about 100,000 layers."""

ACTIVATION_MODULES: dict[type, str] = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.Tanh: "tanh",
    nn.Sigmoid: "sigmoid",
    nn.Hardsigmoid: "hardsigmoid",
}


class Slot(NamedTuple):
    """Where a parameter is kept."""

    holder: nn.Module
    key: str
    name: str


@dataclass(eq=False)
class ModuleInfo:
    """One module of the model, with what has been learnt about it."""

    name: str
    module: nn.Module
    parent: ModuleInfo | None = None
    selected: bool = True
    is_layer: bool = False
    is_block: bool = False
    """One of a numbered run of like modules, such as `layers.7`, and inside no other."""
    slots: list[Slot] = field(default_factory=list)
    """Its own parameters, and those of children that only hold weights for it."""
    weight_slots: list[Slot] = field(default_factory=list)
    activation: str | None = None
    """The activation that it is."""
    feeds: str | None = None
    """The functional activation that its output goes straight into."""
    channels_first: bool | None = None

    @property
    def is_measured(self) -> bool:
        return self.selected and (self.is_layer or self.is_block)

    def weights(self) -> list[Tensor]:
        return _look_up(self.weight_slots)

    def parameters(self) -> list[Tensor]:
        return _look_up(self.slots)

    def lineage(self) -> Iterator[ModuleInfo]:
        info: ModuleInfo | None = self
        while info is not None:
            yield info
            info = info.parent


def wrapped_module(module: nn.Module) -> nn.Module | None:
    if isinstance(module, DistributedDataParallel | DataParallel):
        return module.module
    children = dict(module.named_children())
    return next((children[name] for name in compat.WRAPPED_ATTRIBUTES if name in children), None)


def unwrap(module: nn.Module) -> nn.Module:
    while (inner := wrapped_module(module)) is not None:
        module = inner
    return module


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def as_one_model(networks: object) -> nn.Module:
    """A module, or a container of the modules in a list or a dict."""
    if isinstance(networks, nn.Module):
        return networks
    members = networks.values() if isinstance(networks, Mapping) else networks
    if not isinstance(networks, Mapping | list | tuple) or not all(isinstance(m, nn.Module) for m in members):  # type: ignore[attr-defined]
        raise TypeError(f"model must be a torch.nn.Module, or a list or dict of them, not {type(networks).__name__}")
    container = nn.Module()
    for name, network in networks.items() if isinstance(networks, Mapping) else enumerate(networks):
        compat.own_children(container)[str(name)] = network  # `add_module` refuses names such as "eval"
    return container


class ModelIndex:
    """The modules of a model by name, less the wrappers around them."""

    def __init__(self, model: nn.Module, include: Patterns = None, exclude: Patterns = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self.model = model
        self.by_module: dict[int, ModuleInfo] = {}
        self._patterns = {"include": _as_list("include", include), "exclude": _as_list("exclude", exclude)}
        self._build()
        for argument, patterns in self._patterns.items():
            for pattern in (pattern for pattern in patterns or () if not self._named_by(pattern)):
                names = [name for name in self.modules if name][:2000]
                hint = ", ".join(map(repr, get_close_matches(pattern, names) or names[:5]))
                raise ValueError(f"{argument} pattern {pattern!r} matches no layer; layers have names such as {hint}")
        if not any(info.is_layer for info in self.selected) or (type(model) is nn.Module and len(self.modules) == 1):
            raise ValueError("the model, with include and exclude, leaves no layer to watch")
        if len(self.selected) > MAX_LAYERS:
            raise ValueError(
                f"the model has {len(self.selected):,} modules and the limit is {MAX_LAYERS:,}: "
                "choose some with include="
            )

    def refresh(self) -> bool:
        """Follow new layers, pruning and parametrisations. Says whether there were any."""
        has_changed = self._structure != self._read_structure()
        if has_changed:
            self._build()
        return has_changed

    def named_tensors(self) -> Iterator[tuple[str, ModuleInfo, Tensor]]:
        """Parameters and buffers, tied ones under each of their names."""
        for info in self.modules.values():
            for slot in info.slots:
                yield from ((slot.name, info, parameter) for parameter in _look_up([slot]))
            for key, buffer in compat.own_buffers(info.module).items():
                if buffer is not None:
                    yield join(info.name, key), info, buffer

    def is_sharded(self) -> bool:
        return any(map(is_sharded, self.model.parameters()))

    def _build(self) -> None:
        known, self.by_module = self.by_module, {}
        self.modules: dict[str, ModuleInfo] = {}
        self.wrappers: list[nn.Module] = []
        self._visit(self.model, "", None, known)
        self.root = self.modules[""]
        wanted, unwanted = (self._matching(patterns) for patterns in self._patterns.values())
        for info in self.modules.values():
            info.selected = (wanted is None or info.name in wanted) and info.name not in (unwanted or ())
        numbered = [info for info in self.modules.values() if info.name.rpartition(".")[2].isdigit()]
        likes = Counter((info.parent, type(info.module)) for info in numbered if not info.is_layer)
        for info in numbered:  # parents come first
            info.is_block = False
            info.is_block = likes[info.parent, type(info.module)] > 1 and not any(i.is_block for i in info.lineage())
        self.selected = [info for info in self.modules.values() if info.selected]
        self.weighted = [info for info in self.selected if info.slots]
        self._structure = self._read_structure()

    def _read_structure(self) -> list[object]:
        modules = [info.module for info in self.modules.values()]
        children = chain.from_iterable(compat.own_children(module).values() for module in modules)
        return [*map(id, children), *chain.from_iterable(compat.own_parameters(module).keys() for module in modules)]

    def _visit(self, module: nn.Module, name: str, parent: ModuleInfo | None, known: dict[int, ModuleInfo]) -> None:
        while (inner := wrapped_module(module)) is not None:
            self.wrappers.append(module)
            module = inner
        if id(module) in self.by_module:
            return
        activation = next((label for kind, label in ACTIVATION_MODULES.items() if isinstance(module, kind)), None)
        info = known.get(id(module)) or ModuleInfo(name, module, activation=activation)
        self.modules[name] = self.by_module[id(module)] = info
        info.name, info.parent, info.slots = name, parent, _slots(module, name)
        for key, child in module.named_children():
            # These never run as layers: they only hold, or compute, their parent's weights.
            holds_weights = (
                isinstance(child, nn.ParameterList | nn.ParameterDict)
                or (key == "out_proj" and isinstance(module, nn.MultiheadAttention))
                or (key == "parametrizations" and parametrize.is_parametrized(module))
            )
            if holds_weights:
                for path, holder in child.named_modules(prefix=join(name, key)):
                    info.slots += _slots(holder, path)
            else:
                self._visit(child, join(name, key), info, known)
        info.weight_slots = _weights_among(info)
        info.is_layer = bool(info.slots) or next(module.children(), None) is None

    def _matching(self, patterns: list[str] | None) -> set[str] | None:
        """A pattern takes the modules that it names, and all that is inside them."""
        if patterns is None:
            return None
        named = {name for pattern in patterns for name in self._named_by(pattern)}
        return {info.name for info in self.modules.values() if any(above.name in named for above in info.lineage())}

    def _named_by(self, pattern: str) -> list[str]:
        return [pattern] if pattern in self.modules else [name for name in self.modules if fnmatchcase(name, pattern)]


def _as_list(argument: str, patterns: Patterns) -> list[str] | None:
    if patterns is None:
        return None
    if not isinstance(patterns, Iterable):
        raise TypeError(f"{argument} must be a glob pattern or a list of them, not {type(patterns).__name__}")
    listed = [patterns] if isinstance(patterns, str) else list(patterns)
    for pattern in listed:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} must hold strings, not {type(pattern).__name__}")
    return listed


def _look_up(slots: Iterable[Slot]) -> list[Tensor]:
    """Afresh each time: sharding and sandboxes swap the tensors, and pruning takes them away."""
    found = []
    for holder, key, _ in slots:
        table = compat.own_parameters(holder)
        if key in table and (parameter := table[key]) is not None:
            found.append(parameter)
    return found


def _slots(module: nn.Module, name: str) -> list[Slot]:
    parameters = compat.own_parameters(module)
    return [Slot(module, key, join(name, key)) for key, value in parameters.items() if value is not None]


def _weights_among(info: ModuleInfo) -> list[Slot]:
    """`weight` where there is one; else the matrices; else all."""
    named = [slot for slot in info.slots if slot.holder is info.module and slot.key == "weight"]
    others = [slot for slot in info.slots if "bias" not in slot.name[len(info.name) :]]
    matrices = [slot for slot in others if any(is_lazy(p) or p.dim() > 1 for p in _look_up([slot]))]
    return named or matrices or others or info.slots
