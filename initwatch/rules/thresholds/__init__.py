"""Every threshold that decides a finding."""

from dataclasses import dataclass

from initwatch.rules.thresholds.data import DataThresholds
from initwatch.rules.thresholds.loop import LoopThresholds
from initwatch.rules.thresholds.loss import LossThresholds
from initwatch.rules.thresholds.run import RunThresholds
from initwatch.rules.thresholds.start import StartThresholds


@dataclass(frozen=True)
class Thresholds(StartThresholds, DataThresholds, LoopThresholds, LossThresholds, RunThresholds):
    """Those that `Rules(thresholds=...)` can change."""


# What counts as evidence. These are not options, as the thresholds above were set with them in force.

FEWEST_IN_A_TREND = 3
"""Layers, blocks, time steps or recorded steps. Two can agree by chance."""
FEWEST_DEAD_VALUES = 64
"""Among fewer, all can be negative by chance."""
SETTLING_RECORDS = 3
"""Recorded steps whose loss and updates still belong to the start."""
SOUND_SCALE = 3.0
"""Every scheme's gain, and the size of a sound activation, lie within this factor of 1."""
SOUND_NORM_GAIN = 2.0
"""A norm's gain starts at 1 or below, so a larger one is a fault of the start and not of the architecture."""
LARGE_BESIDE_TOKENS = 0.5
"""A position table of this size drowns small token embeddings for hundreds of steps; a smaller one is outgrown."""
ROUNDING_FLOOR = 2e-7
"""Samples that differ by less than this share of their size differ by float32's rounding alone."""
SMALLEST_SOURCE = 1e-3
"""An input smaller than this excuses no larger weights."""
SMALLEST_LOSS = 1e-3
"""Growth from a first loss below this is taken from here, as a solved task's loss jumps by any factor."""
LOSS_LAG = 10.0
"""Norms and bounded outputs let the loss of a run that blows up grow this much less than its activations."""
PASSED_ON = 0.5
"""A first layer that keeps this share of its input's size has not made up for it. torch's default keeps 0.58."""
LEFT_OVER = 0.6
"""A loss that levels off above this share of an untrained model's bears out a suspect that limits the fit."""
MADE_UP = 10.0
"""A first stage has made up for small inputs if it lifts them this far above their limit."""
LEARNT_GRADIENT = 0.5
"""Where no loss is seen, the share of the first output gradient below which the model has learnt something."""
