"""Each way of monitoring a run, as a context manager that yields the function for one training step."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from benchmarks.speed.lockstep import Lap
from benchmarks.speed.workloads import Training, Workload

if TYPE_CHECKING:
    from initwatch import Report

Step = Callable[[], None]
Monitor = Callable[[Training, str], AbstractContextManager[Step]]


def is_recorded(step: int, compiled: bool = False) -> bool:
    """initwatch's documented default schedule."""
    return step in (0, 1, 2, 4, 8, 16, 32) or step % (50 if step <= (500 if compiled else 5000) else 500) == 0


def require_watched_to_the_end(report: Report, steps: int, compiled: bool = False) -> None:
    """initwatch detaches itself after an internal fault, which would make it look cheap."""
    due = next(step for step in reversed(range(steps)) if is_recorded(step, compiled))
    if not report.layers or report.step < due:
        raise RuntimeError(f"initwatch stopped recording before step {due}")


@contextmanager
def unwatched(training: Training, _logs: str) -> Iterator[Step]:
    yield training.step


@contextmanager
def watched(training: Training, logs: str, every: int | None = None) -> Iterator[Step]:
    import initwatch

    steps = count()

    def step() -> None:
        training.step()
        next(steps)

    with initwatch.watch(training.model, training.optimizer, log_dir=logs, every=every) as watcher:
        yield step
    require_watched_to_the_end(watcher.report(), next(steps), training.is_compiled)
    if training.workload.has_alarm and watcher.report().ok:
        raise RuntimeError("the alarm that was to be timed is not active")


watched_every_step = partial(watched, every=1)


def watched_in_detail(training: Training, logs: str) -> AbstractContextManager[Step]:
    """Every step is a detailed one, as the recorded steps of default settings are. No option asks for that."""
    from initwatch.capture.loop.schedule import Schedule

    Schedule.is_detailed = lambda *_: True
    return watched_every_step(training, logs)


@contextmanager
def floor(training: Training, _logs: str) -> Iterator[Step]:
    """The least that a monitor can do: one dot product per output, output gradient and weight gradient."""

    def measure(tensor: Tensor) -> None:
        flat = tensor.detach().reshape(-1)
        torch.dot(flat, flat)

    def on_output(_module: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            measure(output)
            output.register_hook(measure)

    for module in training.model.modules():
        if not any(True for _ in module.children()):
            module.register_forward_hook(on_output)
    weights = [parameter for name, parameter in training.model.named_parameters() if name.endswith("weight")]
    yield lambda: training.step(lambda: [measure(weight.grad) for weight in weights])


@contextmanager
def module_monitor(training: Training, logs: str, writes: bool = False) -> Iterator[Step]:
    """Output mean and std, and weight and gradient norms."""
    from torch.utils.tensorboard import SummaryWriter
    from torch_module_monitor import ModuleMonitor

    monitor = ModuleMonitor(monitor_step_fn=lambda _: True)
    monitor.set_module(training.model)
    monitor.add_activation_metric("mean", torch.mean)
    monitor.add_activation_metric("std", torch.std)
    monitor.add_parameter_metric("norm", torch.linalg.vector_norm)
    monitor.add_gradient_metric("norm", torch.linalg.vector_norm)
    steps = count()

    def step() -> None:
        index = next(steps)
        monitor.begin_step(index)
        training.step(monitor.monitor_gradients)
        monitor.monitor_parameters()
        monitor.end_step()
        if writes:
            for tag, value in monitor.get_step_metrics().items():
                writer.add_scalar(tag, value, index)

    with SummaryWriter(logs) as writer:
        yield step


@contextmanager
def monitorch(training: Training, logs: str) -> Iterator[Step]:
    """Its lenses on outputs, output gradients and weight gradients, with their default settings."""
    from monitorch import lens
    from monitorch.inspector import PyTorchInspector
    from monitorch.visualizer import TensorBoardVisualizer

    lenses = [lens.OutputNorm, lens.OutputActivation, lens.OutputGradientGeometry, lens.ParameterGradientGeometry]
    visualizer = TensorBoardVisualizer(logs)
    inspector = PyTorchInspector([make() for make in lenses], visualizer=visualizer, module=training.model)

    def step() -> None:
        training.step()
        inspector.tick_epoch()

    with visualizer.writer:
        yield step


def import_watch() -> None:
    """Imports are timed on their own, so they are done before the clock starts."""
    from initwatch import watch  # noqa: F401


def train(
    workload: Workload, monitor: Monitor, rounds: list[int], lap: Lap, device: str = "cpu", compiled: bool = False
) -> int:
    """A job whose laps are attaching, each round of so many steps, and closing. Returns the bytes logged."""
    training = Training(workload, device, compiled)
    if monitor is watched:
        import_watch()
    with tempfile.TemporaryDirectory() as logs:
        lap()
        with monitor(training, logs) as step:
            lap()
            for steps in rounds:
                for _ in range(steps):
                    step()
                lap()
        lap()
        return sum(path.stat().st_size for path in Path(logs).rglob("*") if path.is_file())
