"""The cost of everything else that users call: imports, attaching, both callbacks and a distributed run."""

from __future__ import annotations

import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.speed import monitors
from benchmarks.speed.lockstep import Lap, alone, lockstep, silence
from benchmarks.speed.overhead import DEFAULT_STEPS, ROUND_STEPS, against_default_budget
from benchmarks.speed.results import Options, Result
from benchmarks.speed.workloads import WORKLOADS, Training, tower


def _import_seconds(statement: str, already: str = "") -> float:
    script = f"import time\n{already}\nstart = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"
    return min(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(2))


class _PacedSamples(IterableDataset):
    """The samples of a run. A Trainer owns the loop, so laps end when it asks for data."""

    def __init__(self, training: Training, lap: Lap) -> None:
        self.training, self.lap = training, lap

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        for step, (inputs, labels) in enumerate(islice(self.training.batches, DEFAULT_STEPS)):
            if step % ROUND_STEPS == 0:
                self.lap()
            # One whole batch stands for a sample, so that collating adds nothing to the baseline.
            yield {"inputs": inputs, "labels": labels}


def _lightning(watched: bool, lap: Lap) -> None:
    import pytorch_lightning as pl

    from initwatch import InitWatchCallback

    training = Training(WORKLOADS["mlp"])

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = training.model

        def training_step(self, batch: dict[str, Tensor]) -> Tensor:
            return training.loss((batch["inputs"], batch["labels"]))

        def configure_optimizers(self) -> object:
            return training.optimizer

    with tempfile.TemporaryDirectory() as logs:
        lap()
        callbacks = [InitWatchCallback()] if watched else []
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
        trainer = pl.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=logs, callbacks=[*callbacks], **quiet)
        trainer.fit(Module(), DataLoader(_PacedSamples(training, lap), batch_size=None))
        lap()
    for callback in callbacks:
        monitors.require_watched_to_the_end(callback.report(), DEFAULT_STEPS)


def _transformers(watched: bool, lap: Lap) -> None:
    from transformers import Trainer, TrainingArguments

    from initwatch import TransformersCallback

    training = Training(WORKLOADS["mlp"])

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = training.model

        def forward(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
            return {"loss": training.loss((inputs[0], labels[0]))}

    with tempfile.TemporaryDirectory() as logs:
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        arguments = TrainingArguments(
            logs, per_device_train_batch_size=1, max_steps=DEFAULT_STEPS, use_cpu=True, **quiet
        )
        lap()
        callbacks = [TransformersCallback(log_dir=logs)] if watched else []
        Trainer(Model(), arguments, train_dataset=_PacedSamples(training, lap), callbacks=[*callbacks]).train()
        lap()
    for callback in callbacks:
        monitors.require_watched_to_the_end(callback.report(), DEFAULT_STEPS)


def _rank(rank: int, watched: bool, folder: str, lap: Lap | None = None) -> None:
    def end_lap() -> None:
        if lap:
            lap()
        # The other rank must not work ahead while this one waits for its turn.
        dist.barrier()

    silence()
    torch.set_num_threads(1)  # as torchrun does
    monitors.import_watch()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=Path(folder, "rendezvous").as_uri(), rank=rank, world_size=2)
    training = Training(WORKLOADS["mlp"])
    training.model = nn.parallel.DistributedDataParallel(training.model)
    end_lap()
    with (monitors.watched if watched else monitors.unwatched)(training, folder) as step:
        for index in range(DEFAULT_STEPS):
            if index % ROUND_STEPS == 0:
                end_lap()
            step()
    end_lap()
    dist.destroy_process_group()


def _distributed(watched: bool, lap: Lap) -> None:
    with tempfile.TemporaryDirectory() as folder:
        other = multiprocessing.get_context("fork").Process(target=_rank, args=(1, watched, folder), daemon=True)
        other.start()
        _rank(0, watched, folder, lap)
        other.join()


def interfaces(_options: Options) -> Iterator[Result]:
    """on the CPU; the runs are 400 steps of the MLP at default settings, and 1% + 0.25 s is allowed"""
    yield Result("import initwatch", f"{_import_seconds('import initwatch'):.3f} s")
    seconds = _import_seconds("from initwatch import watch", already="import torch")
    yield Result("from initwatch import watch, after import torch", f"{seconds:.3f} s")
    for count in (20, 2000):
        attach, step, close = alone(partial(monitors.train, tower(count), monitors.watched, [1])).laps
        yield Result(f"{count} layers: attaching, first step, closing", f"{attach:.3f} s, {step:.3f} s, {close:.3f} s")
    runs = {
        "Lightning callback": _lightning,
        "transformers callback": _transformers,
        "two gloo processes": _distributed,
    }
    for name, job in runs.items():
        twins = {"unwatched": partial(job, False), "watched": partial(job, True)}
        yield against_default_budget(name, lockstep(twins, one_core=job is not _distributed))
