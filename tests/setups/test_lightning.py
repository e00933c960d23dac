"""InitWatchCallback in one process."""

import csv
import json
import sys
from functools import partial
from importlib import import_module
from inspect import signature
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from pytorch_lightning.callbacks import LearningRateFinder, ModelCheckpoint
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.tuner import Tuner
from setups import harness
from setups.fitting import QUIET, Manual, Module, fit, loader, module_class, trainer_for
from setups.harness import Run, assert_init_fault, assert_silent, assert_works, logged
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch._dynamo.utils import counters

from initwatch import InitWatchCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
PACKAGES = ["pytorch_lightning", "lightning.pytorch"]


@pytest.mark.parametrize("package", PACKAGES)
def test_either_package(package):
    run = assert_works(partial(fit, package=package), module_class(package))
    assert logged(run.log_dir).recorded_steps == [0, 1, 2, 4]


@pytest.mark.parametrize("package", PACKAGES)
def test_bare_callback(package):
    callback = InitWatchCallback()
    trainer = import_module(package).Trainer(callbacks=callback, max_epochs=1, **QUIET)
    trainer.fit(harness.initialised(module_class(package), faulty=True), loader())
    assert_init_fault(callback)
    assert logged(trainer.logger.log_dir).findings == callback.findings


def test_csv_logger_gets_the_whole_model_figures():
    run = Run(Module, faulty=True)
    trainer = fit(run, logger=CSVLogger(run.log_dir))
    assert_init_fault(run.watcher)
    harness.assert_step_figures(run, 0, Module)
    with open(Path(trainer.logger.log_dir, "metrics.csv")) as file:
        alarms = {int(row["step"]): float(row["initwatch/alarms"]) for row in csv.DictReader(file)}
    assert alarms == {0: 1, 1: 1, 2: 1, 4: 1}


def test_no_logger():
    assert_works(partial(fit, logger=False), Module)


def test_log_dir_may_be_a_url(tmp_path):
    run = Run(Module, log_dir=f"memory://{tmp_path.name}")
    fit(run, {"log_dir": run.log_dir}, logger=False, default_root_dir=".")
    harness.assert_step_figures(run, 4, Module)


def test_accumulation_shares_the_loggers_step_axis():
    train = partial(fit, callback_options={"every": 1}, accumulate_grad_batches=2, log_every_n_steps=1)
    run = assert_works(train, Module, harness.accumulated_backward(2))
    events = EventAccumulator(run.log_dir).Reload()
    assert [event.step for event in events.Scalars("loss")] == logged(run.log_dir).recorded_steps == [0, 1, 2, 3, 4]
    model = harness.restored(Module, run.states[0])
    losses = [harness.loss_of(model, part).item() for part in harness.split(harness.batch(0), 2)]
    assert run.record(0).loss == pytest.approx(sum(losses) / 2)


def test_clipping():
    assert_works(partial(fit, gradient_clip_val=1e-3), Module)


def test_bfloat16():
    assert_works(partial(fit, precision="bf16-mixed"), Module, harness.autocast_backward(torch.bfloat16))


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_float16_with_skipped_steps(fused):
    """Lightning counts a skipped step, so the first one that is judged has a later number."""

    class WithAdam(Module):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), fused=fused)

    def train(run):
        scaler = torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-10)
        fit(run, plugins=[pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)])

    run = harness.assert_unchanged(train, WithAdam)
    assert logged(run.log_dir).recorded_steps == [2, 4]
    for step in (2, 4):
        harness.assert_step_figures(run, step, WithAdam, harness.autocast_backward(torch.float16), 5e-3)
    loss = harness.loss_of(harness.restored(WithAdam, run.states[2]), harness.batch(2))
    assert run.record(2).loss == pytest.approx(loss.item(), rel=1e-2)
    faulty = Run(WithAdam, faulty=True)
    train(faulty)
    assert_init_fault(faulty.watcher, step=logged(faulty.log_dir).recorded_steps[0])


def test_manual_optimisation_with_two_optimizers():
    assert logged(assert_works(fit, Manual).log_dir).recorded_steps == [0, 1, 2, 4]


class Functional(pl.LightningModule):
    """Only `training_step` knows that there is an activation between the layers."""

    def __init__(self, activation=F.relu):
        super().__init__()
        self.layers = nn.ModuleList(layer for layer in harness.sequential() if isinstance(layer, nn.Linear))
        self.activation = activation

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = self.activation(layer(x))
        return self.layers[-1](x)

    def training_step(self, batch):
        return F.cross_entropy(self.forward(batch[0]), batch[1])

    def configure_optimizers(self):
        return harness.sgd(self)


def test_functional_activations_in_training_step():
    assert_works(fit, Functional)


@pytest.mark.parametrize(("activation", "scheme"), [(F.relu, "he"), (F.relu_, "he"), (torch.tanh, "xavier")])
def test_advice_fits_the_functional_activation(activation, scheme):
    run = Run(partial(Functional, activation), faulty=True)
    fit(run)
    assert run.watcher.findings[0].advice[0].action == scheme


@pytest.mark.parametrize("step", [0, 3])
def test_nan_made_in_training_step_between_layers(step):
    class Spoils(Functional):
        def training_step(self, batch):
            self.activation = torch.sqrt if self.global_step == step else F.relu
            return super().training_step(batch)

    run = Run(Spoils)
    fit(run)
    finding = harness.non_finite_finding(run.watcher)
    assert (finding.step, finding.cause) == (step, "code")


def test_nan_in_the_input_is_the_fault_of_the_data():
    run, data = Run(Module), [harness.batch(step) for step in range(5)]
    data[3][0][0, 0] = torch.nan
    trainer_for(run).fit(run.model, data_loader(data))
    finding = harness.non_finite_finding(run.watcher)
    assert (finding.step, finding.cause) == (3, "data")


def data_loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


def test_skipped_batch():
    class Skips(Module):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return None if batch_idx in (1, 3) else loss

    assert_works(fit, Skips)


@pytest.mark.parametrize("faulty", [False, True])
def test_stop_on_ends_the_fit_cleanly(faulty):
    trainer = fit(Run(Module, faulty=faulty), {"stop_on": "warning"})
    assert (trainer.state.status, trainer.global_step) == ("finished", 1 if faulty else 5)


@pytest.mark.parametrize("build", [Module, Manual, Functional])
def test_fix(build):
    harness.assert_unchanged(partial(fit, callback_options={"fix": True}), build)
    run = Run(build, faulty=True)
    fit(run, {"fix": True})
    assert run.watcher.repair.changed and run.watcher.repair.after.ok
    assert_silent(run.watcher)
    assert logged(run.log_dir).recorded_steps == [0, 1, 2, 4]


class Validates(Module):
    def validation_step(self, batch, batch_idx):
        self.log("validation_loss", F.cross_entropy(self(batch[0] * 100), batch[1]))

    def val_dataloader(self):
        return loader(range(2))


def test_sanity_check_and_validation_are_not_recorded():
    assert_works(partial(fit, val_check_interval=2, num_sanity_val_steps=2), Validates)


class Tunable(Module):
    lr = 0.02


@pytest.mark.parametrize("as_callback", [False, True], ids=["tuner", "callback"])
def test_learning_rate_finder_is_not_watched(as_callback):
    search = {"num_training": 5, "max_lr": 1e4, "update_attr": False, "early_stop_threshold": None}

    def train(run):
        if as_callback:
            finder = LearningRateFinder(num_training_steps=5, max_lr=1e4, update_attr=False)
            fit(run, callbacks=[finder], max_epochs=2)  # in Lightning 2.4 the search uses up the first
        else:
            trainer = trainer_for(run)
            Tuner(trainer).lr_find(run.model, loader(), **search)
            assert run.watcher is None or not run.watcher.report().layers
            trainer.fit(run.model, loader())

    run = harness.assert_unchanged(train, Tunable)
    faulty = Run(Tunable, faulty=True)
    train(faulty)
    assert_init_fault(faulty.watcher)
    assert logged(run.log_dir).recorded_steps[0] == 0


def test_fast_dev_run_diagnoses_and_leaves_no_files(tmp_path):
    run = Run(Module, faulty=True)
    fit(run, fast_dev_run=True)
    assert_init_fault(run.watcher)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_second_fit_of_one_trainer_continues():
    run = Run(Module, faulty=True)
    trainer = fit(run, {"every": 1})
    trainer.fit_loop.max_epochs = 2
    trainer.fit(run.model, loader())
    assert logged(run.log_dir).recorded_steps == list(range(10))
    assert_init_fault(run.watcher)
    assert not run.watcher.report().ok


def test_callback_used_for_a_new_run_forgets_the_old():
    callback = InitWatchCallback()
    for faulty in (True, False):
        pl.Trainer(callbacks=[callback], max_epochs=1, **QUIET).fit(Run(Module, faulty=faulty).model, loader())
        (assert_init_fault if faulty else assert_silent)(callback)


def resumed_fit(*, faulty, first_watched=True):
    first = Run(Module, faulty=faulty, watched=first_watched)
    fit(first, {"every": 1}).save_checkpoint("last.ckpt")
    run = Run(Module, log_dir=first.log_dir)
    trainer = trainer_for(run, {"every": 1, "fix": True}, max_epochs=2)
    safely = {"weights_only": True} if "weights_only" in signature(trainer.fit).parameters else {}  # since 2.6
    trainer.fit(run.model, loader(), ckpt_path="last.ckpt", **safely)
    assert run.watcher.repair is None
    return run


def test_resume_continues_the_steps():
    run = resumed_fit(faulty=False)
    assert logged(run.log_dir).recorded_steps == list(range(10))
    assert_silent(run.watcher)


def test_resume_keeps_the_findings():
    run = resumed_fit(faulty=True)
    state = torch.load("last.ckpt", weights_only=True)["callbacks"]["InitWatchCallback"]
    assert (state["version"], state["findings"][0]["rule"]) == (2, "vanishing")
    assert_init_fault(run.watcher)
    assert not run.watcher.report().ok


def test_resumed_weights_are_not_judged_as_an_initialisation():
    run = resumed_fit(faulty=True, first_watched=False)
    assert run.watcher.report().step == 9
    assert [finding for finding in run.watcher.findings if finding.cause == "init"] == []


def test_checkpoint_of_the_first_step_holds_its_finding():
    run = Run(Module, faulty=True)
    fit(run, callbacks=[ModelCheckpoint(".", "first", every_n_train_steps=1)], enable_checkpointing=True, max_steps=1)
    assert len(torch.load("first.ckpt", weights_only=True)["callbacks"]["InitWatchCallback"]["findings"]) == 1


def test_state_from_a_newer_version_is_left_out(caplog):
    callback = InitWatchCallback()
    callback.load_state_dict({"version": 3, "findings": "something new"})
    assert callback.findings == []
    assert "newer initwatch" in caplog.text


class Faulty(Module):
    def __init__(self):
        super().__init__()
        self.load_state_dict(harness.initialised(Module, faulty=True).state_dict())

    def train_dataloader(self):
        return loader()


def test_lightning_cli(monkeypatch):
    Path("config.yaml").write_text(
        """
        trainer:
          max_epochs: 1
          accelerator: cpu
          enable_progress_bar: false
          callbacks:
            - class_path: initwatch.InitWatchCallback
              init_args: {every: 2, stop_on: warning, exclude: [dropout], log_dir: watched}
        """
    )
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", "--config", "config.yaml"])
    trainer = LightningCLI(Faulty, seed_everything_default=False).trainer
    (callback,) = [callback for callback in trainer.callbacks if isinstance(callback, InitWatchCallback)]
    assert_init_fault(callback)
    assert trainer.global_step == 1
    assert "dropout" not in logged("watched").layers


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_nothing_stays_attached_after_an_exception(error):
    class Raises(Module):
        def training_step(self, batch, batch_idx):
            if batch_idx == 2:
                raise error
            return super().training_step(batch, batch_idx)

    run = Run(Raises, faulty=True)
    trainer = trainer_for(run)
    with pytest.raises((error, SystemExit)):
        trainer.fit(run.model, loader())
    harness.assert_detached(run.model, *trainer.optimizers)
    assert_init_fault(run.watcher)
    assert logged(run.log_dir).findings == run.watcher.findings


class Compilable(Module):
    def log(self, *args, **kwargs):
        """The compiler fails on Lightning's own, watched or not."""


class ManualCompilable(Manual, Compilable):
    pass


def compiled_fit(run, callback_options=None):
    torch.compiler.reset()
    trainer_for(run, callback_options).fit(torch.compile(run.model, backend="eager"), loader())


def test_compiled_module():
    graphs = []

    def train(run):
        counters.clear()
        compiled_fit(run)
        graphs.append(counters["stats"]["unique_graphs"])

    assert assert_works(train, Compilable).watcher.report().replayed
    assert graphs == [1, 1, 1]


def test_fix_of_a_compiled_module():
    run = Run(Compilable, faulty=True)
    compiled_fit(run, {"fix": True})
    assert run.watcher.repair.changed
    assert_silent(run.watcher)


def test_compiled_manual_optimisation_is_refused():
    run = Run(ManualCompilable, faulty=True)
    compiled_fit(run, {"fix": True})
    report = run.watcher.report()
    assert not report.ok and run.watcher.repair is None
    assert ["optimises manually cannot be measured" in note for note in report.notes] == [True]


@pytest.mark.parametrize("build", [Module, Manual])
def test_compiled_children(build):
    def train(run):
        torch.compiler.reset()
        for block in run.model.blocks:
            block.compile(backend="eager")
        fit(run)

    assert assert_works(train, build).watcher.report().replayed


@pytest.mark.parametrize("variant", ["32-true", "bf16-mixed", "compiled"])
def test_fabric(variant):
    def train(run):
        fabric = Fabric(accelerator="cpu", precision=None if variant == "compiled" else variant)
        model = torch.compile(run.model, backend="aot_eager") if variant == "compiled" else run.model
        model, optimizer = fabric.setup(model, harness.sgd(model))
        with run.watch(model, optimizer):
            for data in run.batches():
                optimizer.zero_grad()
                fabric.backward(harness.loss_of(model, data))
                optimizer.step()

    mixed = harness.autocast_backward(torch.bfloat16)
    assert_works(train, backward=mixed if variant == "bf16-mixed" else harness.plain_backward)


def test_manual_accumulation_is_one_step_and_no_mistake():
    class Accumulates(Manual):
        def training_step(self, batch, batch_idx):
            self.manual_backward(Module.training_step(self, batch, batch_idx) / 2)
            if batch_idx % 2:
                for optimizer in self.optimizers():
                    optimizer.step()
                    optimizer.zero_grad()

    run = Run(Accumulates)
    trainer_for(run).fit(run.model, loader(range(12), micro_batches=2))
    assert_silent(run.watcher)
    assert run.watcher.report().layers


def test_optimizers_that_are_made_anew_in_each_epoch_are_followed():
    class Restarts(Module):
        def on_train_epoch_start(self):
            self.trainer.strategy.setup_optimizers(self.trainer)

    run = Run(Restarts)
    fit(run, max_epochs=3)
    assert_silent(run.watcher)
    assert run.watcher.report().step == 3 * harness.STEPS - 1


def test_a_resumed_fit_is_not_repaired_though_its_checkpoint_knows_no_callback():
    first = Run(Module, faulty=True, watched=False)
    fit(first, max_steps=1).save_checkpoint("early.ckpt")
    run = Run(Module, faulty=True)
    trainer_for(run, {"fix": True}, max_steps=3).fit(run.model, loader(), ckpt_path="early.ckpt")
    assert run.watcher.repair is None


def test_two_callbacks_keep_their_layers_and_their_states_apart():
    run, second = Run(Module), InitWatchCallback(include="head")
    fit(run, {"include": "stem"}, callbacks=[second]).save_checkpoint("both.ckpt")
    assert (list(run.watcher.report().layers), list(second.report().layers)) == (["stem"], ["head"])
    assert {"InitWatchCallback", "InitWatchCallback-2"} <= set(torch.load("both.ckpt", weights_only=True)["callbacks"])


def test_state_of_version_1_opens_whole():
    state = json.loads((Path(__file__).parent / "samples" / "callback_state_1.json").read_text())
    callback = InitWatchCallback()
    callback.load_state_dict(state)
    (stored,), (finding,) = state["findings"], callback.findings
    for key in ("rule", "cause", "severity", "step", "message", "evidence"):
        assert getattr(finding, key) == stored[key]
    assert list(finding.layers) == stored["layers"]
    assert [advice.code for advice in finding.advice] == [advice["code"] for advice in stored["advice"]]
    assert [own.rule for own in finding.consequences] == [own["rule"] for own in stored["consequences"]]
