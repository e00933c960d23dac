"""The harness's set-ups as Lightning fits."""

from functools import cache
from importlib import import_module

import pytorch_lightning as pl
import torch.nn.functional as F
from setups import harness
from torch import nn
from torch.utils.data import DataLoader

from initwatch import InitWatchCallback

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Trains:
    """Its `training_step` never calls the module itself, which is the usual way to write one."""

    def __init__(self, **options):
        super().__init__()
        for name, child in harness.Net(**options).named_children():
            self.add_module(name, child)

    def logits(self, x):
        x = self.dropout(self.norm(self.stem(x)))
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.logits(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return harness.sgd(self)


class Module(Trains, pl.LightningModule):
    def forward(self, x):
        return self.logits(x)


class Manual(Module):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [harness.sgd(self.head), harness.sgd(nn.ModuleList([self.stem, self.norm, self.blocks]))]


def batchwise_module():
    return Module(norm=False, dropout=0.0)


@cache
def module_class(package):
    return type("Module", (Trains, import_module(package).LightningModule), {"forward": Trains.logits})


def loader(steps=range(harness.STEPS), micro_batches=1, rank=0, ranks=1):
    shares = (harness.split(harness.batch(step), ranks)[rank] for step in steps)
    parts = [part for share in shares for part in harness.split(share, micro_batches)]
    return DataLoader(parts, batch_size=None)


class KeepsStates(pl.Callback, import_module("lightning.pytorch").Callback):
    def __init__(self, run):
        self.states = run.states

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        step, micro_batch = divmod(batch_idx, trainer.accumulate_grad_batches)
        if not micro_batch:
            self.states[step] = harness.bits(pl_module)


def trainer_for(run, callback_options=None, package="pytorch_lightning", callbacks=(), **options):
    """`run.watcher` is the callback, which has the same `findings` and `report()`."""
    run.watcher = InitWatchCallback(**callback_options or {}) if run.watched else None
    defaults = {
        "logger": import_module(f"{package}.loggers").TensorBoardLogger(run.log_dir, name="", version=""),
        "callbacks": [KeepsStates(run), *callbacks, *([run.watcher] if run.watched else [])],
        "max_epochs": 1,
        "enable_checkpointing": False,
        "default_root_dir": run.log_dir,
    }
    return import_module(package).Trainer(**QUIET | defaults | options)


def fit(run, callback_options=None, **options):
    trainer = trainer_for(run, callback_options, **options)
    trainer.fit(run.model, loader(micro_batches=trainer.accumulate_grad_batches))
    return trainer
