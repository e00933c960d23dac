"""The callback for Lightning, under either of its package names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from initwatch.capture import compat
from initwatch.capture.model.unsupported import Unmeasurable, deepspeed
from initwatch.capture.replay.copier import do_nothing
from initwatch.capture.replay.sandbox import Snapshot
from initwatch.integrations.base import WatchesTrainer
from initwatch.integrations.spawn import Parcel, without_undo
from initwatch.integrations.trackers import Send, Trackers, to_mlflow, to_wandb
from initwatch.logbook import DefaultDirectory, default_log_dir

# A Trainer takes a bare `callbacks=callback` only if that derives from its own package's class.
_PACKAGES = ["pytorch_lightning", *(["lightning.pytorch"] if find_spec("lightning") else [])]
_Callback: Any = type("Callback", tuple(import_module(package).Callback for package in _PACKAGES), {})
_TENSORBOARD_LOGGERS, _WANDB_LOGGERS, _MLFLOW_LOGGERS = (
    tuple(getattr(import_module(f"{package}.loggers"), name) for package in _PACKAGES)
    for name in ("TensorBoardLogger", "WandbLogger", "MLFlowLogger")
)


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
    _position: int | None = None
    """Among the Trainer's callbacks of this class."""

    @property
    def state_key(self) -> str:
        """A Trainer asks that the keys differ before it says which callbacks it has."""
        if self._position is None:
            return f"InitWatchCallback@{id(self)}"
        return f"InitWatchCallback{f'-{self._position + 1}' * bool(self._position)}"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._position = [callback for callback in trainer.callbacks if isinstance(callback, InitWatchCallback)].index(
            self
        )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # A checkpoint that is saved in the first step has updated weights, though the loggers' count is still 0.
        step = max(compat.lightning_step(trainer), min(trainer.global_step, 1))
        others = [logger for logger in trainer.loggers if not isinstance(logger, _TENSORBOARD_LOGGERS)]
        destination = self._destination or _destination(trainer, self.state_key if self._position else None)
        refusal, pass_on = _refusal(trainer, pl_module), partial(_log_to, others)
        watcher = self._attach(pl_module, trainer.optimizers, step, destination, refusal, pass_on_scalars=pass_on)
        self._trackers = Trackers(_senders(others) if trainer.is_global_zero else ())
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
            self._watcher.begin_batch(self._step, is_in_last_step=_is_in_last_step(trainer, batch_idx))
            self._watcher.observe(batch=batch)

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
        """Runs in a sandbox, where the module's attributes are copies."""

        def stop(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            raise _FirstLoss(loss)

        vars(pl_module).update(manual_backward=stop, toggle_optimizer=do_nothing, untoggle_optimizer=do_nothing)
        batch = Snapshot(batch).value
        training_step = self._compiled_step or pl_module.training_step
        takes_index = len(inspect.signature(training_step).parameters) > 1
        with trainer.precision_plugin.train_step_context():
            try:
                return training_step(batch, batch_idx) if takes_index else training_step(batch)
            except _FirstLoss as first:
                return first.args[0]


def _is_in_last_step(trainer: Any, batch_idx: int) -> bool:
    accumulated = trainer.accumulate_grad_batches
    ends_epoch = batch_idx - batch_idx % accumulated + accumulated >= trainer.num_training_batches
    ends_steps = 0 < trainer.max_steps <= trainer.global_step + len(trainer.optimizers)
    return bool(ends_steps or (ends_epoch and trainer.current_epoch + 1 == trainer.max_epochs))


def _refusal(trainer: Any, pl_module: Any) -> Unmeasurable | None:
    if refusal := deepspeed(trainer.strategy):
        return refusal
    if compat.is_compiled_function(pl_module.training_step) and not pl_module.automatic_optimization:
        # Running it again would step its optimizers.
        return Unmeasurable("a compiled training_step that optimises manually", "one that calls compiled networks can")
    return None


def _destination(trainer: Any, subfolder: str | None) -> dict[str, Any]:
    """A directory holds one watcher's run, so a second callback gets a `subfolder`."""
    if trainer.fast_dev_run:  # it promises to leave no files
        return {"log_dir": default_log_dir("memory://initwatch")}
    loggers = sorted(trainer.loggers, key=lambda logger: not isinstance(logger, _TENSORBOARD_LOGGERS))
    if loggers and isinstance(loggers[0], _TENSORBOARD_LOGGERS) and subfolder is None:
        return {"writer": loggers[0].experiment}
    directory = next(filter(None, (logger.log_dir for logger in loggers)), None)
    if directory is None:
        return {"log_dir": default_log_dir(f"{trainer.default_root_dir}/initwatch_logs")}
    return {"log_dir": DefaultDirectory(directory if subfolder is None else f"{directory}/{subfolder}")}


def _senders(loggers: list[Any]) -> Iterator[Send]:
    for logger in loggers:
        if isinstance(logger, _WANDB_LOGGERS):
            yield to_wandb(logger.experiment)
        elif isinstance(logger, _MLFLOW_LOGGERS):
            yield to_mlflow(logger.experiment, logger.run_id)


def _log_to(loggers: list[Any], scalars: dict[str, float], step: int) -> None:
    for logger in loggers:
        logger.log_metrics(dict(scalars), step=step)
