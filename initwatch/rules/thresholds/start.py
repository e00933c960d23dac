"""Thresholds for the initialisation, each with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StartThresholds:
    # A signal's gain is multiplied up along the trunk, leaving out the weakest stage: one small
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
    exploding_normalised: float = 2e3
    """Batch norm grows a gradient 1.2 times a layer at any scale. Plain stacks bear that to about 40 layers."""
    exploding_residual: float = 1e7
    """Normalised residual networks start with growth in the thousands, and their skips carry them through it."""
    trained_allowance: float = 1e3
    """How much further trained weights may go: the residual streams of language models grow a thousandfold."""
    trained_layer_allowance: float = 30.0
    """The same for a single trained layer."""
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
    """The input's share of its sum with a large position table. At 0.06 a model of real-valued inputs still learns."""
    drowned_tokens: float = 0.12
    """The same for token embeddings. A small GPT stays at the unigram loss for hundreds of steps even at 0.14."""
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
    output_slope: float = 2e-3
    """Of an output's activation, over the batch. A sigmoid's falls to this beyond 6, and a tanh's beyond 4."""
    rare_positives: float = 0.005
    """The share of positive targets at which even odds cost over 20 times the base rate's loss."""
    negatives_push: float = 20.0
    """The loss's slope along a shift of all the logits. A mean gives at most 1; a sum over the negatives, hundreds."""
    carried: float = 0.01
    """The share of its input that a stack of highway layers carries through. Seven unbiased gates leave this."""
    memory: float = 1e-3
    """The share of a state that is left after the whole sequence."""
    remembered: float = 1e-5
    """The share of the output that depends on the input. Below this it is little more than float32's rounding."""
    step_size: float = 0.3
    """A state-space layer's smallest. At a decay rate of 1, its state is then down to 5% after ten tokens."""
    residual_growth: float = 30.0
    """Of the stream through blocks without a norm: about 7 blocks that each add as much as they receive."""

    hindsight: float = 3.0
    """Once the loss has failed to fall, whatever came within this factor of an alarm is the likeliest cause."""
