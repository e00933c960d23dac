"""Reads off which dropout and batch norm layers are in training mode."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from torch import nn

from initwatch.capture import compat
from initwatch.capture.model.index import ModuleInfo
from initwatch.loop_facts import Dropout, Modes


def drop_probability(module: nn.Module) -> float:
    """In training mode."""
    if isinstance(module, compat.Dropout):
        return float(module.p)
    is_stacked = isinstance(module, nn.RNNBase) and module.num_layers > 1
    return float(module.dropout) if is_stacked else 0.0  # type: ignore[arg-type]


def has_statistics(module: nn.Module) -> bool:
    return isinstance(module, compat.BatchNorm) and module.track_running_stats


def active_dropouts(infos: Iterable[ModuleInfo]) -> tuple[Dropout, ...]:
    return tuple(Dropout(i.name, p) for i in infos if i.module.training and (p := drop_probability(i.module)))


def modes(infos: Collection[ModuleInfo], in_eval_mode: Iterable[ModuleInfo], since: int | None = None) -> Modes:
    """`in_eval_mode` are the networks that were called so. One with no trainable weight is meant to be."""
    networks = {info for info in in_eval_mode if any(p.requires_grad for p in info.module.parameters())}
    inside = [info for info in infos if not networks.isdisjoint(info.lineage())] if networks else []
    off = [i for i in inside if not i.module.training and (has_statistics(i.module) or drop_probability(i.module))]
    untouched = (info.name for info in off if has_statistics(info.module) and _is_untouched(info.module))
    frozen = tuple(info.name for info in infos if not info.module.training and has_statistics(info.module))
    return Modes(active_dropouts(infos), tuple(info.name for info in off), tuple(untouched), frozen, since)


def _is_untouched(norm: nn.Module) -> bool:
    buffers = compat.own_buffers(norm)
    variance, mean = buffers.get("running_var"), buffers.get("running_mean")
    return variance is not None and mean is not None and bool(((variance == 1) & (mean == 0)).all())
