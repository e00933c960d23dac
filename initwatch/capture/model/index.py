"""The model's modules, under the names that users know them by."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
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


@dataclass(eq=False)
class ModuleInfo:
    """One module of the model."""

    name: str
    module: nn.Module
    parent: ModuleInfo | None
    selected: bool = True
    is_layer: bool = False
    slots: list[tuple[nn.Module, str, str]] = field(default_factory=list)
    """The parameters that it answers for, each as its holder, its key there and its full name."""
    weight_slots: list[tuple[nn.Module, str, str]] = field(default_factory=list)
    activation: str | None = None
    """The activation that it is."""
    feeds: str | None = None
    """The functional activation that its output goes straight into."""
    channels_first: bool | None = None

    def weights(self) -> list[Tensor]:
        """Looked up each time, as sharding and trial passes swap the tensors."""
        return [compat.own_parameters(holder)[key] for holder, key, _ in self.weight_slots]

    def parameters(self) -> list[Tensor]:
        return [compat.own_parameters(holder)[key] for holder, key, _ in self.slots]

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


class ModelIndex:
    def __init__(self, model: nn.Module, include: Patterns = None, exclude: Patterns = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self.model = model
        self.modules: dict[str, ModuleInfo] = {}
        self.by_module: dict[int, ModuleInfo] = {}
        self.wrappers: list[nn.Module] = []
        self._visit(model, "", None)
        self.root = self.modules[""]
        self._select(include, exclude)
        self.selected = [info for info in self.modules.values() if info.selected]
        if len(self.selected) > MAX_LAYERS:
            raise ValueError(
                f"the model has {len(self.selected):,} modules and the limit is {MAX_LAYERS:,}: "
                "choose some with include="
            )

    def named_tensors(self) -> Iterator[tuple[str, ModuleInfo, Tensor]]:
        """Parameters and buffers, tied ones under each of their names."""
        for info in self.modules.values():
            for (_, _, name), parameter in zip(info.slots, info.parameters(), strict=True):
                yield name, info, parameter
            for key, buffer in compat.own_buffers(info.module).items():
                if buffer is not None:
                    yield join(info.name, key), info, buffer

    def is_sharded(self) -> bool:
        return any(map(is_sharded, self.model.parameters()))

    def _visit(self, module: nn.Module, name: str, parent: ModuleInfo | None) -> None:
        while (inner := wrapped_module(module)) is not None:
            self.wrappers.append(module)
            module = inner
        if id(module) in self.by_module:
            return
        activation = next((label for kind, label in ACTIVATION_MODULES.items() if isinstance(module, kind)), None)
        info = self.modules[name] = self.by_module[id(module)] = ModuleInfo(name, module, parent, activation=activation)
        info.slots = _slots(module, name)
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
                self._visit(child, join(name, key), info)
        info.weight_slots = _weights_among(info)
        info.is_layer = bool(info.slots) or next(module.children(), None) is None

    def _select(self, include: Patterns, exclude: Patterns) -> None:
        wanted = None if include is None else self._matching("include", include)
        unwanted = set() if exclude is None else self._matching("exclude", exclude)
        for info in self.modules.values():
            info.selected = (wanted is None or info.name in wanted) and info.name not in unwanted
        if not any(info.selected and info.is_layer for info in self.modules.values()):
            raise ValueError("include and exclude leave no layer to watch")

    def _matching(self, argument: str, patterns: str | Iterable[str]) -> set[str]:
        """A pattern takes the modules that it names, and all that is inside them."""
        if not isinstance(patterns, Iterable):
            raise TypeError(f"{argument} must be a glob pattern or a list of them, not {type(patterns).__name__}")
        named: set[str] = set()
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            if not isinstance(pattern, str):
                raise TypeError(f"{argument} must hold strings, not {type(pattern).__name__}")
            matches = [pattern] if pattern in self.modules else [n for n in self.modules if fnmatchcase(n, pattern)]
            if not matches:
                names = [name for name in self.modules if name][:2000]
                hint = ", ".join(map(repr, get_close_matches(pattern, names) or names[:5]))
                raise ValueError(f"{argument} pattern {pattern!r} matches no layer; layers have names such as {hint}")
            named.update(matches)
        return {info.name for info in self.modules.values() if any(above.name in named for above in info.lineage())}


def _slots(module: nn.Module, name: str) -> list[tuple[nn.Module, str, str]]:
    parameters = compat.own_parameters(module)
    return [(module, key, join(name, key)) for key, value in parameters.items() if value is not None]


def _weights_among(info: ModuleInfo) -> list[tuple[nn.Module, str, str]]:
    """`weight` where there is one; else all that is not a bias; else all."""
    choices: Sequence[list[tuple[nn.Module, str, str]]] = (
        [slot for slot in info.slots if slot[0] is info.module and slot[1] == "weight"],
        [slot for slot in info.slots if "bias" not in slot[2][len(info.name) :] and slot[1] != "b"],
    )
    return next(filter(None, choices), info.slots)
