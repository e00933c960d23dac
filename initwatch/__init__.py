"""Tells you in the first step why a PyTorch model will not train, and repairs its initialisation."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from initwatch.findings import Advice, Finding
from initwatch.records import LayerStats, StepRecord
from initwatch.repair.result import Repair
from initwatch.report import Report
from initwatch.scaling.result import Scaling

if TYPE_CHECKING:
    from initwatch.integrations.lightning import InitWatchCallback as InitWatchCallback
    from initwatch.integrations.transformers import TransformersCallback as TransformersCallback
    from initwatch.preflight import check as check
    from initwatch.repair.initialize import initialize as initialize
    from initwatch.repair.search import fix as fix
    from initwatch.rules.options import Rules as Rules
    from initwatch.scaling.check import check_scaling as check_scaling
    from initwatch.tensorboard.reader import read as read
    from initwatch.tensorboard.run import Run as Run
    from initwatch.watcher import TrainingStopped as TrainingStopped
    from initwatch.watcher import Watcher as Watcher
    from initwatch.watcher import watch as watch

# TensorBoard imports this package to find the plugin, so whatever needs torch loads on first use.
_LAZY = {
    "InitWatchCallback": "integrations.lightning",
    "TransformersCallback": "integrations.transformers",
    "check": "preflight",
    "check_scaling": "scaling.check",
    "fix": "repair.search",
    "initialize": "repair.initialize",
    "read": "tensorboard.reader",
    "Run": "tensorboard.run",
    "Rules": "rules.options",
    "TrainingStopped": "watcher",
    "Watcher": "watcher",
    "watch": "watcher",
}

__all__ = ["Advice", "Finding", "LayerStats", "Repair", "Report", "Scaling", "StepRecord"]
__all__ += [name for name in _LAZY if name != "TransformersCallback"]  # `import *` must not need transformers


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'initwatch' has no attribute {name!r}")
    return getattr(import_module(f"initwatch.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
