"""Real checkpoints from the Hugging Face hub, each given a new head as for fine-tuning."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from sklearn.datasets import load_sample_images
from torch import Tensor, nn

from benchmarks.edits import Fill, normal, stale_memory
from benchmarks.scoring import Mark, alarms, changed_since, describe, fingerprint

CLASSES = 4
SAMPLE_RATE = 16_000
SENTENCES = [
    "The ferry was cancelled because of the storm, so we stayed another night.",
    "Add the flour slowly and keep stirring until the sauce thickens.",
    "Shares fell by three percent after the company cut its forecast.",
    "What a wonderful film!",
]


def _sentences(name: str) -> Mapping[str, Tensor]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(SENTENCES, padding=True, return_tensors="pt")


def _photographs(_name: str) -> Mapping[str, Tensor]:
    """Crops of scikit-learn's two sample photographs, with ImageNet's normalisation."""
    photos = torch.tensor(np.stack(load_sample_images().images)) / 255
    crops = torch.cat([photos[:, 100:324, left : left + 224] for left in (60, 300)])
    crops = (crops - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    return {"pixel_values": crops.permute(0, 3, 1, 2).contiguous()}


def _vowels(name: str) -> Mapping[str, Tensor]:
    """A second of synthetic speech a sample: a voice's harmonics, shaped by two formants and cut into syllables."""
    time, noise = np.arange(SAMPLE_RATE) / SAMPLE_RATE, np.random.default_rng(0)
    waves = []
    for pitch, formants in [(110, (730, 1090)), (210, (270, 2290)), (140, (300, 870)), (180, (530, 1840))]:
        harmonics = pitch * np.arange(1, 25)
        loudness = sum(np.exp(-(((harmonics - formant) / 150) ** 2)) for formant in formants)
        voice = loudness @ np.sin(2 * np.pi * harmonics[:, None] * (time + 0.05 * time**2))
        waves.append(0.1 * voice * np.sin(3 * np.pi * time) ** 2 + 0.003 * noise.standard_normal(SAMPLE_RATE))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    return extractor(waves, sampling_rate=SAMPLE_RATE, return_tensors="pt")


INPUTS = {"Sequence": _sentences, "Image": _photographs, "Audio": _vowels}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    kind: str
    head: tuple[str, ...]
    """The new modules; the last gives the logits."""
    break_head: Fill

    def load(self, seed: int) -> tuple[nn.Module, Callable[[], Tensor]]:
        """The model in training mode, and a function that returns its loss on one batch."""
        transformers.set_seed(seed)
        auto_class = getattr(transformers, f"AutoModelFor{self.kind}Classification")
        model = auto_class.from_pretrained(self.name, num_labels=CLASSES, ignore_mismatched_sizes=True).train()
        if self.kind == "Sequence" and model.config.pad_token_id is None:
            model.config.pad_token_id = model.config.eos_token_id
        inputs = INPUTS[self.kind](self.name)
        return model, lambda: model(**inputs, labels=torch.arange(CLASSES)).loss


CHECKPOINTS = [
    Checkpoint("distilbert/distilbert-base-uncased", "Sequence", ("pre_classifier", "classifier"), normal(20)),
    Checkpoint("sentence-transformers/all-MiniLM-L6-v2", "Sequence", ("classifier",), stale_memory),
    Checkpoint("distilbert/distilgpt2", "Sequence", ("score",), normal(5)),
    Checkpoint("microsoft/resnet-50", "Image", ("classifier.1",), normal(30)),
    Checkpoint("facebook/dinov2-small", "Image", ("classifier",), normal(5)),
    Checkpoint("openai/whisper-tiny", "Audio", ("projector", "classifier"), normal(30)),
    Checkpoint("facebook/wav2vec2-base-960h", "Audio", ("projector", "classifier"), stale_memory),
]


def pretrained(checkpoint: Checkpoint, seed: int) -> Iterator[Mark]:
    """A trained trunk is left alone; with its new head broken, fix() changes only the head."""
    import initwatch

    model, run = checkpoint.load(seed)
    raised = alarms(initwatch.check(model, run).findings)
    yield Mark("new head: check() silent", not raised, describe(raised))
    before = fingerprint(model)
    initwatch.fix(model, run)
    changed = changed_since(before, model)
    yield Mark("new head: fix() changes no bit", not changed, ", ".join(changed[:5]))

    with torch.no_grad():
        checkpoint.break_head(model.get_submodule(checkpoint.head[-1]).weight)
        loss = run().item()
    yield Mark("broken head: loss is over 5 times chance", not loss < 5 * math.log(CLASSES), f"loss {loss:.3g}")
    before = fingerprint(model)
    raised = alarms(initwatch.fix(model, run).before.findings)
    yield Mark("broken head: cause is init", bool(raised) and raised[0].cause == "init", describe(raised))
    changed = [name for name in changed_since(before, model) if name != "random state"]
    trunk = [name for name in changed if name.rpartition(".")[0] not in checkpoint.head]
    yield Mark("broken head: fix() changes only the head", bool(changed) and not trunk, ", ".join(changed[:5]))
    left = alarms(initwatch.check(model, run).findings)
    yield Mark("broken head: fix() clears the alarm", not left, describe(left))
