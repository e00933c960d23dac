"""Following the loss leaves the user's code between the model and the backward pass exactly as it was."""

import contextlib
import cProfile
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from nets import batch, bits, mlp, sgd
from torch import nn
from torch.overrides import BaseTorchFunctionMode
from torch.overrides import _get_current_function_mode_stack as modes

import initwatch
from initwatch.capture.trace import follower


def is_off():
    return not modes() and sys.getprofile() is None


def trained(loss_of, is_watched, steps=2):
    """The weights' bits after training with `loss_of(model, x, y)`, and the rules that fired."""
    torch.manual_seed(0)
    model = mlp(2)
    optimizer = sgd(model)
    with initwatch.watch(model, optimizer) if is_watched else contextlib.nullcontext() as watcher:
        for step in range(steps):
            loss_of(model, *batch(step)).backward()
            assert is_off()
            optimizer.step()
            optimizer.zero_grad()
    assert not is_watched or watcher.report().notes == ()
    return bits(model), [finding.rule for finding in watcher.findings] if is_watched else None


def assert_unchanged(loss_of, rules):
    assert trained(loss_of, True) == (trained(loss_of, False)[0], rules)


@contextlib.contextmanager
def default_device():
    torch.set_default_device("cpu")
    yield
    torch.set_default_device(None)


def mistaken(out, y):
    return F.cross_entropy(out.softmax(1), y)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_unwatched_teacher_keeps_its_fused_kernels_and_the_loss_after_it_is_seen():
    teacher = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    padding = torch.arange(8) >= torch.tensor([[8], [5], [6], [3]])

    def loss_of(model, x, y):
        out = model(x)
        with torch.no_grad():
            target = teacher(x.view(4, 8, 16), src_key_padding_mask=padding)
        assert not target[padding].any()  # only the fused path leaves zeros there
        return mistaken(out, y) + F.mse_loss(out, target.flatten(0, 1)[:, :5])

    assert_unchanged(loss_of, ["loss-input"])


def test_a_compiled_loss_is_compiled_once_and_without_the_mode():
    seen = []

    def backend(graph, _):
        seen.append(len(graph.graph.nodes))
        return graph.forward

    for is_watched in (False, True):
        torch.compiler.reset()
        loss = torch.compile(lambda out, y: F.cross_entropy(out * 2, y), backend=backend, fullgraph=True)
        trained(lambda model, x, y, loss=loss: loss(model(x), y), is_watched)
    assert len(seen) == 2 and seen[0] == seen[1]


@pytest.mark.parametrize("context", [BaseTorchFunctionMode, lambda: torch.device("cpu"), default_device])
@pytest.mark.parametrize("around", ["model", "loss"])
def test_the_users_own_modes_come_off_when_they_say(context, around):
    def loss_of(model, x, y):
        with context() if around == "model" else contextlib.nullcontext():
            out = model(x)
        with context() if around == "loss" else contextlib.nullcontext():
            loss = mistaken(out, y)
        assert all(isinstance(mode, follower.LossFollower) for mode in modes())
        return loss

    assert_unchanged(loss_of, ["loss-input"])


def test_the_users_code_runs_once():
    calls = []

    class Counted(torch.autograd.Function):
        forward = staticmethod(lambda _, x: calls.append("forward") or x.clone())
        backward = staticmethod(lambda _, gradient: calls.append("backward") or gradient)

    trained(lambda model, x, y: F.cross_entropy(Counted.apply(model(x)), y), True, steps=1)
    assert calls == ["forward", "backward"]


def test_a_gradient_penalty_does_not_end_it():
    def loss_of(model, x, y):
        out = model(x.requires_grad_())
        [slope] = torch.autograd.grad(out.sum(), x, create_graph=True)
        return mistaken(out, y) + slope.square().mean()

    assert_unchanged(loss_of, ["loss-input"])


def test_it_comes_off_after_an_exception():
    model = mlp(2)
    with pytest.raises(ValueError, match="batch_size"), initwatch.watch(model, sgd(model)):
        F.cross_entropy(model(batch()[0]), batch()[1][:3])
    assert is_off()


def test_it_comes_off_when_no_backward_pass_comes(monkeypatch):
    monkeypatch.setattr(follower, "MOST_EVENTS", 2000)
    model = mlp(2)
    with initwatch.watch(model, sgd(model)):
        out = model(batch()[0])
        assert not is_off()
        for _ in range(50):
            out = F.relu(out)
        assert is_off()


def test_another_thread_can_close_the_watcher():
    model = mlp(2)
    watcher = initwatch.watch(model, sgd(model))
    out = model(batch()[0])
    closer = threading.Thread(target=watcher.close)
    closer.start()
    closer.join()
    assert is_off() and out.requires_grad


def test_a_profiler_keeps_its_place():
    model, profiler = mlp(2), cProfile.Profile()
    with initwatch.watch(model, optimizer := sgd(model)) as watcher, profiler:
        F.nll_loss(model(batch()[0]).log_softmax(1), batch()[1]).backward()
        optimizer.step()
    assert any("nll_loss" in str(entry.code) for entry in profiler.getstats())
    assert is_off() and watcher.report().ok


@pytest.mark.parametrize(
    "odd",
    [
        lambda out: torch.vmap(torch.softmax, in_dims=(0, None))(out, 0).log(),
        lambda out: torch.nested.as_nested_tensor(list(out.split([12, 20])), layout=torch.jagged).relu().values(),
        lambda out: torch.sparse.mm(torch.eye(32).to_sparse(), out),
        lambda out: torch.fft.ifft(torch.fft.fft(out) * torch.ones(5, dtype=torch.cfloat)).real,
        lambda out: torch.cat([out, out[:0].softmax(1) - torch.ones(0, 5)]),
        lambda out: out + torch.inference_mode()(lambda: out.detach().T.T.mean(0) * 2)().clone(),
    ],
    ids=["vmap", "nested", "sparse", "complex", "empty", "inference"],
)
@pytest.mark.parametrize("is_inside", [False, True])
def test_unusual_tensors(odd, is_inside):
    def loss_of(model, x, y):
        if not is_inside:
            return F.cross_entropy(odd(model(x)), y)
        with model[-1].register_forward_hook(lambda _, __, out: odd(out)):
            return F.cross_entropy(model(x), y)

    assert_unchanged(loss_of, [])


@pytest.mark.filterwarnings("ignore")
def test_the_loss_in_a_lightning_module_is_followed():
    import pytorch_lightning as pl

    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp(2)

        def training_step(self, data, _):
            loss = F.nll_loss(self.net(data[0]), data[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return sgd(self)

    callback = initwatch.InitWatchCallback()
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    pl.Trainer(max_epochs=1, callbacks=[callback], **options).fit(Task(), map(batch, range(3)))
    [finding] = callback.findings
    assert finding.rule == "loss-input" and "F.nll_loss" in finding.source_line
    assert is_off()
