"""Thresholds for the data, each with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataThresholds:
    large_inputs: float = 20.0
    """Under SGD, whose first layer's step grows with the square of the inputs' size."""
    large_inputs_adaptive: float = 500.0
    """Adam trains on raw 0 to 255 pixels, slowly."""
    suspect_inputs: float = 8.0
    """From here on the inputs, not the weights, account for saturation and a high first loss."""
    small_inputs: float = 3e-3
    """Under SGD. Quiet audio is 1e-2; below that the first layer's biases drown the data."""
    small_inputs_adaptive: float = 3e-4
    """Adam makes up about a factor of ten, as it does for vanishing gradients."""
    off_scale_feature: float = 50.0
    """One feature over the usual one, and over 1. Adam outgrows a factor of 30 within a few hundred steps."""
    off_scale_targets: float = 20.0
    """The targets over the first outputs, or the reverse. It only makes them a suspect."""
    sorted_batches: float = 0.3
    """The spread of the targets within a batch over that of all batches; squared for real values. Shuffled, it is 1."""
