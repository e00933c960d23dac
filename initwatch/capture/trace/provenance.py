"""How emitted code finds a tensor's module, and the initialiser that this has."""

from __future__ import annotations

from torch.nn.parallel import DataParallel, DistributedDataParallel

from initwatch.capture.model.index import ModuleInfo, join
from initwatch.dataflow import Initialiser

OWN_INITIALISERS = ("reset_running_stats", "reset_parameters")
PARENT_INITIALISER = "_init_weights"
"""The convention of transformers and timm: a method of the model that takes one of its modules."""


def path_of(info: ModuleInfo) -> str:
    """The module's name with the wrappers inside the model spelt out, as `get_submodule` needs it."""
    if info.parent is None:
        return ""
    key = info.name[len(info.parent.name) :].lstrip(".")
    is_wrapped = isinstance(getattr(info.parent.module, key, None), DataParallel | DistributedDataParallel)
    return join(path_of(info.parent), key) + ".module" * is_wrapped


def initialiser_of(info: ModuleInfo) -> Initialiser | None:
    for method in OWN_INITIALISERS:
        if hasattr(type(info.module), method):
            return Initialiser(path_of(info), method)
    owner = next((above for above in info.lineage() if hasattr(type(above.module), PARENT_INITIALISER)), None)
    return Initialiser(path_of(info), PARENT_INITIALISER, path_of(owner)) if owner else None
