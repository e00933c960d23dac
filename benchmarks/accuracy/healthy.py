"""Set-ups that train well, most with something that looks like a fault. Many are the twins of the faulty cases."""

from __future__ import annotations

import math

import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from benchmarks import tasks
from benchmarks.accuracy.models import convolutional as cnn
from benchmarks.accuracy.models import dense, gated, sequence, trained
from benchmarks.case import Case, adam, sgd
from benchmarks.edits import HE, constant, he, in_turn, layers, named, xavier
from benchmarks.tasks import IMAGES, RECALL, ROWS, VECTORS


def _open_forget_gates(model: nn.Module) -> None:
    model.rnn.bias_hh_l0.chunk(4)[1].fill_(3.0)


def _weight_normed() -> nn.Module:
    model = dense.chain([64, 48, 48, 48, 10], nn.Mish)
    for layer in model[::2]:
        weight_norm(layer)
    return model


def _fixed_statistics() -> nn.Module:
    """Batch norm in eval mode, as in fine-tuning with small batches: its buffers are used while training."""
    return cnn.normalised_net().eval()


def _leaky_tower() -> nn.Module:
    return dense.chain([64, *[48] * 12, 10], lambda: nn.LeakyReLU(0.1, inplace=True))


def _warm_up_and_decay(step: int) -> float:
    return min(step / 40, (149 - step) / 109)


ARCHITECTURES = [
    Case("relu-16", lambda: dense.Perceptron(16), VECTORS, sgd(3e-3), init=HE),
    Case("leaky-12-in-place", _leaky_tower, VECTORS, sgd(4e-3), init=layers(he(a=0.1))),
    Case("silu-10", lambda: dense.Perceptron(10, F.silu), VECTORS, sgd(6e-3), init=HE),
    Case("elu-8", lambda: dense.Perceptron(8, F.elu), VECTORS, sgd(5e-3), init=layers(xavier())),
    Case("sigmoid-2", lambda: dense.chain([64, 48, 48, 10], nn.Sigmoid), VECTORS, adam(5e-3), init=layers(xavier())),
    Case("tanh-14", lambda: dense.Perceptron(14, F.tanh), VECTORS, sgd(5e-3), init=layers(xavier(5 / 3))),
    Case("sine-field", dense.SineField, tasks.RIPPLES, adam(3e-4)),
    Case("einsum-mixer", dense.EinsumMixer, ROWS, sgd(5e-3)),
    Case("autoencoder", dense.Autoencoder, tasks.DENOISE_VECTORS, adam(3e-3)),
    Case("weight-norm", _weight_normed, VECTORS, adam(3e-3)),
    Case("u-net", cnn.UNet, tasks.DENOISE_IMAGES, sgd(0.01), 100, HE),
    Case("concatenation", cnn.ConcatNet, IMAGES, sgd(0.01), 100),
    Case("depthwise", cnn.separable_net, IMAGES, sgd(6e-3), 120, HE),
    Case("transposed", cnn.generator, tasks.DRAW_DIGITS, sgd(0.05), init=HE),
    Case("conv1d", cnn.ToneNet, tasks.TONES, adam(3e-3), init=HE),
    Case("batch-norm", cnn.normalised_net, IMAGES, sgd(0.05)),
    Case("batch-norm-in-eval-mode", _fixed_statistics, IMAGES, adam(8e-3), 200, HE),
    Case("gru", lambda: sequence.FusedRecurrent(nn.GRU), ROWS, adam(5e-3)),
    Case("loop-rnn-tanh", lambda: sequence.LoopRecurrent(nn.Tanh()), RECALL, sgd(0.01), 100),
    Case("loop-rnn-relu", lambda: sequence.LoopRecurrent(nn.ReLU()), ROWS, sgd(0.02)),
    Case("multihead-lookup", sequence.TableReader, tasks.LOOKUP, adam(3e-3), 200),
    Case("class-token", sequence.pre_norm_encoder, ROWS, adam(3e-3), 100),
    Case("post-norm", sequence.post_norm_encoder, ROWS, adam(3e-3), 100),
]

DELIBERATE = [
    Case("zero-head", lambda: dense.Perceptron(4), VECTORS, sgd(0.02), init=in_turn(HE, named("head.*", constant(0)))),
    Case("zero-gain-ends-branch", cnn.BottleneckNet, IMAGES, sgd(0.02), 100),
    Case("rezero", lambda: dense.ResidualTower(12, rezero=True), VECTORS, sgd(4e-3), 100, HE),
    Case("adaln-zero", dense.ModulatedDenoiser, tasks.DENOISE_VECTORS, adam(3e-3)),
    Case("layer-scale", lambda: sequence.pre_norm_encoder(layer_scale=1e-5), ROWS, adam(5e-3), 120),
    Case("lora", trained.with_adapters, VECTORS, adam(3e-3)),
    Case("trained-trunk", trained.with_new_head, VECTORS, sgd(3e-3)),
    Case("frozen-trunk", lambda: trained.with_new_head(frozen=True), VECTORS, adam(3e-3)),
    Case("idle-experts", dense.SwitchClassifier, VECTORS, adam(3e-3), 100),
    Case("causal-mask-tied-embedding", sequence.CharacterModel, tasks.TEXT, adam(3e-3), 120),
    Case("open-forget-gates", lambda: sequence.FusedRecurrent(nn.LSTM), RECALL, adam(5e-3), init=_open_forget_gates),
    Case(
        "class-prior-bias",
        lambda: dense.Perceptron(2),
        tasks.ONE_VERSUS_REST,
        adam(3e-3),
        init=named("head.bias", constant(-math.log(99))),
    ),
    Case("warm-up-and-decay", lambda: dense.Perceptron(3, F.gelu), VECTORS, adam(4e-3), schedule=_warm_up_and_decay),
    Case("loss-reaches-zero", lambda: dense.Perceptron(2), tasks.TWENTY_VECTORS, adam(0.02), 400, shows_loss=True),
    Case("large-targets", lambda: dense.chain([12, 64, 64, 1], nn.ReLU), tasks.PRICES, adam(0.02), 300),
    Case("raw-pixels-into-batch-norm", cnn.normalised_net, tasks.BYTE_IMAGES, adam(8e-3)),
    Case("dropout", lambda: dense.chain([64, 96, 96, 10], nn.ReLU, nn.Dropout), VECTORS, adam(3e-3), shows_loss=True),
    Case("bfloat16", lambda: dense.Perceptron(3).bfloat16(), VECTORS, adam(3e-3), 100),
]

PURPOSEFUL = [
    Case("highway", gated.Highway, VECTORS, sgd(0.03), 80),
    Case("towers", gated.Towers, VECTORS, sgd(5e-3), 80, HE),
    Case("activated-branches", gated.ActivatedBranches, tasks.RIPPLES, adam(0.01)),
    Case("gated-average", gated.GatedAverage, RECALL, sgd(0.02), 160),
    Case("linear-recurrence", gated.LinearRecurrence, RECALL, sgd(0.02), 160),
    Case("selective-scan", gated.SelectiveScan, RECALL, sgd(0.02), 160),
    Case("sinusoids", sequence.SinusoidalCharacterModel, tasks.TEXT, adam(1e-3)),
    Case("more-classes", trained.with_more_classes, VECTORS, adam(1e-4), 60),
    Case(
        "long-pause",
        lambda: sequence.FusedRecurrent(nn.LSTM),
        tasks.SILENT_RECALL,
        adam(3e-3),
        160,
        _open_forget_gates,
    ),
    Case(
        "heat-map",
        lambda: dense.chain([64, 64, 1000], lambda: nn.BatchNorm1d(64), nn.ReLU),
        tasks.HEAT_MAP,
        adam(1e-3),
        init=named("3.bias", constant(-4.6)),
    ),
    Case(
        "relu-output",
        lambda: dense.chain([64, 32, 1], nn.ReLU).append(nn.ReLU()),
        tasks.INK,
        adam(5e-3),
        init=named("2.bias", constant(1)),
    ),
    Case("tanh-output", lambda: dense.chain([64, 96, 64], nn.ReLU).append(nn.Tanh()), tasks.DENOISE_VECTORS, sgd(0.3)),
]

HEALTHY = {case.name: case for case in ARCHITECTURES + DELIBERATE + PURPOSEFUL}
