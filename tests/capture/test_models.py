"""Models as people really write them."""

import gc
import weakref
from dataclasses import dataclass

import pytest
import torch
from nets import Apply, Net, alarms, assert_matches, batch, bits, he, loss_of, mlp, reference, sgd, train, watched
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.nn.utils.rnn import pack_padded_sequence

import initwatch


@dataclass
class Output:
    note: str
    value: torch.Tensor


def rows(x):
    return x.view(len(x), 4, 4)


def tied():
    net = Net(lambda m, x: m.head(m.b(m.a(x).tanh())), a=nn.Linear(16, 16), b=nn.Linear(16, 16), head=nn.Linear(16, 5))
    net.b.weight = net.a.weight
    return net


def packed(m, x):
    sequences = pack_padded_sequence(rows(x), [4] * (len(x) - 1) + [2], batch_first=True)
    return m.head(m.rnn(sequences)[1][0][-1])


def in_place_residual(m, x):
    x = m.a(x)
    out = m.b(x.clone())
    out += x
    return m.head(m.relu(out))


MODELS = {
    "in place after a view": lambda: nn.Sequential(
        Apply(rows), nn.Linear(4, 8), nn.ReLU(True), nn.Linear(8, 8), nn.Flatten(), nn.ReLU(True), nn.Linear(32, 5)
    ),
    "in-place residual": lambda: Net(
        in_place_residual, a=nn.Linear(16, 8), b=nn.Linear(8, 8), relu=nn.ReLU(True), head=nn.Linear(8, 5)
    ),
    "called many times": lambda: Net(
        lambda m, x: m.head(m.act(m.a(m.act(m.a(m.act(m.a(x))))))),
        a=nn.Linear(16, 16),
        act=nn.Tanh(),
        head=nn.Linear(16, 5),
    ),
    "tied": tied,
    "operands passed by name": lambda: Net(
        lambda m, x: m.head(torch.pow(input=x, exponent=2) + torch.matmul(input=x, other=m.w)),
        w=nn.Parameter(torch.randn(16, 16) / 4),
        head=nn.Linear(16, 5),
    ),
    "dropout and batch norm": lambda: nn.Sequential(nn.Linear(16, 9), nn.BatchNorm1d(9), nn.Dropout(), nn.Linear(9, 5)),
    "channels last": lambda: nn.Sequential(
        Apply(lambda x: x.view(-1, 4, 2, 2).contiguous(memory_format=torch.channels_last)),
        nn.Conv2d(4, 6, 1),
        nn.Flatten(),
        nn.Linear(24, 5),
    ),
    "integers": lambda: nn.Sequential(Apply(lambda x: x.argmax(1)), nn.Embedding(16, 8), nn.Linear(8, 5)),
    "frozen and unused": lambda: Net(
        lambda m, x: m.head(m.a(x)),
        a=nn.Linear(16, 8).requires_grad_(False),
        unused=nn.Linear(2, 2),
        head=nn.Linear(8, 5),
    ),
    "dict and dataclass": lambda: Net(
        lambda m, x: m.head(m.box(m.bag(m.a(x))["x"]).value),
        a=nn.Linear(16, 8),
        bag=Apply(lambda x: {"count": 3, "x": 2 * x}),
        box=Apply(lambda x: Output("text", x + 1)),
        head=nn.Linear(8, 5),
    ),
    "packed sequence": lambda: Net(packed, rnn=nn.LSTM(4, 8, 2, batch_first=True), head=nn.Linear(8, 5)),
    "attention": lambda: Net(
        lambda m, x: m.head(m.attention(rows(x), rows(x), rows(x))[0].flatten(1)),
        attention=nn.MultiheadAttention(4, 2, dropout=0.1, batch_first=True),
        head=nn.Linear(16, 5),
    ),
    "parent with a parameter": lambda: Net(
        lambda m, x: m.head(x + m.shift), shift=nn.Parameter(torch.randn(16)), head=nn.Linear(16, 5)
    ),
    "frozen encoder on its fused path": lambda: Net(
        lambda m, x: m.head(m.encoder.eval()(rows(x)).flatten(1)),
        encoder=nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).requires_grad_(False),
        head=nn.Linear(16, 5),
    ),
}
PARAMETRISED = {
    "spectral norm": lambda: nn.Sequential(spectral_norm(nn.Linear(16, 8)), nn.ReLU(), nn.Linear(8, 5)),
    "weight norm": lambda: nn.Sequential(weight_norm(nn.Linear(16, 8)), nn.ReLU(), nn.Linear(8, 5)),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.ReLU(), nn.LazyLinear(5)),
}


def one_watched_step(model):
    return watched(model, 1).report()


@pytest.mark.parametrize("name", [name for name in MODELS if "fused" not in name])
@pytest.mark.parametrize("interface", [one_watched_step, lambda model: initwatch.check(model, lambda: loss_of(model))])
def test_figures_match_plain_autograd(name, interface):
    model = MODELS[name]()
    expected = reference(model, loss_of)
    report = interface(model)
    assert_matches(report.layers, expected)
    assert report.ok and not report.notes


@pytest.mark.parametrize("name", MODELS | PARAMETRISED)
def test_training_keeps_its_bits(name):
    def run(is_watched):
        torch.manual_seed(1)
        model = (MODELS | PARAMETRISED)[name]()
        optimizer = sgd(model)
        watcher = is_watched and initwatch.watch(model, optimizer, every=1, histograms=True)
        losses = train(model, optimizer, 7)
        if watcher:
            watcher.close()
            assert (watcher.report().step, watcher.report().notes, watcher.findings) == (6, (), [])
        return losses, bits(model)

    assert run(is_watched=True) == run(is_watched=False)


@pytest.mark.parametrize("name", [*MODELS, "spectral norm", "weight norm"])
def test_check_leaves_everything_as_it_was(name):
    model = (MODELS | PARAMETRISED)[name]()
    loss_of(model).backward()
    gradients = [(p.grad, None if p.grad is None else p.grad.clone()) for p in model.parameters()]
    before, modes = bits(model), [module.training for module in model.modules()]
    assert initwatch.check(model, lambda: loss_of(model)).ok
    assert bits(model) == before and modes == [module.training for module in model.modules()]
    for parameter, (same, values) in zip(model.parameters(), gradients, strict=True):
        assert parameter.grad is same and (same is None or same.equal(values))


def test_check_gives_lazy_modules_their_weights():
    model = PARAMETRISED["lazy"]()
    assert list(initwatch.check(model, batch()[0]).layers) == ["0", "1", "2", "3"]
    assert model[1].num_batches_tracked == 0 and model.training


def test_which_modules_are_layers():
    assert list(one_watched_step(MODELS["parent with a parameter"]()).layers) == ["head", ""]
    assert list(one_watched_step(MODELS["frozen and unused"]()).layers) == ["a", "head"]
    assert list(one_watched_step(PARAMETRISED["spectral norm"]()).layers) == ["0", "1", "2"]
    assert one_watched_step(MODELS["integers"]()).layers["0"].activation_std is None


def test_structured_outputs_are_measured():
    layers = one_watched_step(MODELS["dict and dataclass"]()).layers
    assert layers["bag"].activation_std == pytest.approx(2 * layers["a"].activation_std)
    assert layers["box"].activation_mean == pytest.approx(layers["bag"].activation_mean + 1)


@pytest.mark.parametrize(("name", "layer"), [("attention", "attention"), ("packed sequence", "rnn")])
def test_a_layer_with_several_matrices_pools_their_gradients(name, layer):
    model = MODELS[name]()
    stats = one_watched_step(model).layers[layer]
    gradients = [p.grad.flatten() for key, p in getattr(model, layer).named_parameters() if "weight" in key]
    assert stats.weight_grad_norm == pytest.approx(torch.cat(gradients).norm().item(), rel=1e-3)
    assert stats.activation_std > 0


def test_a_batch_of_one():
    sound, faint = mlp(6, draw=he), mlp(20)
    report = initwatch.check(sound, batch(size=1)[0])
    assert report.ok and report.layers["0"].signal_std is None
    assert initwatch.check(faint, batch(size=1)[0]).findings[0].rule == "vanishing"


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_evaluation_between_steps_is_not_recorded(grad_mode):
    model = mlp(3, draw=he)
    optimizer = sgd(model)
    with initwatch.watch(model, optimizer, every=1) as watcher:
        for step in range(2):
            with grad_mode():
                model.eval()(1e4 * batch()[0])
            optimizer.zero_grad()
            expected = reference(model.train(), loss_of)
            train(model, optimizer, 1)
            assert watcher.report().step == step
            assert_matches(watcher.report().layers, expected)
    assert not alarms(watcher.findings)


@pytest.mark.parametrize("steps_before", [0, 1, 3])
def test_no_activation_is_kept_alive(steps_before):
    model, storages = mlp(4, draw=he), []
    for module in model:
        module.register_forward_hook(lambda _, args, output: storages.append(weakref.ref(output.untyped_storage())))
    optimizer = sgd(model)
    gc.disable()
    try:
        with initwatch.watch(model, optimizer, histograms=True):
            train(model, optimizer, steps_before)
            loss_of(model).backward()
            assert storages and not any(storage() is not None for storage in storages)
    finally:
        gc.enable()
