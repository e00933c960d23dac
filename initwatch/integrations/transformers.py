"""The callback for transformers.Trainer."""

from __future__ import annotations

import os
from collections.abc import Container, Iterator
from importlib import import_module
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from initwatch.capture import compat, distributed
from initwatch.capture.model.unsupported import Unmeasurable
from initwatch.findings import Finding
from initwatch.integrations.base import WatchesTrainer
from initwatch.integrations.trackers import Send, Trackers, to_mlflow, to_wandb
from initwatch.logbook import DefaultDirectory, default_log_dir

STATE_KEY = "initwatch"
"""Not the class's name, under which the Trainer would replace the user's callback with a new one."""


class TransformersCallback(WatchesTrainer, TrainerCallback):
    """Watches `trainer.train()`, and writes beside the Trainer's own TensorBoard runs, in `output_dir/runs`.

    The options are those of `InitWatchCallback`.
    """

    _run_name = ""
    _saved: list[Finding] | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, optimizer, saved = kwargs["model"], kwargs["optimizer"], state.stateful_callbacks.get(STATE_KEY, {})
        self._detach()
        if saved:
            self._load_state(saved)
        runs = os.environ.get("TENSORBOARD_LOGGING_DIR") or os.path.join(args.output_dir, "runs")
        self._run_name, self._saved = saved.get("run") or os.path.basename(default_log_dir(runs, "initwatch_")), None
        destination = {"log_dir": DefaultDirectory(os.path.join(runs, self._run_name))}
        refusal = Unmeasurable("DeepSpeed") if args.deepspeed or getattr(args, "deepspeed_plugin", None) else None
        must_repair, is_in_train = False, compat.is_running(Trainer.train)

        def before_call(inputs: Any, keywords: Any) -> None:
            """Callbacks are neither shown the batch nor told of an exception, so both are learnt from the model."""
            nonlocal must_repair
            if is_in_train and not compat.is_running(Trainer.train):
                self._detach()
            elif must_repair:
                must_repair = False
                self._repair(model, lambda: model(*inputs, **keywords), optimizer)

        self._attach(model, optimizer, state.global_step, destination, refusal, before_call)
        self._trackers = Trackers(_senders(args.report_to) if state.is_world_process_zero else ())
        must_repair = self._wants_repair(state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._watcher is not None:
            self._watcher.begin_batch(state.global_step, is_in_last_step=state.global_step + 1 == state.max_steps)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        stop = self._end_step(state.global_step - 1)
        if (findings := self.findings) != self._saved:
            self._saved, state.stateful_callbacks[STATE_KEY] = findings, {**self._state(), "run": self._run_name}
        if self._stop_on is not None and distributed.is_distributed():
            votes = torch.tensor(float(stop), device=args.device)
            torch.distributed.all_reduce(votes)
            stop = bool(votes)
        control.should_training_stop |= stop

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._detach()


def _senders(report_to: Container[str]) -> Iterator[Send]:
    """The Trainer's own callbacks come before the user's, so they have started the runs."""
    if "wandb" in report_to and (run := import_module("wandb").run) is not None:
        yield to_wandb(run)
    if "mlflow" in report_to and (run := import_module("mlflow").active_run()) is not None:
        yield to_mlflow(import_module("mlflow").MlflowClient(), run.info.run_id)
