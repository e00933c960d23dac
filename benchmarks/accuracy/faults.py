"""Set-ups that fail because of their initialisation, and for no other reason."""

from __future__ import annotations

from dataclasses import replace

from torch import nn

from benchmarks.accuracy.healthy import HEALTHY
from benchmarks.accuracy.models import dense, sequence
from benchmarks.case import Case, Edit, adam, sgd
from benchmarks.edits import (
    HE,
    constant,
    he,
    in_turn,
    layers,
    matrices,
    named,
    normal,
    one_nan,
    parameters,
    stale_memory,
    times,
    uniform,
    xavier,
)
from benchmarks.tasks import ROWS, VECTORS


def _fault(twin: str | Case, what: str, spoil: Edit) -> Case:
    sound = HEALTHY[twin] if isinstance(twin, str) else twin
    return sound.broken(f"{sound.name}/{what}", spoil=spoil)


def _shut_forget_gates(model: nn.Module) -> None:
    model.rnn.bias_hh_l0.chunk(4)[1].fill_(-6.0)


def _huge_queries_and_keys(model: nn.Module) -> None:
    for weight in model.attention.in_proj_weight.chunk(3)[:2]:
        weight.normal_(0, 8)


_RESIDUAL = Case(
    "residual-20",
    lambda: dense.ResidualTower(20),
    VECTORS,
    sgd(3e-3),
    80,
    init=in_turn(HE, named("branches.*.2.weight", times(0.1))),
)
_SIGMOID = replace(HEALTHY["sigmoid-2"], optimizer=sgd(0.1))
_LSTM = Case("lstm", lambda: sequence.FusedRecurrent(nn.LSTM), ROWS, adam(4e-3))
_NORM_TOWER = Case("norm-tower", lambda: dense.NormTower(skips=True), VECTORS, sgd(5e-3), 60)

SCALE = [
    HEALTHY["relu-16"].broken("relu-16/torch-default", init=None),
    _fault("silu-10", "xavier", layers(xavier())),
    _fault("elu-8", "std-0.02", layers(normal(0.02))),
    _fault("einsum-mixer", "std-0.03", matrices(normal(0.03))),
    _fault("depthwise", "fan-out-ignores-groups", layers(he(mode="fan_out"))),
    _fault("transposed", "std-0.002", layers(normal(0.002))),
    _fault("leaky-12-in-place", "std-0.5", layers(normal(0.5))),
    _fault("tanh-14", "std-1", layers(normal(1))),
    _fault("u-net", "std-0.5", layers(normal(0.5))),
    _fault("concatenation", "positive-uniform", layers(uniform(0, 1))),
    _fault("sine-field", "he", HE),
    _fault(_RESIDUAL, "he", HE),
    _fault("post-norm", "std-1", matrices(normal(1))),
    _fault("relu-16", "one-layer-times-300", named("hidden.9.weight", times(300))),
    _fault("batch-norm", "kernels-too-large-to-move", named("conv*.weight", normal(30))),
    HEALTHY["towers"].broken("towers/torch-default", init=None),
    _fault("highway", "unbiased-gates", named("gates.*.bias", constant(0))),
    _NORM_TOWER.broken("norm-tower/no-skips", model=lambda: dense.NormTower(skips=False)),
    _fault("sinusoids", "tokens-std-0.02", named("embed.weight", normal(0.02))),
]

STUCK_UNITS = [
    _fault("autoencoder", "constant", layers(constant(0.02))),
    _fault("elu-8", "zeros", layers(constant(0))),
    _fault("conv1d", "negative-biases", named("convs.*.bias", constant(-3))),
    _fault(_SIGMOID, "positive-uniform", layers(uniform(0, 2))),
    _fault("batch-norm", "zero-gain-before-relu", named("norm1.weight", constant(0))),
    _fault("activated-branches", "zero-gains", named("branches.*.1.weight", constant(0))),
    _fault("lora", "both-factors-zero", named("*.down", constant(0))),
    _fault("multihead-lookup", "saturated-attention", _huge_queries_and_keys),
]

THROUGH_TIME = [
    _fault("gru", "recurrent-std-3", named("rnn.weight_hh_l0", normal(3))),
    _fault(_LSTM, "std-4", named("rnn.weight_*", normal(4))),
    _fault("open-forget-gates", "shut", _shut_forget_gates),
    _fault("loop-rnn-tanh", "recurrent-std-0.01", named("recur.weight", normal(0.01))),
    _fault("loop-rnn-relu", "recurrent-std-1", named("recur.weight", normal(1))),
    HEALTHY["long-pause"].broken("long-pause/torch-default", init=None),
    _fault("gated-average", "gates-open", named("gate.bias", constant(1))),
    _fault("linear-recurrence", "fast-decay", named("log_rate", constant(0))),
    _fault("selective-scan", "large-steps", named("step.bias", constant(0.5))),
]

OUTPUTS = [
    _fault("heat-map", "no-prior", named("3.bias", constant(0))),
    _fault("relu-output", "negative-bias", named("2.bias", constant(-1))),
    _fault("tanh-output", "bias-6", named("2.bias", constant(6))),
    _fault("more-classes", "rows-std-1", named("6.weight", lambda weight: weight[10:].normal_())),
    _fault("causal-mask-tied-embedding", "embedding-std-3", named("embed.weight", normal(3))),
    _fault("trained-trunk", "head-std-30", named("head.weight", normal(30))),
    _fault("frozen-trunk", "head-from-empty", named("head.*", stale_memory)),
]

GARBAGE = [
    _fault("autoencoder", "to-empty", parameters(stale_memory)),
    _fault("class-token", "token-from-empty", named("class_token", stale_memory)),
    _fault("conv1d", "one-nan", named("convs.2.weight", one_nan)),
    _fault("batch-norm-in-eval-mode", "buffers-from-empty", named("*.running_*", stale_memory)),
]

INIT_FAULTS = SCALE + STUCK_UNITS + THROUGH_TIME + OUTPUTS + GARBAGE
