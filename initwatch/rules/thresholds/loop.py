"""Thresholds for the loop and the optimizer's settings, each with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoopThresholds:
    ruinous_update: float = 2.5
    """One step has replaced the weights several times over."""
    harsh_update: float = 0.5
    """Some runs bear this. One that has learnt nothing after `patience` steps of it does not."""
    small_update: float = 3e-5
    """The largest layer's change over its weight. From scratch, it takes 30,000 such steps to change a weight."""
    small_update_trained: float = 1e-7
    """Fine-tuning moves weights by 1e-5 a step. Below 1e-7 float32 rounds the step away."""
    rounded_away: float = 0.9
    """Of the weights with a gradient. Pure bfloat16 that loses more than this barely moves."""
