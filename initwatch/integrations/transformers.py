"""The callback for transformers.Trainer."""

from __future__ import annotations

import os
import time
from typing import Any

import torch
from transformers import TrainerCallback

from initwatch.capture import ranks
from initwatch.capture.calls import copied
from initwatch.integrations.base import WatchesTrainer


class TransformersCallback(WatchesTrainer, TrainerCallback):
    """Watches `trainer.train()`, and writes beside the Trainer's own TensorBoard runs, in `output_dir/runs`.

    The options are those of `InitWatchCallback`.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, optimizer = kwargs["model"], kwargs["optimizer"]
        runs = os.environ.get("TENSORBOARD_LOGGING_DIR") or os.path.join(args.output_dir, "runs")
        destination = {"log_dir": os.path.join(runs, time.strftime("initwatch_%Y-%m-%d_%H-%M-%S"))}
        watcher = self._attach(model, None if args.deepspeed else optimizer, state.global_step, destination)
        if args.deepspeed:
            watcher.refuse("DeepSpeed")

        def repair(inputs: Any, keywords: Any) -> None:
            """Callbacks are not shown the batch, so this takes it from the first call of the model."""

            def run() -> Any:
                own_inputs, own_keywords = copied((inputs, keywords))
                return model(*own_inputs, **own_keywords)

            self._repair(model, run, optimizer)

        if self._fix and not state.global_step:
            watcher.recorder.passes.before_next_call = repair

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._watcher is not None:
            self._watcher.recorder.seek(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        stop = self._end_step(state.global_step - 1)
        if self._stop_on is not None and ranks.is_distributed():
            votes = torch.tensor(float(stop), device=args.device)
            torch.distributed.all_reduce(votes)
            stop = bool(votes)
        control.should_training_stop |= stop

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._detach()
