"""Write edits into a model in place, with a way back."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from initwatch.capture.model.index import ModelIndex
from initwatch.capture.tensors import is_sharded
from initwatch.planning.edits import Edit


class Editor:
    """The tensors stay the same objects, so optimizers and ties stay valid."""

    def __init__(self, model_index: ModelIndex) -> None:
        self._tensors = {name: tensor for name, _, tensor in model_index.named_tensors()}
        self._originals: dict[str, Tensor] = {}

    @property
    def changed(self) -> tuple[str, ...]:
        return tuple(name for name in self._tensors if name in self._originals)

    @torch.no_grad()
    def apply(self, edits: Iterable[Edit]) -> None:
        for edit in edits:
            tensor = self._tensors[edit.name]
            if edit.name not in self._originals:
                self._originals[edit.name] = tensor.clone() if is_sharded(tensor) else tensor.to("cpu", copy=True)
            # Drawn whole on every rank: drawing each shard from the same seed would repeat it.
            values = torch.empty(tensor.shape, dtype=_wide(tensor), device=tensor.device)
            _draw(edit, values)
            if is_sharded(tensor):
                from torch.distributed.tensor import DTensor, Replicate

                mesh, placements = tensor.device_mesh, tensor.placements  # type: ignore[attr-defined]
                values = DTensor.from_local(values, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, placements)
            tensor.copy_(values)

    @torch.no_grad()
    def restore(self) -> None:
        for name, original in self._originals.items():
            self._tensors[name].copy_(original)
        self._originals = {}


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _draw(edit: Edit, values: Tensor) -> None:
    for block in values.chunk(edit.blocks, edit.block_axis) if edit.blocks > 1 else [values]:
        getattr(nn.init, edit.function)(block, **dict(edit.options))
    if edit.centred:
        values -= values.mean(edit.input_axes, keepdim=True)
    if edit.weight.padding_row is not None and edit.std:
        values[edit.weight.padding_row] = 0
