"""Tiny models from transformers, peft and torch.nn.Transformer, with random weights."""

from __future__ import annotations

from typing import Any

import peft
import transformers
from torch import Tensor, nn

from benchmarks.programs.datasets import SENTENCE, TOPICS, WORDS

WIDTH = 32
_BLOCK = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = {"vocab_size": WORDS + 1, "max_position_embeddings": SENTENCE, "pad_token_id": None}
_NO_SPECIAL_WORDS = {"bos_token_id": None, "eos_token_id": None}
SPARE_WORD = WORDS
"""In every vocabulary and in no sentence: it serves as the mask and as the start of a sequence."""


def bert_config(**options: Any) -> transformers.BertConfig:
    return transformers.BertConfig(**(_BLOCK | _TEXT | options))


def bert(labels: int = TOPICS, **options: Any) -> nn.Module:
    return transformers.BertForSequenceClassification(bert_config(num_labels=labels, **options))


def vit(labels: int = 10, **options: Any) -> nn.Module:
    image = {"image_size": 8, "patch_size": 4, "num_channels": 1, "initializer_range": 0.1}
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(num_labels=labels, **_BLOCK, **image, **options)
    )


def resnet(depth: int = 1) -> nn.Module:
    stage = {"embedding_size": 16, "hidden_sizes": [16], "depths": [depth], "layer_type": "basic"}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_channels=1, num_labels=10, **stage))


def gpt2() -> nn.Module:
    block = {"n_embd": WIDTH, "n_layer": 1, "n_head": 2, "n_positions": SENTENCE, "use_cache": False}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=WORDS + 1, **block, **_NO_SPECIAL_WORDS))


def llama() -> nn.Module:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **_BLOCK, **_TEXT))


def mixtral() -> nn.Module:
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2, "use_cache": False}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**_BLOCK, **_TEXT, **experts))


def with_lora(model: nn.Module, *targets: str, **options: Any) -> nn.Module:
    return peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=list(targets), **options))


def encoder(batch_first: bool = True) -> nn.TransformerEncoder:
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.0, batch_first=batch_first)
    return nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)


class WordsAndPlaces(nn.Module):
    """Embeds batch-first sentences."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS + 1, WIDTH), nn.Embedding(SENTENCE, WIDTH)

    def forward(self, words: Tensor) -> Tensor:
        return self.words(words) + self.places.weight[: words.shape[1]]
