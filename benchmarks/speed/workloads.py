"""The models that are timed, with random batches."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import cycle, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    ResNetConfig,
    ResNetForImageClassification,
)

from benchmarks.edits import HE
from benchmarks.tasks import Batch

CLASSES = 10


def mlp(depth: int, width: int) -> nn.Module:
    model = nn.Sequential(*(part for _ in range(depth - 1) for part in (nn.Linear(width, width), nn.ReLU())))
    with torch.no_grad():
        HE(model)
    return model.append(nn.Linear(width, CLASSES))


def _fading_mlp(depth: int, width: int) -> nn.Module:
    """PyTorch's default init loses the signal in this many layers, so an alarm lasts for the whole run."""
    hidden = (part for _ in range(depth - 1) for part in (nn.Linear(width, width), nn.Tanh()))
    return nn.Sequential(*hidden, nn.Linear(width, CLASSES))


class _DampedBlock(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + 0.05 * super().forward(x)


def _tower(layers: int) -> nn.Module:
    blocks = (_DampedBlock(nn.Tanh(), nn.Linear(16, 16)) for _ in range(layers // 2 - 1))
    return nn.Sequential(*blocks, nn.LayerNorm(16), nn.Linear(16, CLASSES))


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)]


class _BasicBlock(nn.Module):
    """Few containers: a peer that hooks every module would measure each one's output again, and look dearer."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.norm1 = _conv_norm(inputs, outputs, 3, stride)
        self.conv2, self.norm2 = _conv_norm(outputs, outputs, 3)
        self.shortcut = nn.Sequential(*_conv_norm(inputs, outputs, 1, stride)) if stride > 1 else None
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        return self.relu(branch + (self.shortcut(x) if self.shortcut else x))


def _small_resnet() -> nn.Module:
    blocks = (_BasicBlock(*sizes) for sizes in pairwise([64, 64, 64, 128, 128, 256, 256]))
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, CLASSES)]
    return nn.Sequential(*_conv_norm(3, 64, 3), nn.ReLU(inplace=True), *blocks, *head)


def _resnet50() -> nn.Module:
    return ResNetForImageClassification(ResNetConfig(num_labels=CLASSES))


def _small_llama() -> nn.Module:
    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=1000, use_cache=False, **sizes))


def _gpt2() -> nn.Module:
    return GPT2LMHeadModel(GPT2Config(use_cache=False))


def _features(*shape: int) -> Batch:
    return torch.randn(shape), torch.randint(CLASSES, shape[:1])


def _tokens(vocabulary: int, *shape: int) -> Batch:
    tokens = torch.randint(vocabulary, shape)
    return tokens, tokens


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batch: Callable[[], Batch]
    takes_labels: bool = False
    has_alarm: bool = False
    batches_a_step: int = 1


def tower(layers: int) -> Workload:
    return Workload(partial(_tower, layers), partial(_features, 16, 16))


def fading_tower(layers: int, width: int = 16) -> Workload:
    return Workload(partial(_fading_mlp, layers // 2, width), partial(_features, 16, width), has_alarm=True)


WORKLOADS = {
    "mlp": Workload(partial(mlp, 24, 256), partial(_features, 96, 256)),
    "mlp-with-alarm": fading_tower(200, 64),
    "resnet": Workload(_small_resnet, partial(_features, 28, 3, 16, 16)),
    "llama": Workload(_small_llama, partial(_tokens, 1000, 8, 96), takes_labels=True),
    "gpt2-small-batch": Workload(_gpt2, partial(_tokens, 50257, 2, 128), takes_labels=True),
    "gpt2": Workload(_gpt2, partial(_tokens, 50257, 8, 512), takes_labels=True),
    "resnet50": Workload(_resnet50, partial(_features, 64, 3, 224, 224), takes_labels=True),
}
TINY = Workload(partial(mlp, 2, 8), partial(_features, 16, 8))


class Training:
    """A model, its optimizer and an endless supply of batches; the same in every process."""

    def __init__(self, workload: Workload, device: str = "cpu", compiled: bool = False) -> None:
        torch.manual_seed(0)
        self.workload, self.is_compiled = workload, compiled
        self.model = workload.model().to(device).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.batches = cycle([tuple(part.to(device) for part in workload.batch()) for _ in range(16)])
        if compiled:
            self.model = torch.compile(self.model)

    def loss(self, batch: Batch) -> Tensor:
        inputs, labels = batch
        with torch.autocast("cuda", torch.bfloat16) if inputs.is_cuda else nullcontext():
            if self.workload.takes_labels:
                return self.model(inputs, labels=labels).loss
            return F.cross_entropy(self.model(inputs), labels)

    def step(self, after_backward: Callable[[], object] | None = None) -> None:
        self.optimizer.zero_grad()
        for _ in range(self.workload.batches_a_step):
            # A loader makes new tensors for each batch, so whatever holds on to them costs memory.
            self.loss(tuple(part.clone() for part in next(self.batches))).backward()
        if after_backward:
            after_backward()
        self.optimizer.step()
