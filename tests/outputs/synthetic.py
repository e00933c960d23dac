"""Runs with known statistics, built without a model."""

import math
import random

from initwatch import Advice, Finding, LayerStats, StepRecord
from initwatch.logbook import Logbook
from initwatch.records import StepPoint

HE = (
    "for module in model.modules():\n"
    "    if isinstance(module, torch.nn.Linear):\n"
    '        torch.nn.init.kaiming_normal_(module.weight, mode="fan_in", nonlinearity="relu")'
)
MARKUP = '<img src=x onerror="window.hit=1"><b>b</b>[red]**&amp;%{y}</script>'


def names(count):
    return [f"blocks.{i // 2}.{'act' if i % 2 else 'fc'}" for i in range(count)]


def record(step, layers, fade=1.0, **fields):
    """A network whose first layer gets `fade` of the last one's gradient at step 0, and recovers slowly."""
    noise = random.Random(step)
    stats = {}
    for position, name in enumerate(layers):
        depth = position / max(len(layers) - 1, 1)
        loss = fade ** (1 / (1 + step / 400))
        ratio = loss ** (1 - depth) * math.exp(noise.gauss(0, 0.1))
        std = loss ** (depth / 4) * math.exp(noise.gauss(0, 0.1))
        if position % 2:
            own = {"dead_fraction": depth / 2 * (fade < 1), "kind": "ReLU"}
        else:
            own = {"weight_grad_norm": ratio * std, "update_ratio": ratio / 1e3, "kind": "Linear"}
        stats[name] = LayerStats(std * noise.gauss(0, 0.3), std, std / 2, ratio / 8, ratio, **own)
    return StepRecord(step, stats, **fields)


def transformer(step, blocks=8):
    """A sound step of a model whose layers are named as Llama's."""
    attention, mlp = (f"self_attn.{role}_proj" for role in "qkvo"), (f"mlp.{role}_proj" for role in ("up", "down"))
    roles = ["input_layernorm", *attention, "post_attention_layernorm", *mlp]
    inside = [f"model.layers.{block}.{role}" for block in range(blocks) for role in roles]
    stream = record(step, [f"model.layers.{block}" for block in range(blocks)]).layers
    return record(step, ["model.embed_tokens", *inside, "model.norm", "lm_head"], blocks=stream)


def vanishing(layers, **fields):
    dead = Finding("dead-units", "warning", "init", "Dead units: half of the last ReLU never fires. More follows.")
    defaults = {
        "rule": "vanishing",
        "severity": "error",
        "cause": "init",
        "message": "Vanishing gradients: the first layer gets 3e-08 of the last layer's gradient. "
        "Each Linear + ReLU passes on 0.41 of the signal.",
        "layers": tuple(layers),
        "evidence": {"grad_norm_ratio": 3e-8, "gain": 0.41},
        "consequences": (dead,),
        "advice": (Advice("he", "Use He initialisation.", HE), Advice("increase-variance", "Use larger weights.")),
        "page": "docs/rules/vanishing.md",
    }
    return Finding(**defaults | fields)


def falling(step):
    return 2 / (1 + step / 100)


def write_run(log_dir, layers, steps, fade=1.0, findings=None, loss=falling, recorded=None):
    """Unless told its findings, a run has the vanishing one if it fades, and none if it does not.

    `recorded` gives a step's record, or None. By default every step has one.
    """
    if findings is None:
        findings = [vanishing(layers[: len(layers) * 2 // 3])] if fade < 1 else []
    book = Logbook(log_dir, None, steps[0], print, writes=True)
    book.write_verdict(findings, [], is_complete=True)
    for step in steps:
        book.add_point(StepPoint(step, loss(step), (0.01,)))
        if own := recorded(step) if recorded else record(step, layers, fade):
            book.write_record(own, findings)
    book.close()
