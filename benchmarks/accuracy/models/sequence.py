"""Recurrent and attention models."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.accuracy.models.dense import chain
from benchmarks.tasks import CHARACTERS


class FusedRecurrent(nn.Module):
    def __init__(self, kind: type[nn.RNNBase], width: int = 40) -> None:
        super().__init__()
        self.rnn = kind(8, width, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.rnn(x)
        return self.head(states[:, -1])


class LoopRecurrent(nn.Module):
    """A hand-written RNN that starts with an orthogonal recurrent matrix."""

    def __init__(self, activation: nn.Module, width: int = 40) -> None:
        super().__init__()
        self.read = nn.Linear(8, width)
        self.recur = nn.Linear(width, width, bias=False)
        nn.init.orthogonal_(self.recur.weight)
        self.activation = activation
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        state = x.new_zeros(len(x), self.recur.in_features)
        for frame in x.unbind(1):
            state = self.activation(self.read(frame) + self.recur(state))
        return self.head(state)


class Attention(nn.Module):
    """Hand-written, with a fused QKV projection. `hide_from` masks that diagonal and those above it with -inf."""

    def __init__(self, width: int, hide_from: int | None = None, heads: int = 2) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.heads, self.hide_from = heads, hide_from

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = torch.einsum("bhqd,bhkd->bhqk", query, key) / math.sqrt(query.shape[-1])
        if self.hide_from is not None:
            scores = scores + torch.full(scores.shape[-2:], -math.inf).triu(self.hide_from)
        return self.project((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


class PreNormBlock(nn.Module):
    def __init__(self, width: int, hide_from: int | None = None, layer_scale: float | None = None) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), Attention(width, hide_from))
        self.mix = nn.Sequential(nn.LayerNorm(width), chain([width, 2 * width, width], nn.GELU))
        self.scales = (1.0, 1.0) if layer_scale is None else nn.Parameter(torch.full((2, width), layer_scale))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.scales[0] * self.attend(x)
        return x + self.scales[1] * self.mix(x)


class CharacterModel(nn.Module):
    """A causal language model whose output layer is its embedding."""

    def __init__(self, hide_from: int = 1, width: int = 48) -> None:
        super().__init__()
        self.embed = nn.Embedding(CHARACTERS, width)
        nn.init.normal_(self.embed.weight, std=0.05)
        self.positions = nn.Parameter(torch.zeros(16, width))
        self.blocks = nn.Sequential(*(PreNormBlock(width, hide_from) for _ in range(2)))
        self.norm = nn.RMSNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(self.blocks(self.embed(tokens) + self.positions)) @ self.embed.weight.T


class SinusoidalCharacterModel(CharacterModel):
    """Its positions are a fixed table, and its head is its own."""

    def __init__(self, width: int = 48) -> None:
        super().__init__(width=width)
        del self.positions
        angles = torch.arange(16)[:, None] * torch.logspace(0, -3, width // 2)
        self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], 1))
        self.head = nn.Linear(width, CHARACTERS)
        nn.init.normal_(self.embed.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embed(tokens) + self.positions)))


class ClassTokenEncoder(nn.Module):
    """Reads the rows of an image; a class token, zero at the start, collects the answer."""

    def __init__(self, blocks: list[nn.Module], width: int) -> None:
        super().__init__()
        self.embed = nn.Linear(8, width)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.2 * torch.randn(9, width))
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.cat([self.class_token.expand(len(x), -1, -1), self.embed(x)], 1) + self.positions
        return self.head(self.norm(self.blocks(x)[:, 0]))


def pre_norm_encoder(layer_scale: float | None = None, width: int = 24) -> ClassTokenEncoder:
    return ClassTokenEncoder([PreNormBlock(width, layer_scale=layer_scale) for _ in range(2)], width)


def post_norm_encoder(width: int = 24) -> ClassTokenEncoder:
    blocks = [nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True) for _ in range(3)]
    return ClassTokenEncoder(blocks, width)


class TableReader(nn.Module):
    """The first row asks, and `nn.MultiheadAttention` looks the answer up in the others."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embed = nn.Linear(16, width)
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.head = nn.Linear(width, 8)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        answer, _ = self.attention(x[:, :1], x[:, 1:], x[:, 1:])
        return self.head(F.layer_norm(answer[:, 0], answer.shape[-1:]))
