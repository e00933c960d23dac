"""Write edits into a model in place, with a way back."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from initwatch.capture.model.index import unwrap
from initwatch.capture.replay.sandbox import forked_randomness, seed_generators
from initwatch.capture.tensors import is_sharded
from initwatch.dataflow import Initialiser
from initwatch.planning.edits import Edit
from initwatch.preflight import Preflight


def is_replicated(model: object) -> bool:
    return isinstance(model, nn.Module) and any(isinstance(m, DistributedDataParallel) for m in model.modules())


def common_seed(preflight: Preflight, *, draws: bool = True) -> int:
    """A seed that follows torch's and is the same on every rank. Without `draws`, torch's stream is left as it was."""
    with nullcontext() if draws else forked_randomness(preflight.model_index.model):
        return preflight.agree(lambda: int(torch.randint(1 << 62, (), device="cpu")))


class Editor:
    """The tensors stay the same objects, so optimizers and ties stay valid."""

    def __init__(self, preflight: Preflight) -> None:
        self._preflight, self._model = preflight, preflight.model_index.model
        self._tensors = {name: tensor for name, _, tensor in preflight.model_index.named_tensors()}
        self._originals: dict[str, Tensor] = {}

    @property
    def changed(self) -> tuple[str, ...]:
        return self.in_model_order(self._originals)

    def in_model_order(self, names: Iterable[str]) -> tuple[str, ...]:
        wanted = set(names)
        return tuple(name for name in self._tensors if name in wanted)

    def apply(self, edits: Iterable[Edit], seed: int | None) -> None:
        """Make all the edits or none. With a `seed`, they draw from a stream of their own."""
        with nullcontext() if seed is None else forked_randomness(self._model):
            if seed is not None:
                seed_generators(self._model, seed)
            try:
                for edit in edits:
                    self._write(edit)
            except BaseException:
                self.restore()
                raise

    @torch.no_grad()
    def restore(self) -> None:
        for name, original in self._originals.items():
            self._tensors[name].copy_(original)
        self._originals = {}

    @torch.no_grad()
    def _write(self, edit: Edit) -> None:
        tensor = self._tensors[edit.name]
        if edit.name not in self._originals:
            self._originals[edit.name] = tensor.clone() if is_sharded(tensor) else tensor.to("cpu", copy=True)
        if edit.initialiser:
            tensor.copy_(self._as_initialised(edit, edit.initialiser))
            return
        # Drawn whole on every rank: drawing each shard from the same seed would repeat it.
        values = torch.empty(tensor.shape, dtype=torch.promote_types(tensor.dtype, torch.float32), device=tensor.device)
        if edit.rows:
            values.copy_(tensor.full_tensor() if is_sharded(tensor) else tensor)  # type: ignore[attr-defined]
        _draw(edit, values)
        if is_sharded(tensor):
            from torch.distributed.tensor import DTensor, Replicate

            mesh, placements = tensor.device_mesh, tensor.placements  # type: ignore[attr-defined]
            values = DTensor.from_local(values, mesh, [Replicate()] * mesh.ndim).redistribute(mesh, placements)
        tensor.copy_(values)

    def _as_initialised(self, edit: Edit, initialiser: Initialiser) -> Tensor:
        """An initialiser sets all of its module's tensors, so it is run on copies, of which one is kept."""
        with self._preflight.sandbox(), torch.no_grad():
            model = unwrap(self._model)
            module = model.get_submodule(initialiser.module)
            if initialiser.owner is None:
                getattr(module, initialiser.method)()
            else:
                getattr(model.get_submodule(initialiser.owner), initialiser.method)(module)
            return (model.get_buffer if edit.weight.is_buffer else model.get_parameter)(edit.path).detach().clone()


def _draw(edit: Edit, values: Tensor) -> None:
    target = values[slice(*edit.rows)] if edit.rows else values
    for block in target.chunk(edit.blocks, edit.block_axis) if edit.blocks > 1 else [target]:
        getattr(nn.init, edit.function)(block, **dict(edit.options))
    if edit.rows and edit.around_earlier_rows:
        target += values[: edit.rows[0]].mean(0)
    if edit.centred:
        values -= values.mean(edit.input_axes, keepdim=True)
    if edit.weight.padding_row is not None and edit.std:
        values[edit.weight.padding_row] = 0
