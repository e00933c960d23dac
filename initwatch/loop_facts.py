"""What the training loop does around the model: its calls, its updates and its evaluations. Free of torch.

Lines are the user's nearest, as "path:line".
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class Idling:
    """What the loop has done while no weight has ever changed."""

    calls: int
    """Of the model, in training mode and with gradients."""
    backward_passes: int = 0
    optimizer_steps: int = 0
    predictions: int = 0
    """Calls without gradients."""


@dataclass(frozen=True)
class Handover:
    """What became of the gradients between the backward passes and the optimizer."""

    factor: float | None = None
    """Their size at the step over their true size. Clipping makes it less than 1, and clearing them 0."""
    loss_scale: float = 1.0
    bypasses_scaler: bool = False
    """They were still scaled, or had overflowed, when the optimizer used them."""
    follows_forward: bool = False
    """The model was called again between the last backward pass and the step."""
    discarded_batches: int = 0
    """Other batches, whose gradients were cleared before the step."""


@dataclass(frozen=True)
class HandUpdate:
    """How a sample of the weights changed between two backward passes, where no optimizer is watched."""

    ratios: Mapping[str, float]
    """Each layer's change over its size."""
    size: float
    """The change's over the gradient's."""
    rate: float | None
    """The same, if the change was a multiple of the gradient. It is negative for a step uphill."""
    keeps_gradients: bool
    """None of the gradients had been cleared or changed when the next pass began."""


class Dropout(NamedTuple):
    layer: str
    probability: float
    line: str | None = None


@dataclass(frozen=True)
class Modes:
    """The layers that act differently in training and in evaluation, as they were in a training step."""

    dropouts: tuple[Dropout, ...] = ()
    """Modules that dropped values."""
    switched_off: tuple[str, ...] = ()
    """Dropout and batch norm layers of a network that was trained in eval mode as a whole."""
    without_statistics: tuple[str, ...] = ()
    """Those of them whose running statistics have never seen a batch."""
    frozen_norms: tuple[str, ...] = ()
    """Every batch norm in eval mode."""
    since_evaluation: int | None = None
    """The step before which an evaluation ended training mode, if that has not come back."""


class Spread(NamedTuple):
    mean: float
    std: float
    nonzero: float
    """The share of the values."""


class NormFit(NamedTuple):
    """What a batch norm's running statistics made of its input. A perfect fit has a shift of 0 and a scale of 1."""

    layer: str
    shift: float
    scale: float
    momentum: float
    batches: int
    """That the statistics have seen."""


@dataclass(frozen=True)
class Evaluation:
    """The first few of a run of calls without gradients."""

    step: int
    line: str | None
    in_training_mode: bool
    dropouts: tuple[Dropout, ...] = ()
    """That were on, unless the same input was shown again, as in Monte Carlo dropout."""
    inputs: tuple[Spread, ...] = ()
    training_inputs: tuple[Spread, ...] = ()
    """Of recent training batches of the same form."""
    norms: tuple[NormFit, ...] = ()


@dataclass(frozen=True)
class LoopFacts:
    """The loop as it stood at one record."""

    idling: Idling | None = None
    """Only once it has lasted too long to be accumulation or a rollout."""
    handover: Handover = Handover()
    hand_update: HandUpdate | None = None
    """The one after the last detailed step."""
    optimizers: int = 0
    """How many different ones have stepped the model in detailed steps."""
    unmoved: tuple[str, ...] = ()
    """Sampled layers that have a gradient, and that are still as they began."""
    weight_growth: float | None = None
    """The median sampled layer's size over its first size."""
    modes: Modes = Modes()
    evaluation: Evaluation | None = None
    """The latest that was examined."""
    lines: Mapping[str, str | None] = field(default_factory=dict)
    """Where the loop makes its "forward", "backward", "step", "clipping" and "scheduler" calls."""
    has_finished: bool = False
    """The run is over, and was not cut short by an exception."""
