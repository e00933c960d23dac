"""Mistakes of the loop, the settings and the evaluation are named under both callbacks."""

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from rules.loops import Noisy, batches, clusters, net, norm
from setups.fitting import QUIET
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from initwatch import InitWatchCallback, TransformersCallback

pytestmark = pytest.mark.filterwarnings("ignore")


class Module(pl.LightningModule):
    def __init__(self, mistake):
        super().__init__()
        self.mistake, self.automatic_optimization = mistake, mistake != "no-update"
        self.stem, self.body = nn.Linear(16, 16), body(mistake)

    def training_step(self, batch, index):
        loss = F.cross_entropy(self.body(self.stem(batch[0])), batch[1])
        if self.automatic_optimization:
            return loss
        self.zero_grad()
        self.manual_backward(loss)

    def validation_step(self, batch, index):
        self.body(self.stem(batch[0] * (10 if self.mistake == "evaluation-inputs" else 1)))

    def on_before_optimizer_step(self, optimizer):
        if self.mistake == "lost-gradients":
            self.zero_grad()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.05)
        interval = "step" if self.mistake == "schedule" else "epoch"
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": interval}
        ]


def body(mistake):
    return net(norm(), lambda: Noisy(lambda m, x: F.dropout(x, 0.3, m.training or mistake == "evaluation-dropout")))


def rules_of(callback):
    return [finding.rule for finding in callback.findings if finding.is_alarm]


@pytest.mark.parametrize(
    "mistake", [None, "no-update", "lost-gradients", "schedule", "clipping", "evaluation-dropout", "evaluation-inputs"]
)
def test_lightning(mistake):
    callback, clip = InitWatchCallback(), {"clipping": 1e-5, "no-update": None}.get(mistake, 1.0)
    options = {"max_epochs": 2, "logger": False, "enable_checkpointing": False, "gradient_clip_val": clip}
    loaders = (DataLoader(list(batches(count)), batch_size=None) for count in (26, 2))
    pl.Trainer(**QUIET, **options, callbacks=[callback]).fit(Module(mistake), *loaders)
    assert rules_of(callback) == [mistake] * bool(mistake)


class Classifier(nn.Module):
    def __init__(self, mistake):
        super().__init__()
        self.body = body(mistake)

    def forward(self, inputs, labels):
        return {"loss": F.cross_entropy(self.body(inputs), labels)}


@pytest.mark.parametrize(
    ("mistake", "options"),
    [
        (None, {"gradient_accumulation_steps": 4, "warmup_steps": 10}),
        ("clipping", {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 1e-5}),
        ("epsilon", {"adam_epsilon": 10.0}),
        ("evaluation-dropout", {}),
    ],
)
def test_transformers(mistake, options):
    callback, samples = TransformersCallback(), [{"inputs": x, "labels": y} for x, y in zip(*clusters(), strict=True)]
    usual = {"max_steps": 40, "learning_rate": 3e-3, "eval_strategy": "steps", "eval_steps": 20, "save_strategy": "no"}
    arguments = TrainingArguments("out", use_cpu=True, report_to="none", disable_tqdm=True, **usual | options)
    Trainer(Classifier(mistake), arguments, None, samples, samples[:32], callbacks=[callback]).train()
    assert rules_of(callback) == [mistake] * bool(mistake)
