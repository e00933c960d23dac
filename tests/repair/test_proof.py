"""A repair is kept only if it trains better, and never guesses a value that somebody chose."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from nets import Apply, batch, bits, loss_of, mlp, sgd
from torch import nn

import initwatch
from benchmarks.accuracy.models.gated import SelectiveScan
from initwatch.display.trial import curves_figure
from initwatch.repair import curves


def fix(model, **options):
    return initwatch.fix(model, lambda: loss_of(model), **options)


def test_a_repair_shows_both_curves_and_they_are_those_of_real_training():
    model = mlp(20)
    untouched, optimizer = copy.deepcopy(model), sgd(model)
    repair = fix(model, optimizer=optimizer)
    assert repair.is_proven and not optimizer.state
    for name, net in {"untouched": untouched, "repaired": model}.items():
        optimizer = sgd(net)
        for expected in repair.curves[name]:
            optimizer.zero_grad()
            (loss := loss_of(net)).backward()
            optimizer.step()
            assert loss.item() == pytest.approx(expected, rel=1e-4)
    assert "loss at step" in repr(repair) and "untouched" in repr(repair)
    assert {line.name: line.y for line in curves_figure(repair.curves).data} == repair.curves


def test_a_rate_that_warms_up_from_zero_is_taken_at_its_peak():
    model = mlp(20)
    optimizer = sgd(model)
    at_peak = fix(model, optimizer=optimizer, dry_run=True).curves
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
    assert fix(model, optimizer=optimizer).curves == at_peak and optimizer.param_groups[0]["lr"] == 0


def test_without_a_loss_it_is_unproven():
    repair = initwatch.fix(mlp(20), batch()[0])
    assert repair.changed and not repair.is_proven and not repair.curves and "unproven" in repair.message


@pytest.mark.parametrize("loss", ["torch's", "own", "none"])
def test_a_converged_regressor_is_left_alone(loss):
    model, x = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1)), torch.randn(128, 2)
    y, optimizer = 200 * x[:, :1], torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(200):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    runs = {"torch's": lambda: F.mse_loss(model(x), y), "own": lambda: torch.dist(model(x), y), "none": x}
    before, repair = bits(model), initwatch.fix(model, runs[loss])
    assert bits(model) == before and (repair.after.ok or loss == "none")
    assert initwatch.check(model, runs["torch's"]).ok


def test_where_no_start_learns_the_cause_is_reconsidered():
    class Smoothing(nn.Module):
        """Each layer averages over a graph, scaled by its degrees, until all nodes are alike."""

        def __init__(self):
            super().__init__()
            self.layers, self.head = nn.ModuleList(nn.Linear(16, 16) for _ in range(14)), nn.Linear(16, 5)

        def forward(self, x, edges):
            for layer in self.layers:
                x = (edges @ layer(x) / edges.sum(1, keepdim=True).square().sqrt()).relu()
            return self.head(x)

    model, (x, y), edges = Smoothing(), batch(), (torch.rand(32, 32) < 0.8).float()
    before, repair = bits(model), initwatch.fix(model, lambda: F.cross_entropy(model(x, edges), y))
    [finding] = repair.after.findings
    assert bits(model) == before and finding.cause == "architecture" and finding.is_alarm
    assert "norm" not in finding.message


def test_a_run_that_cannot_be_repeated_leaves_the_repair_unproven():
    model, batches = mlp(20), iter([batch()] * 8)
    repair = initwatch.fix(model, lambda: loss_of(model, next(batches)))
    assert not repair.is_proven and "StopIteration" in repair.message


def test_an_interrupt_in_a_trial_leaves_the_model_as_it_was():
    model, calls = mlp(20), iter(range(100))

    def run():
        if next(calls) == 30:  # while the candidate trains
            raise KeyboardInterrupt
        return loss_of(model)

    before = bits(model)
    with pytest.raises(KeyboardInterrupt):
        initwatch.fix(model, run)
    assert bits(model) == before


@pytest.mark.parametrize(
    ("losses", "other", "beats"),
    [
        ([3, 2, 1, 1], [2, 2, 2, 2], True),
        ([3, 2, 2, 2], [2, 2, math.nan, math.nan], True),
        ([3, 2, 1.98, 1.98], [2, 2, 2, 2], False),  # not clearly
        ([3, 1e-4, 1e-5, 1e-5], [2, 1e-3, 1e-3, 1e-3], False),  # both have memorised the batch
        ([3, 1, 0.1, 1.5], [2, 2, 2, 1], False),  # behind at the end
        ([3, 1, 1, math.nan], [2, 2, math.nan, math.nan], False),
        ([0, -5, -9, -9], [0, -1, -1, -1], True),
    ],
)
def test_what_counts_as_clearly_better(losses, other, beats):
    assert curves.beats(losses, other) == beats


class Frequencies(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.logspace(0, -2, 16))

    def forward(self, x):
        return x * self.table


class Resettable(Frequencies):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(16))

    def reset_parameters(self):
        self.table.copy_(torch.logspace(0, -2, 16))
        nn.init.zeros_(self.shift)


def test_a_spoilt_buffer_is_restored_by_its_modules_initialiser_and_nothing_else_is():
    model = nn.Sequential(Resettable(), mlp(2))
    right = bits(model)
    model[0].table.fill_(3e38)
    twin, repair = copy.deepcopy(model), fix(model)
    exec(repair.code, {"model": twin})
    assert repair.changed == ("0.table",) and bits(model) == bits(twin) == right


def test_a_spoilt_buffer_with_no_initialiser_is_reported_and_left():
    model = nn.Sequential(Frequencies(), mlp(2))
    model[0].table.fill_(3e38)
    repair = fix(model)
    assert not repair.changed and not repair.after.ok and "0.table" in repair.after.findings[0].advice[0].message


def test_a_large_frozen_constant_is_no_garbage():
    centre = Apply(lambda x: (x - centre.mean) / 3e7)
    centre.mean = nn.Parameter(torch.full((16,), 1.7e9), requires_grad=False)
    assert initwatch.check(nn.Sequential(centre, mlp(2)), batch()[0] * 3e7 + 1.7e9).ok


def test_patterns_and_frozen_values_stay_while_the_rest_is_redrawn():
    model = mlp(20)
    nn.init.eye_(model[10].weight)
    model[12].bias.data = torch.linspace(0, 1.5, 48)
    model[14].bias.requires_grad_(False).data.fill_(0.5)
    changed = fix(model).changed
    assert "12.weight" in changed and not {"10.weight", "12.bias", "14.bias"} & set(changed)


def test_step_sizes_stay_while_the_layers_around_them_are_redrawn():
    model = nn.Sequential(SelectiveScan(), nn.Linear(10, 16), mlp(20))
    repair = initwatch.fix(model, torch.randn(32, 6, 8))
    assert repair.changed and not {"0.step.bias", "0.log_rate"} & set(repair.changed)


def test_an_adapters_zero_stays_when_its_other_factor_is_constant():
    adapter = Apply(lambda x: adapter.base(x) + adapter.up(adapter.down(x)))
    adapter.base, adapter.down, adapter.up = nn.Linear(16, 5), nn.Linear(16, 4, False), nn.Linear(4, 5, False)
    nn.init.ones_(adapter.down.weight)
    nn.init.zeros_(adapter.up.weight)
    [finding] = initwatch.check(adapter, batch()[0]).findings
    assert "down.weight" in finding.advice[0].code and "up.weight" not in finding.advice[0].code


def test_code_finds_the_layers_inside_a_wrapper():
    model = nn.Sequential(nn.DataParallel(mlp(20)), nn.Linear(5, 5))
    exec(initwatch.fix(model, batch()[0], dry_run=True).code, {"model": model})
    assert initwatch.check(model, batch()[0]).ok


def test_a_short_memory_that_the_task_does_not_need_is_left():
    reader = Apply(lambda x: reader.head(reader.rnn(x[:, None].expand(-1, 20, -1))[0][:, -1]))
    reader.rnn = nn.GRU(16, 24, batch_first=True)
    reader.head = nn.Linear(24, 5)
    nn.init.constant_(reader.rnn.bias_hh_l0[24:48], -5.0)
    before, repair = bits(reader), fix(reader, optimizer=torch.optim.Adam(reader.parameters(), 0.01))
    assert bits(reader) == before and repair.after.ok
