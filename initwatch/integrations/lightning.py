"""The callback for Lightning, under either of its package names."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.model.unsupported import Unmeasurable
from initwatch.capture.replay.sandbox import do_nothing
from initwatch.integrations.base import WatchesTrainer
from initwatch.integrations.spawn import Parcel, without_undo

# A Trainer takes a bare `callbacks=callback` only if that derives from its own package's class.
_PACKAGES = ["pytorch_lightning", *(["lightning.pytorch"] if find_spec("lightning") else [])]
_Callback: Any = type("Callback", tuple(import_module(package).Callback for package in _PACKAGES), {})
_TENSORBOARD_LOGGERS = tuple(import_module(f"{package}.loggers").TensorBoardLogger for package in _PACKAGES)


class _FirstLoss(BaseException):
    """Ends a manually optimised `training_step` at its first backward pass, before any update."""


class InitWatchCallback(WatchesTrainer, _Callback):
    """Watches a fit, and writes into the Trainer's TensorBoard directory.

    The options are those of `initwatch.watch`. `stop_on` ends the fit cleanly. `fix=True` repairs a bad initialisation
    on the first batch, before any update, and never in a resumed run.
    """

    _must_repair = False
    _compiled_step: Callable[..., Any] | None = None
    _step = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        step, destination = compat.lightning_step(trainer), self._destination or _destination(trainer)
        watcher = self._attach(pl_module, trainer.optimizers, step, destination, _refusal(trainer, pl_module))
        others = [logger for logger in trainer.loggers if not isinstance(logger, _TENSORBOARD_LOGGERS)]
        watcher.on_scalars = partial(_log_to, others)
        self._must_repair = self._wants_repair(step)
        if compat.is_compiled_function(pl_module.training_step):
            self._compiled_step = pl_module.training_step
            pl_module.training_step = watcher.track(pl_module.training_step)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._must_repair:
            self._must_repair = False
            self._repair(pl_module, partial(self._loss, trainer, pl_module, batch, batch_idx), trainer.optimizers)
        if self._watcher is not None:
            self._step = compat.lightning_step(trainer)
            self._watcher.recorder.seek(self._step)
            self._watcher.observe(batch=batch)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self._watcher is not None and self._watcher.recorder.step.recorded and pl_module.automatic_optimization:
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            scale = 1.0 if scaler is None else scaler.scale(torch.ones((), device=loss.device))
            self._watcher.observe(loss=loss.detach() * trainer.accumulate_grad_batches / scale)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        stop = self._end_step(self._step)
        if self._stop_on is not None and trainer.strategy.reduce_boolean_decision(stop, all=False):
            trainer.should_stop = True

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._detach()
        if self._compiled_step is not None:
            pl_module.training_step, self._compiled_step = self._compiled_step, None
        results = {"_findings": self._findings, "_report": self._report, "repair": without_undo(self.repair)}
        compat.send_to_launching_process(trainer, Parcel(self._address, results))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        return self._state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._load_state(state_dict)

    def _loss(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> Any:
        """Runs inside a trial pass, which puts the module's attributes back."""

        def stop(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            raise _FirstLoss(loss)

        vars(pl_module).update(manual_backward=stop, toggle_optimizer=do_nothing, untoggle_optimizer=do_nothing)
        training_step = self._compiled_step or pl_module.training_step
        takes_index = len(inspect.signature(training_step).parameters) > 1
        with trainer.precision_plugin.train_step_context():
            try:
                return training_step(batch, batch_idx) if takes_index else training_step(batch)
            except _FirstLoss as first:
                return first.args[0]


def _refusal(trainer: Any, pl_module: Any) -> Unmeasurable | None:
    if "DeepSpeed" in type(trainer.strategy).__name__:
        return Unmeasurable("DeepSpeed")
    if compat.is_compiled_function(pl_module.training_step) and not pl_module.automatic_optimization:
        # Running it again would step its optimizers.
        return Unmeasurable("a compiled training_step that optimises manually", "one that calls compiled networks can")
    return None


def _destination(trainer: Any) -> dict[str, Any]:
    if trainer.fast_dev_run:  # it promises to leave no files
        return {"log_dir": "memory://initwatch/fast_dev_run"}
    for logger in trainer.loggers:
        if isinstance(logger, _TENSORBOARD_LOGGERS):
            return {"writer": logger.experiment}
    own = f"{trainer.default_root_dir}/initwatch_logs/{time.strftime('%Y-%m-%d_%H-%M-%S')}"
    return {"log_dir": next(filter(None, (logger.log_dir for logger in trainer.loggers)), own)}


def _log_to(loggers: list[Any], scalars: dict[str, float], step: int) -> None:
    for logger in loggers:
        logger.log_metrics(dict(scalars), step=step)
