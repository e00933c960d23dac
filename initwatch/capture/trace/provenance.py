"""What a repair needs to address a tensor: its module's path and initialiser, and the slice that a gate reads."""

from __future__ import annotations

from torch import Tensor
from torch.nn.parallel import DataParallel, DistributedDataParallel

from initwatch.capture import compat
from initwatch.capture.model.index import ModuleInfo, join
from initwatch.capture.trace.operations import Operation
from initwatch.dataflow import Initialiser

OWN_INITIALISERS = ("reset_running_stats", "reset_parameters")
PARENT_INITIALISER = "_init_weights"
"""The convention of transformers and timm: a method of the model that takes one of its modules."""


def units_read(op: Operation, channels_first: bool | None) -> tuple[int, int] | None:
    """The range of units that a sigmoid's or a softplus's operand covers, if it is a slice of a wider tensor."""
    operand = op.args[0] if op.name in ("sigmoid", "softplus") and op.args else None
    base = compat.base(operand) if isinstance(operand, Tensor) else None
    if operand is None or base is None or operand.dim() < 2 or not 0 < operand.numel() < base.numel():
        return None
    axis = 1 if channels_first else -1
    start = (operand.storage_offset() - base.storage_offset()) // max(operand.stride(axis), 1)
    return start, start + operand.shape[axis]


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
