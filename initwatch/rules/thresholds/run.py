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
