"""Set-ups that the watcher steps away from."""

from __future__ import annotations

from collections.abc import Sequence

import torch


class Unmeasurable(Exception):
    """A set-up in which any figure would be wrong."""

    def __init__(self, set_up: str, instead: str = "DistributedDataParallel and fully_shard can") -> None:
        super().__init__(f"{set_up} cannot be measured; {instead}")


def graph_capture(devices: Sequence[torch.device]) -> Unmeasurable | None:
    """Reading a figure would abort the capture, and the graph's replays would pass every hook by."""
    if devices and devices[0].type == "cuda" and torch.cuda.is_current_stream_capturing():
        return Unmeasurable("a CUDA graph captured by hand", "torch.compile can")
    return None


def deepspeed(*objects: object) -> Unmeasurable | None:
    """For a model, optimizers or a trainer's settings. accelerate's and Lightning's classes are named after it too."""
    kinds = (kind for thing in objects for kind in type(thing).__mro__)
    is_used = any("deepspeed" in f"{kind.__module__.partition('.')[0]} {kind.__name__}".lower() for kind in kinds)
    return Unmeasurable("DeepSpeed") if is_used else None
