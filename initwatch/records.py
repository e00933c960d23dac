"""What was measured in one step. Free of torch, so that TensorBoard and the command line can read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Literal, NamedTuple

from initwatch.dataflow import Dataflow
from initwatch.loop_facts import LoopFacts

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True, slots=True)
class LayerStats:
    """One layer in one step, pooled over its calls. None where a figure does not apply or was not measured."""

    activation_mean: float | None = None
    activation_std: float | None = None
    signal_std: float | None = None
    """The spread across samples: the part of the output that depends on the input."""
    grad_norm: float | None = None
    """Of the gradient at the layer's output."""
    grad_norm_ratio: float | None = None
    """`grad_norm` over the last layer's."""
    weight_grad_norm: float | None = None
    """Unscaled, before clipping."""
    update_ratio: float | None = None
    """The norm of the weight's change in this step over the weight's norm."""
    dead_fraction: float | None = None
    saturated_fraction: float | None = None
    kind: str = ""
    """The module's class name."""


STATISTICS = tuple(f.name for f in fields(LayerStats) if f.name != "kind")
SECONDARY_STATISTICS = ("signal_std", "update_ratio", "dead_fraction", "saturated_fraction")
"""Measured in detailed steps only."""
BLOCK_MARK = "."
"""Follows a block's name to name its output, since a block with weights of its own is a layer too."""


def with_blocks(layers: Mapping[str, LayerStats], blocks: Mapping[str, LayerStats]) -> dict[str, LayerStats]:
    return {**layers, **{name + BLOCK_MARK: stats for name, stats in blocks.items()}}


class StepPoint(NamedTuple):
    """What is known of every step, recorded or not."""

    step: int
    loss: float | None = None
    """As the user computed it: unscaled, over all the micro-batches. With several optimizers, the first one's."""
    learning_rates: tuple[float, ...] = ()
    """Of each optimizer's parameter groups."""

    @property
    def learning_rate(self) -> float | None:
        return max(self.learning_rates, default=None)


@dataclass(frozen=True)
class Origin:
    """Where a step's first non-finite value came from."""

    place: Literal[
        "input",
        "batch",  # the rest of it, such as the targets
        "targets",  # they are finite, but far too large, or all ignored
        "parameter",
        "forward",
        "backward",
        "loss",
        "outside",  # this rank's loss is not finite, and the pass could not be run again
        "update",
        "state",  # an optimizer's, or running statistics
        "unknown",
    ]
    layer: str | None = None
    operation: str | None = None
    """The operation's name, or the tensor's for an input or a parameter."""
    largest_operand: float | None = None
    """The largest finite magnitude that went into the operation: it tells an overflow from a domain error."""
    overflow: bool = False
    batch_is_finite: bool = False
    """The whole batch, targets included, was seen and was finite."""
    rank: int | None = None
    step: int | None = None
    """Where it struck, if that is before the record's."""
    source: str | None = None


@dataclass(frozen=True)
class OptimizerFacts:
    """How the optimizers relate to the model."""

    adaptive: bool
    """Steps are normalised by the gradient's size, as Adam's are."""
    learning_rate: float | None
    count: int = 1
    outside: tuple[str, ...] = ()
    """Layers with trainable weights that no optimizer holds."""
    foreign_params_without_grad: int = 0
    """Parameters that an optimizer holds, that are not the model's and that get no gradient."""
    holds_only_frozen: bool = False
    eps_underflows: bool = False
    without_gradients: tuple[str, ...] = ()
    """The layers of an optimizer that stepped with no gradient for any of its weights."""
    gradients_piled: bool = False
    rounded_away: float | None = None
    """The share of 16-bit weights that had a gradient and that the step left as they were."""
    foreign_shapes: frozenset[tuple[int, ...]] = frozenset()
    """Of the parameters that an optimizer holds and that are not the model's."""
    family: Literal["sgd", "adam", "other"] = "other"
    """Like Adam, RMSprop moves each weight by about the learning rate."""
    planned_rate: float | None = None
    """The highest that a scheduler, if there is one, was built for."""
    momentum: float = 0.0
    """Or Adam's first beta. This and the next three are those of the largest parameter group."""
    epsilon: float = 0.0
    weight_decay: float = 0.0
    decouples_decay: bool = False
    """As AdamW does. Else the decay is added to the gradient."""
    maximizes: bool = False


@dataclass(frozen=True)
class Logits:
    """The input of a softmax cross-entropy."""

    classes: int
    loss: float
    """The cross-entropy of a sample of rows, against the targets that their gradient shows."""
    mean: float = 0.0


@dataclass(frozen=True)
class LossFacts:
    """What kind of number the loss is."""

    constant: float | None
    """What the best constant prediction gets on the recent targets, where the loss function is one of torch's."""
    is_error: bool
    """It falls as the model learns, unlike a policy's objective or a generator's."""
    is_steady: bool
    """The task stays put: no rival network trains against the model, and it does not make its own data."""


@dataclass(frozen=True)
class Jump:
    """A step whose loss was far above those before it, and what else was unusual in it."""

    step: int
    loss: float
    usual_loss: float
    input_growth: float | None = None
    """The inputs' size over their usual size."""
    target_growth: float | None = None
    has_targets: bool = False
    """The loss is one of torch's own, so it has no term or weight that could have changed."""
    rewritten: tuple[str, ...] = ()
    """Layers whose weights have changed far more than the optimizer changes them."""


@dataclass(frozen=True)
class Stoppage:
    """What the loop has done since the last step, when that is far more than a step takes."""

    calls: int
    """Of the model, in training mode and with gradients."""
    backward_passes: int


@dataclass(frozen=True, eq=False)
class BatchSample:
    """Some rows and columns of a batch of `size` samples."""

    size: int
    inputs: np.ndarray
    targets: np.ndarray | None
    """Where the loss is one of torch's own, and has a target for each sample."""
    is_new: bool
    """The input is another tensor than in the batch sampled before."""
    share: float | None
    """Of the tensor that the input is a view of."""


@dataclass(frozen=True)
class StepRecord:
    """Everything known about one recorded step. `layers` is in execution order."""

    step: int
    layers: Mapping[str, LayerStats] = field(default_factory=dict)
    detailed: bool = True
    """Whether the secondary figures were measured."""
    replayed: bool = False
    """The figures come from an eager replay of a compiled step, whose dropout masks differ."""
    loss: float | None = None
    grad_norm: float | None = None
    """Of all the watched layers' weight gradients together."""
    logits: Logits | None = None
    optimizer: OptimizerFacts | None = None
    without_gradient: tuple[str, ...] = ()
    """Layers that ran and whose trainable weights got no gradient at all."""
    origin: Origin | None = None
    skipped_steps: int = 0
    """Steps in a row that a gradient scaler has thrown away."""
    dataflow: Dataflow | None = None
    """Traced in the first step, and again when an alarm about the start may have cleared."""
    blocks: Mapping[str, LayerStats] = field(default_factory=dict)
    """The output of each repeated block, such as `layers.7`. In a residual network, that is the residual stream."""
    points: tuple[StepPoint, ...] = ()
    """Every step since the last record, this one included."""
    jumps: tuple[Jump, ...] = ()
    """Among those steps."""
    loss_facts: LossFacts | None = None
    attention: Mapping[str, float] = field(default_factory=dict)
    """The largest attention score of a sample, by layer. Measured in some detailed steps."""
    batches: tuple[BatchSample, ...] = ()
    """Of some of the run's first steps."""
    direction_spread: float | None = None
    """Where the loss sees only the direction of each output: how much that differs between samples, from 0 to 1."""
    stoppage: Stoppage | None = None
    loop: LoopFacts = field(default_factory=LoopFacts)
    unseen: tuple[str, ...] = ()
    """What could not be measured, each as a sentence. With any, the run cannot be called sound."""
    is_last: bool = False
