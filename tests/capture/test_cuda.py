"""On a GPU: the same bits, the same figures, and few waits for the device."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from nets import Apply, alarms, assert_matches, batch, bits, he, loss_of, mlp, reference, sgd, train
from torch import nn

import initwatch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(step=0):
    return tuple(tensor.cuda() for tensor in batch(step))


def noisy():
    return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), *mlp(4, draw=he)).cuda()


@pytest.mark.parametrize("steps_before", [0, 4, 6])
def test_figures_match_plain_autograd(steps_before):
    model = mlp(5, draw=he).cuda()
    optimizer = sgd(model)
    with initwatch.watch(model, optimizer, every=1) as watcher:
        train(model, optimizer, steps_before, on_gpu)
        optimizer.zero_grad()
        expected = reference(model, lambda twin: loss_of(twin, on_gpu()))
        train(model, optimizer, 1, on_gpu)
    assert_matches(watcher.report().layers, expected)
    assert watcher.report().ok and not watcher.report().notes


@pytest.mark.parametrize(("scale", "offset"), [(1e-30, 0), (1e30, 0), (1, 1e4)])
def test_extremes_are_right_or_absent_and_then_right(scale, offset):
    model, ordinary = nn.Sequential(Apply(torch.clone)), torch.randn(64, 64, device="cuda")
    extreme, seen = (ordinary + offset) * scale, []
    with initwatch.watch(model, every=1) as watcher:
        for values in [extreme, extreme, ordinary, ordinary, extreme, extreme]:
            model(values.clone().requires_grad_()).backward(ordinary)
            seen.append(watcher.report().layers["0"].activation_std)
    exact, plain = (pytest.approx(values.double().std().item(), rel=1e-3, abs=0) for values in (extreme, ordinary))
    assert seen == [exact, exact, plain, plain, None, exact]


@pytest.mark.parametrize("setup", ["plain", "bfloat16", "scaler", "fused scaler", "compiled"])
def test_bits_silence_and_a_planted_fault(setup):
    def run(model, watched):
        optimizer = torch.optim.Adam(model.parameters(), fused=setup == "fused scaler")
        scaler = torch.amp.GradScaler(init_scale=2.0**24, enabled="scaler" in setup)
        dtype = torch.bfloat16 if setup == "bfloat16" else torch.float16
        forward = torch.compile(model, fullgraph=True) if setup == "compiled" else model
        watcher = watched and initwatch.watch(forward, optimizer)
        for step in range(40):
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype, enabled=setup not in ("plain", "compiled")):
                loss = loss_of(forward, on_gpu(step))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        if watcher:
            watcher.close()
        return watcher, bits(model), torch.cuda.get_rng_state().tolist()

    def seeded(watched):
        torch.manual_seed(0)
        return run(noisy(), watched)

    (watcher, *watched_bits), (_, *plain_bits) = seeded(True), seeded(False)
    assert watched_bits == plain_bits
    assert not watcher.findings and not watcher.report().notes
    assert 0.01 < watcher.report().layers["9"].grad_norm < 1
    assert alarms(run(mlp(20).cuda(), True)[0].findings)[0].cause == "init"


def test_one_transfer_in_a_recorded_step():
    model, data = noisy(), on_gpu()
    optimizer = sgd(model)

    def waits_in_a_step():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                optimizer.zero_grad()
                loss_of(model, data).backward()
                optimizer.step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    with initwatch.watch(model, optimizer, every=1):
        waits = [waits_in_a_step() for _ in range(16)]
    assert waits[9:] == [1] * 7 and waits[8] <= 2, waits


@pytest.mark.parametrize("fault", ["input", "backward"])
def test_the_origin_of_a_nan_between_recorded_steps(fault):
    def data(step):
        x, y = on_gpu(step)
        x[0, 0] = torch.nan if (step, fault) == (11, "input") else x[0, 0]
        return x * ((step, fault) != (11, "backward")), y

    model = nn.Sequential(nn.Linear(16, 16, bias=False), Apply(lambda x: x + x.square().sqrt()), *mlp(3)).cuda()
    optimizer = sgd(model)
    with initwatch.watch(model, optimizer) as watcher:
        train(model, optimizer, 15, data)
    assert [(f.cause, f.step) for f in watcher.findings] == [("data" if fault == "input" else "code", 11)]


def test_check_and_fix_with_cudnn_and_fused_attention():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.GRU(8, 32, batch_first=True), nn.Linear(32, 5)

        def forward(self, x):
            states = self.rnn(x)[0][:, None]
            return self.head(F.scaled_dot_product_attention(states, states, states)[:, 0, -1])

    model, x = Reader().cuda(), torch.randn(16, 30, 8, device="cuda")
    nn.init.normal_(model.rnn.weight_hh_l0, std=3)
    twin, state = copy.deepcopy(model), torch.cuda.get_rng_state()
    repair = initwatch.fix(model, x)
    assert repair.before.findings[0].advice[0].action == "orthogonal" and repair.after.ok
    assert torch.cuda.get_rng_state().equal(state)
    repair.undo()
    assert bits(model) == bits(twin)


@pytest.mark.parametrize("warm_up_steps", [3, 4], ids=["between records", "in a recorded step"])
def test_it_steps_away_from_a_graph_captured_by_hand(warm_up_steps):
    model, data, graph = mlp(3, draw=he).cuda(), on_gpu(), torch.cuda.CUDAGraph()
    optimizer = sgd(model)
    with initwatch.watch(model, optimizer) as watcher:
        with torch.cuda.stream(torch.cuda.Stream()):
            train(model, optimizer, warm_up_steps, lambda _: data)
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            loss_of(model, data).backward()
            optimizer.step()
        before = bits(model)
        graph.replay()
    assert bits(model) != before
    assert "CUDA graph" in watcher.report().notes[0]
