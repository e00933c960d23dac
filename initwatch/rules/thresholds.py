"""Every threshold that decides a finding, each with its reason."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    # The start. A signal's gain is multiplied up along the trunk, leaving out the weakest stage: one small
    # stage is a gate, which gets a healthy gradient itself and grows.

    vanishing: float = 7e-3
    """Under SGD. ReLU stacks at torch's default train at 5 layers (4e-2) and sit at chance from 7 on (6e-3)."""
    vanishing_adaptive: float = 3e-4
    """Adam undoes a gradient's scale: the same stacks keep up at 10 layers, at 3e-4, and fall behind from 12."""
    vanishing_trained: float = 1e-8
    """Trained weights have uneven scales on purpose. Beyond this, float32 rounding erases the signal."""
    zero_gates: int = 3
    """Under SGD. Zeros in a row on the trunk wait for each other: two may open, and three stay at chance."""
    zero_gates_adaptive: int = 6
    """Adam opens four within 200 steps, and not six."""
    exploding_forward: float = 40.0
    """Output over input. Sound starts stay under 20, He stacks with a few unscaled residual blocks included."""
    exploding_inside: float = 1e4
    """Growth that a later norm hides. float16 overflows at 6.5e4."""
    exploding_backward: float = 150.0
    """Sound starts reach 50; saturated tanh stacks stop learning from about 300."""
    exploding_normalised: float = 1e4
    """Batch norm grows a gradient 1.2 times a layer whatever the init. Plain stacks bear that to about 50 layers."""
    exploding_residual: float = 1e7
    """Normalised residual networks start with growth in the thousands, and their skips carry them through it."""
    trained_allowance: float = 1e3
    """How much further trained weights may go: the residual streams of language models grow a thousandfold."""
    off_scale: float = 50.0
    """One layer's gain. Its neighbours' effective learning rate changes with the square of it."""
    off_scale_normalised: float = 200.0
    """A norm hides the gain, and the layer learns slower by its square. Unit-normal kernels, up to 70, get by."""
    off_scale_recurrent: float = 5.0
    """A recurrent matrix's gain. It saturates the state in one step, whatever the sequence's length."""
    common_gain: float = 15.0
    """Mean times fan-in: what weights of one sign do to activations of one sign. Zero-mean draws stay near 1."""
    large_bias: float = 20.0
    """A hidden bias this large leaves a signal of size 1 a twentieth of what the next layer sees."""
    drowned: float = 0.03
    """The input's share of its sum with a large position table. At 0.06 a model still learns."""
    garbage: float = 1e8
    """No scheme and no training gives a weight of this size, while random bits mostly do."""
    dead: float = 0.98
    """Deep He networks start with up to half their units dead and train well on a tenth."""
    saturated: float = 0.7
    """Of the values in two or more layers in a row. Unit-normal weights give 0.75; gain 3, which trains, 0.35."""
    saturated_alone: float = 0.95
    """One saturated layer is a sign function, and the layers after it still learn from that."""
    attention_peak: float = 0.85
    """Mean largest probability. Scores with a spread of 6 give 0.7 and still train; 20 gives 0.9."""
    attention_scores: float = 4.0
    """Scores smaller than this cannot saturate a softmax, so a mask has done it."""
    attention_gain: float = 3.0
    """Queries and keys with this gain give scores a spread of 9, so the weights and not their input are to blame."""
    first_loss: float = 25.0
    """Nats above chance. He on a residual network's head costs up to 20, which the first steps remove."""
    tied_logits: float = 6.0
    """The spread of logits from a tied embedding that puts the loss about as far above chance."""
    time_gain: float = 30.0
    """A gradient's growth through time. Orthogonal and identity starts stay under 10."""
    residual_growth: float = 30.0
    """Of the stream through blocks without a norm: about 7 blocks that each add as much as they receive."""

    hindsight: float = 3.0
    """Once the loss has failed to fall, whatever came within this factor of an alarm is the likeliest cause."""

    # The data.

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

    # The run. An update's size is the median layer's change over a sound weight's size, 1 / sqrt(fan-in).

    large_update: float = 0.02
    """Sound runs peak between 1e-3 and 0.2, so this alone proves nothing. With damage, it names the culprit."""
    bold_update: float = 0.1
    """The top of the sound range. It is blamed for a loss that never falls, and for an operation that breaks."""
    ruinous_update: float = 2.5
    """One step has replaced the weights several times over."""
    harsh_update: float = 0.5
    """Some runs bear this. One that has learnt nothing after `patience` steps of it does not."""
    small_update: float = 3e-5
    """The largest layer's change over its weight. From scratch, it takes 30,000 such steps to change a weight."""
    small_update_trained: float = 1e-7
    """Fine-tuning moves weights by 1e-5 a step. Below 1e-7 float32 rounds the step away."""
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
    rounded_away: float = 0.9
    """Of the weights with a gradient. Pure bfloat16 that loses more than this barely moves."""
    uneven_speeds: float = 1e5
    """Between the fastest layer and the trunk's median. Sound runs span up to 1e3."""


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
MADE_UP = 10.0
"""A first stage has made up for small inputs if it lifts them this far above their limit."""
LEARNT_GRADIENT = 0.5
"""Where no loss is seen, the share of the first output gradient below which the model has learnt something."""

# Whether a weight is trained.

TRAINED_SIGMAS, UNSURE_SIGMAS = 6.0, 4.75
"""Of the correlation between its rows. A random matrix passes the lower mark once in a million times."""
FEWEST_ROWS = 8
"""With fewer, a trained matrix can pass for a random one."""
TRAINED_GAINS = (0.03, 20.0)
"""Training leaves no matrix far outside these, so one that is, and looks random, must be new."""
TRAINED_SHARE = 1 / 3
"""Of a pretrained model's weights, as adapters and a head are fresh. One structured table in a new model is less."""
