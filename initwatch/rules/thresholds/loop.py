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
    low_rate: float = 30.0
    """Times below the suggested rate. Careful recipes are up to ten times below it."""
    rounded_away: float = 0.9
    """Of the weights with a gradient. Pure bfloat16 that loses more than this barely moves."""
    little_learnt: float = 0.5
    """Of an untrained model's loss. Hard tasks stay above it too, so it only bears out a setting that is far off."""
    unfinished: float = 0.2
    """Of an untrained model's loss. Below it, a rate or a gradient that has faded has done its work."""
    spent_schedule: float = 2.0
    """Steps at a negligible rate over the steps before. Step decays end with a fifth of the run there, or less."""
    unbegun: float = 0.1
    """Of the rate that a schedule was built for. One-cycle schedules start at 0.04."""
    slowing: float = 10.0
    """How many times smaller clipping or epsilon makes the steps. Sound runs are clipped up to some times."""
    sunk_gradients: float = 5.0
    """The same for gradients that have sunk since the start. At 2 they have reached epsilon (arXiv 2309.14322)."""
    decay_pull: float = 0.5
    """Over the loss's first pull. Common recipes have about 0.01."""
    dropout_noise: float = 6.0
    """Over the signal's power: one dropout of 0.86, two of 0.75 or three of 0.67."""
    momentum: float = 0.995
    """0.99 is in use. From here on, a gradient acts for hundreds of steps."""
    evaluation_dropout: float = 0.25
    """For an evaluation in training mode, which a loop may also do on purpose."""
    evaluation_inputs: float = 0.9
    """The log of the stds' ratio, plus the means' distance in stds. Noise as strong as the signal gives 0.35."""
    running_statistics: float = 3.0
    """The factor by which a batch norm's output is off. Dropout before it gives up to 1.4."""
