"""Thresholds for the loss, each with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LossThresholds:
    unreachable: float = 0.1
    """Of the targets' variance. Noise carries a few past a sound bound; a ReLU on standardised ones loses 0.3."""
    swamping_target: float = 1000.0
    """Between two terms that each have targets. Sound losses mix terms that are a hundred times apart."""
    swamping_penalty: float = 3.0
    """A penalty's first value over the error's, in a run that has stalled."""
