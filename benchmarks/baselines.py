"""The blind repairs that `fix()` is compared with."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from benchmarks.case import Setup
from benchmarks.edits import HE


class _FirstLoss(nn.Module):
    """lsuv calls `model(batch)`; this lets it drive a model with any signature."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.model, self.first_loss = setup.model, setup.first_loss

    def forward(self, _batch: object) -> Tensor:
        return self.first_loss()


def lsuv(setup: Setup) -> None:
    from lsuv import lsuv_with_singlebatch

    dtype = next(setup.model.parameters()).dtype
    # Its orthogonal draw has no 16-bit kernel.
    lsuv_with_singlebatch(_FirstLoss(setup).float(), None, verbose=False)
    setup.model.to(dtype)


@torch.no_grad()
def he_everywhere(setup: Setup) -> None:
    HE(setup.model)
