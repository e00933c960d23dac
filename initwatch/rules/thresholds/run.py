"""Thresholds for the course of a run, each with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunThresholds:
    # The run. An update's size is the median layer's change over a sound weight's size, 1 / sqrt(fan-in).

    large_update: float = 0.02
    """Sound runs peak between 1e-3 and 0.2, so this alone proves nothing. With damage, it names the culprit."""
    bold_update: float = 0.1
    """The top of the sound range. It is blamed for a loss that never falls, and for an operation that breaks."""
    blow_up: float = 1e3
    """Growth since the start of both the activations and the loss. Large targets grow only the first."""
    large_operand: float = 15.0
    """A sigmoid rounds to 1 at 17 and `exp` overflows at 89, so growth can break them long before any product."""
    faded: float = 1e-7
    """The first layer's share of the gradient in mid-run: under float32's precision."""
    patience: int = 32
    """Steps before slowness counts, which is past the shortest warm-ups."""
    plateau_steps: int = 150
    """Sound starts leave chance within about 50 steps. This allows three times that."""
    plateau: float = 0.97
    """Of the best loss expected of an untrained model. Batches differ by a few percent."""
    solved: float = 0.1
    """Of the first loss. Below it, small gradients and small updates mean success."""
    uneven_speeds: float = 1e5
    """Between the fastest layer and the trunk's median. Sound runs span up to 1e3."""
    recovery_steps: int = 100
    """A healthy run is over a bad batch, or a change of task, within some tens of steps."""
    had_learnt: float = 0.3
    """Of an untrained model's loss. A run that got this far below it, and is back, has lost something."""
    runaway: float = 1e3
    """Over the first loss, or over 1. A likelihood may end some tens of times below zero."""
    runaway_unsteady: float = 1e6
    """The losses of reinforcement learning grow with the returns, and their squares, by up to 1e5."""
    collapsed: float = 0.03
    """The share of the output that differs between samples. Sound outputs have about a half."""
    collapsed_since_start: float = 0.2
    """A deep network may start with little more than that, and grow out of it."""
    attention_score: float = 1e3
    """The loss suffers from here on, and runs diverge from 1e4 (arXiv 2309.14322)."""
    logit_drift: float = 100.0
    """bfloat16 has steps of 0.5 here, so probabilities are off by a quarter."""
