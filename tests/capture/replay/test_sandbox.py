"""A second run touches no original, whatever the model does with its state."""

import contextlib
import copy
import dataclasses
import itertools
import queue
import random
import tempfile
import threading
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import Net, batch, he, loss_of, mlp, sgd, watched
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.tensorboard import SummaryWriter

import initwatch


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


CONTAINERS = {
    "list": (lambda x: [0, x], lambda c: c[1]),
    "tuple": (lambda x: (x,), lambda c: c[0]),
    "dict": (lambda x: {"key": x}, lambda c: c["key"]),
    "deque": (lambda x: deque([x]), lambda c: c[0]),
    "object": (lambda x: SimpleNamespace(value=x), lambda c: c.value),
    "slots": (Slotted, lambda c: c.value),
    "closure": (lambda x: lambda: x, lambda c: c()),
    "module": (lambda x: Net(None, value=x), lambda c: c.value),
}
# How to make a piece of state, how a forward pass changes it and gets a number, and how to read it.
STATES = {
    "tensor": (lambda: torch.zeros(3), lambda s: s.add_(0.01)[0].item(), torch.Tensor.tolist),
    "large tensor": (lambda: torch.zeros(1 << 19), lambda s: s.add_(0.01)[0].item(), lambda s: s[::9999].tolist()),
    "array": (lambda: np.zeros(3), lambda s: np.add(s, 0.01, out=s)[0], np.ndarray.tolist),
    "list": (list, lambda s: s.append(1) or len(s) / 100, len),
    "set": (set, lambda s: s.add(len(s)) or len(s) / 100, len),
    "numpy generator": (lambda: np.random.default_rng(0), lambda s: s.random(), lambda s: s.bit_generator.state),
    "torch generator": (
        torch.Generator,
        lambda s: torch.rand((), generator=s).item(),
        lambda s: s.get_state().tolist(),
    ),
    "python generator": (lambda: random.Random(0), random.Random.random, random.Random.getstate),
    "iterator": (lambda: iter(range(999)), lambda s: next(s) / 100, lambda s: s.__length_hint__()),
}
HABITS = {
    "none": lambda m, x: None,
    "writes a weight": lambda m, x: m.body[0].weight.data.mul_(0.99),
    "writes its input": lambda m, x: x.mul_(0.5),
    "adds a hook": lambda m, x: m.body[0].register_forward_hook(lambda *_: None),
    "rebinds": lambda m, x: setattr(m, "calls", m.calls + 1),
    "registers a buffer": lambda m, x: m.register_buffer(f"made{len(m._buffers)}", torch.ones(1)),
    "changes mode": lambda m, x: m.body.train(not m.body.training),
    "draws": lambda m, x: (torch.rand(1), random.random(), np.random.rand()),
}
recipes = st.tuples(
    st.lists(
        st.tuples(st.sampled_from(list(STATES)), st.lists(st.sampled_from(list(CONTAINERS)), max_size=3)), max_size=3
    ),
    st.lists(st.sampled_from(list(HABITS)), max_size=3),
)


def pieces(model, states):
    for (kind, path), piece in zip(states, model.pieces, strict=True):
        for container in reversed(path):
            piece = CONTAINERS[container][1](piece)
        yield STATES[kind], piece


def stateful(states, habits):
    @torch.compiler.disable
    def meddle(m, x):
        for habit in habits:
            HABITS[habit](m, x)
        return sum(float(change(piece)) for (_, change, _), piece in pieces(m, states))

    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    held = []
    for kind, path in states:
        held.append(STATES[kind][0]())
        for container in path:
            held[-1] = CONTAINERS[container][0](held[-1])
    return Net(lambda m, x: m.body(x + meddle(m, x)), body=mlp(2, draw=he), pieces=held, calls=0)


def everything(model, states, inputs):
    return (
        {name: tensor.tolist() for name, tensor in model.state_dict().items()},
        [read(piece) for (_, _, read), piece in pieces(model, states)],
        [x.tolist() for x in inputs],
        (model.calls, model.body.training, len(model.body[0]._forward_hooks)),
        (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
        ),
    )


@given(recipes, st.booleans())
def test_check_changes_no_state(recipe, as_function):
    model, (x, y) = stateful(*recipe), batch()
    before = everything(model, recipe[0], [x])
    assert initwatch.check(model, (lambda: loss_of(model, (x, y))) if as_function else x).layers
    assert everything(model, recipe[0], [x]) == before


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@settings(max_examples=8)
@given(recipe=recipes, nan_step=st.sampled_from([None, 3]))
def test_watching_changes_no_state(compiled, recipe, nan_step):
    ends = []
    for is_watched in (False, True):
        torch.compiler.reset()
        model, data = stateful(*recipe), [batch(step) for step in range(5)]
        call, optimizer = torch.compile(model, backend="eager") if compiled else model, sgd(model)
        with initwatch.watch(call, optimizer) if is_watched else contextlib.nullcontext() as watcher:
            for step, pair in enumerate(data):
                optimizer.zero_grad()
                (loss_of(call, pair) + (torch.nan if step == nan_step else 0)).backward()
                optimizer.step()
        ends.append(everything(model, recipe[0], [x for x, _ in data]))
    assert ends[0] == ends[1]
    assert watcher.report().notes == () and watcher.report().replayed == compiled


def test_a_compiled_step_is_measured_from_the_state_before_it():
    def build():
        return stateful([("tensor", ["list"])], ["writes a weight", "writes its input"])

    eager = watched(build(), 5).report().layers
    model = build()
    compiled = watched(torch.compile(model, backend="eager"), 5).report().layers
    assert compiled["body.0"].activation_std == pytest.approx(eager["body.0"].activation_std, rel=1e-5)


def test_a_run_that_goes_well_is_never_run_twice(capsys):
    model = Net(lambda m, x: print("call") or m.body(x), body=mlp(3, draw=he))
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", 2.0**24)
    with initwatch.watch(model, optimizer) as watcher:
        for step in range(60):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, batch(step))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert watcher.steps_seen < 60 and watcher.report().ok
    assert capsys.readouterr().out.count("call") == 60


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda: (n for n in itertools.count()), next),
        (lambda: open("notes.txt", "w"), lambda file: file.write("twice")),  # noqa: SIM115
        (lambda: queue.Queue(1), lambda waiting: waiting.put(1)),
    ],
    ids=["generator", "file", "queue"],
)
def test_what_cannot_be_copied_is_not_run_and_the_report_says_so(make, use):
    model = Net(lambda m, x: m.body(x), body=mlp(2), thing=make())
    assert initwatch.check(model, batch()[0]).ok
    model.function = lambda m, x: (use(m.thing), m.body(x))[1]
    report = initwatch.check(model, batch()[0])
    assert not report.ok and "cannot be copied" in report.notes[0]
    assert not initwatch.fix(model, batch()[0]).changed
    assert use(model.thing) in (0, 5, None)


def test_locks_writers_and_things_with_destructors():
    def forward(m, x):
        with m.lock:
            m.writer.add_scalar("twice", 1.0)
            return m.body(x)

    folder = tempfile.TemporaryDirectory()
    model = Net(forward, body=mlp(2), lock=threading.Lock(), writer=SummaryWriter("own"), folder=folder)
    assert initwatch.check(model, batch()[0]).ok
    model.writer.close()
    assert Path(folder.name).exists() and b"twice" not in next(Path("own").iterdir()).read_bytes()


def test_modules_and_graphs_outside_the_model_are_left_alone():
    model, (x, y) = mlp(2), batch()
    teacher, prompt = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 5)), nn.Parameter(torch.ones(16))
    prompt.register_post_accumulate_grad_hook(lambda p: setattr(p, "data", 0 * p.data))
    before, features = copy.deepcopy(teacher.state_dict()), (x * prompt).tanh()
    assert initwatch.check(model, lambda: (model(features) - teacher(x)).square().mean()).layers
    torch.testing.assert_close(teacher.state_dict(), before, rtol=0, atol=0)
    assert prompt.all() and prompt.grad is None and teacher[1].weight.grad is None
    loss_of(model, (features, y)).backward()


def test_a_batch_that_the_model_fills_in():
    def forward(m, given):
        given["scores"] = m.body(given["x"].div_(2))

    model, given = Net(forward, body=mlp(2)), {"x": batch()[0]}
    assert initwatch.check(model, lambda: model(given) or given["scores"].square().mean()).ok
    assert list(given) == ["x"] and given["x"].equal(batch()[0])


def test_memory_that_numpy_shares_stays_shared():
    model = nn.Sequential(nn.Linear(16, 1 << 15))
    view = model[0].weight.detach().numpy()
    watched(torch.compile(model, backend="eager"), 2)
    assert np.array_equal(view, model[0].weight.detach().numpy())


def test_views_attributes_and_caches_of_parameters():
    model = Net(lambda m, x: m.body(x) * m.body[0].bias.factor * m.row[0], body=mlp(2), table=torch.zeros(2, 1))
    model.row, model.body[0].bias.factor = model.table[1], 2.0
    model.register_forward_pre_hook(lambda m, _: m.table.__setitem__(..., 1.0))
    parametrizations.weight_norm(model.body[2])
    with parametrize.cached():
        assert initwatch.check(model, batch()[0]).layers["body.0"].grad_norm > 0
        loss_of(model).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_part_keeps_its_statistics():
    model = nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))), *mlp(2))
    before = copy.deepcopy(model.state_dict())
    assert initwatch.check(model, batch()[0]).ok
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
