"""Each architecture twice: with transformers' own initialisation, and with that initialisation broken."""

from __future__ import annotations

from typing import Any

import transformers
from torch import nn

from benchmarks.case import Case, Edit, adam
from benchmarks.edits import constant, matrices, named, normal, one_nan, parameters, stale_memory, uniform
from benchmarks.stock import tasks
from benchmarks.tasks import CHARACTERS, Task

STEPS = 100
BREAKS: dict[str, Edit] = {
    "matrices-std-1": matrices(normal(1)),
    "matrices-std-5": matrices(normal(5)),
    "matrices-zero": matrices(constant(0)),
    "matrices-constant": matrices(constant(0.5)),
    "matrices-positive": matrices(uniform(0, 5)),
    "all-zero": parameters(constant(0)),
    "all-one": parameters(constant(1)),
    "to-empty": parameters(stale_memory),
    "norm-gains-zero": named("*normalization.weight", constant(0)),
    "norm-gains-100": named("*norm.weight", constant(100)),
    "embedding-std-10": named("*.embed_tokens.weight", normal(10)),
    "one-nan": named("*.1.*fc1.weight", one_nan),
}


def _pair(model_class: str, task: Task, fault: str, lr: float = 1e-3, **config: Any) -> list[Case]:
    def build() -> nn.Module:
        kind = getattr(transformers, model_class)
        return kind(kind.config_class(**config))

    sound = Case(model_class.split("For")[0].removesuffix("LMHeadModel").lower(), build, task, adam(lr), STEPS)
    return [sound, sound.broken(f"{sound.name}/{fault}", spoil=BREAKS[fault])]


TOKENS = {"vocab_size": CHARACTERS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**TOKENS, **SIZES, "max_position_embeddings": 32}
TWO_STACKS = {"d_model": 64} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 128}.items()
}
IMAGE = {"num_channels": 1, "image_size": 16}


def _encoder(name: str, fault: str, **config: Any) -> list[Case]:
    return _pair(f"{name}ForSequenceClassification", tasks.CLASSIFY_TEXT, fault, num_labels=10, **TEXT | config)


def _decoder(name: str, fault: str, **config: Any) -> list[Case]:
    return _pair(f"{name}ForCausalLM", tasks.LANGUAGE_MODEL, fault, 2e-3, **TEXT | config)


def _encoder_decoder(name: str, fault: str, **config: Any) -> list[Case]:
    return _pair(f"{name}ForConditionalGeneration", tasks.CONTINUATION, fault, 2e-3, **TOKENS | config)


def _vision(name: str, fault: str, **config: Any) -> list[Case]:
    return _pair(f"{name}ForImageClassification", tasks.CLASSIFY_IMAGES, fault, num_labels=10, **IMAGE | config)


CASES = [
    *_encoder("Bert", "matrices-std-1"),
    *_encoder("Roberta", "matrices-zero"),
    *_encoder("Albert", "matrices-constant", embedding_size=16),
    *_encoder("DebertaV2", "to-empty", pooler_hidden_size=64),
    *_pair("GPT2LMHeadModel", tasks.LANGUAGE_MODEL, "matrices-std-5", 2e-3, **TOKENS, n_embd=64, n_layer=2, n_head=2),
    *_decoder("Llama", "all-zero"),
    *_decoder("GPTNeoX", "matrices-positive"),
    *_decoder("OPT", "one-nan", ffn_dim=128, word_embed_proj_dim=64),
    *_decoder("Gemma2", "embedding-std-10", head_dim=16, num_key_value_heads=1),
    *_decoder("Mamba", "matrices-std-5", state_size=4),
    *_decoder("Mixtral", "matrices-std-5", num_key_value_heads=1, num_local_experts=4),
    *_decoder("Olmoe", "matrices-zero", num_experts=8, num_experts_per_tok=2),
    *_encoder_decoder(
        "T5", "norm-gains-100", d_model=64, d_kv=32, d_ff=128, num_layers=2, num_heads=2, decoder_start_token_id=0
    ),
    *_encoder_decoder("Bart", "all-one", **TWO_STACKS, max_position_embeddings=32),
    *_vision("ViT", "matrices-std-5", **SIZES, patch_size=8),
    *_vision("Swin", "to-empty", embed_dim=16, depths=[1, 1], num_heads=[1, 2], patch_size=4, window_size=2),
    *_vision("ConvNext", "matrices-constant", num_stages=2, hidden_sizes=[16, 32], depths=[1, 1]),
    *_vision("ResNet", "norm-gains-zero", embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1]),
    *_vision("RegNet", "matrices-std-5", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], groups_width=8),
    *_pair(
        "Wav2Vec2ForSequenceClassification",
        tasks.CLASSIFY_WAVES,
        "matrices-std-5",
        **SIZES,
        num_labels=10,
        conv_dim=[16, 16],
        conv_kernel=[10, 3],
        conv_stride=[5, 2],
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        classifier_proj_size=32,
        # SpecAugment draws from NumPy's global stream, which would make two runs of one seed differ.
        mask_time_prob=0.0,
    ),
    *_pair(
        "WhisperForAudioClassification",
        tasks.CLASSIFY_SPECTROGRAMS,
        "matrices-zero",
        **TWO_STACKS,
        num_labels=10,
        num_mel_bins=16,
        max_source_positions=8,
        classifier_proj_size=32,
    ),
    *_pair(
        "ASTForAudioClassification",
        tasks.CLASSIFY_SPECTROGRAMS,
        "all-one",
        **SIZES,
        num_labels=10,
        num_mel_bins=16,
        max_length=16,
        patch_size=4,
        frequency_stride=4,
        time_stride=4,
    ),
]
