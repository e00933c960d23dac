"""`fix()` rescues a bad start, touches nothing else, and can be repeated from its code."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nets import Apply, batch, bits, he, loss_of, mlp, normal, sgd, train
from torch import nn

import initwatch
from benchmarks.accuracy import CASES
from benchmarks.scoring import LEARNS

FAULTS = [case for case in CASES if case.cause == "init"]


def fix(model, **options):
    return initwatch.fix(model, lambda: loss_of(model), **options)


def trained():
    model = mlp(4, width=64)
    train(model, torch.optim.Adam(model.parameters(), 3e-3), 300)
    model.zero_grad()
    return model


def test_a_repaired_network_learns_with_the_optimizer_made_before():
    model = mlp(20, width=96)
    optimizer, state = sgd(model, 0.003), torch.get_rng_state()
    repair = fix(model, optimizer=optimizer)
    assert not repair.before.ok and repair.after.ok and "He" in repair.message
    assert torch.get_rng_state().equal(state)
    assert sum(train(model, optimizer, 300)[-20:]) / 20 < 1.1  # chance is 1.6


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case.name)
def test_the_code_makes_a_fresh_copy_learn(case):
    run, fresh = case.build(0), case.build(0)
    repair = initwatch.fix(run.model, run.first_loss, optimizer=run.optimizer)
    assert repair.changed and repair.is_proven and "initwatch" not in repair.code
    exec(repair.code, {"model": fresh.model})
    assert fresh.train() < LEARNS * case.task.chance


@given(st.lists(st.text(min_size=1).filter(lambda name: "." not in name), min_size=1, max_size=3, unique=True))
def test_the_code_works_whatever_the_layers_are_called(names):
    model = nn.Sequential()
    for index, module in enumerate(mlp(6, draw=normal(0.001))):
        model.add_module(f"{names[index % len(names)]}{index}", module)
    twin = copy.deepcopy(model)
    exec(fix(model).code, {"model": twin})
    assert initwatch.check(twin, batch()[0]).ok


def test_advice_and_repair_give_the_same_short_code():
    short = fix(mlp(20))
    assert short.code == short.before.findings[0].advice[0].code and len(short.code.splitlines()) < 10


def test_undo_and_dry_run_keep_every_bit():
    model = mlp(20)
    before = bits(model)
    proposal = fix(model, dry_run=True)
    assert bits(model) == before and not proposal.changed and proposal.proposed and proposal.after.ok
    repair = fix(model)
    assert bits(model) != before and repair.changed == proposal.proposed
    repair.undo()
    assert bits(model) == before


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_failure_midway_leaves_the_model_as_it_was(failure):
    model, calls = mlp(20), []

    def run():
        calls.append(1)
        if len(calls) == 2:
            raise failure
        return loss_of(model)

    before = bits(model)
    with pytest.raises(failure):
        initwatch.fix(model, run)
    assert bits(model) == before


def test_another_cause_changes_nothing_and_says_why():
    model = nn.Sequential(nn.Dropout(), *mlp(3), Apply(torch.log))
    before, repair = bits(model), fix(model)
    assert bits(model) == before and not repair.changed and "the cause is code" in repair.message


def test_what_cannot_be_repaired_is_put_back():
    model = nn.Sequential(
        *(m for _ in range(6) for m in (nn.Linear(16, 16), Apply(lambda x: 1e-5 * x))), nn.Linear(16, 5)
    )
    before, repair = bits(model), fix(model)
    assert bits(model) == before and "no repair" in repair.message and not repair.after.ok


def test_one_layer_off_scale_is_the_only_change():
    model = mlp(8, draw=he)
    nn.init.normal_(model[6].weight, std=100)
    assert fix(model).changed == ("6.weight",)


def test_a_deep_silu_stack_is_rescaled_from_the_data():
    model = mlp(40, nn.SiLU, width=64)
    repair = fix(model)
    assert repair.after.ok and "stds" in repair.code
    assert 0.3 < repair.after.layers["76"].activation_std < 3


def test_with_a_trained_trunk_only_the_head_changes():
    model = trained()
    nn.init.normal_(model[-1].weight, std=50)
    assert set(fix(model).changed) <= {"6.weight", "6.bias"} and initwatch.check(model, batch()[0]).ok


def test_trained_weights_are_only_redrawn_when_included():
    model = trained()
    with torch.no_grad():
        model[2].weight.mul_(1e6)
    before, proposal = bits(model), initwatch.fix(model, batch()[0])
    assert bits(model) == before and "2.weight" in proposal.proposed
    advice = proposal.before.findings[0].advice
    assert "trained" in advice[0].message and advice[-1].action == "decrease-variance"
    assert "2.weight" in initwatch.fix(model, batch()[0], include="2").changed


def test_excluded_layers_are_left():
    model = mlp(20)
    changed = fix(model, exclude=["0", "38"]).changed
    assert changed and not {name.split(".")[0] for name in changed} & {"0", "38"}


def test_of_two_zero_factors_the_second_stays_a_gate():
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.down, self.up = nn.Linear(16, 5), nn.Linear(16, 4, False), nn.Linear(4, 5, False)
            nn.init.zeros_(self.down.weight)
            nn.init.zeros_(self.up.weight)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x))

    assert fix(Adapted()).changed == ("down.weight",)


def test_a_high_first_loss_that_the_whole_stack_makes_is_not_hidden_behind_a_small_head():
    model = mlp(6, width=64, draw=lambda weight: nn.init.normal_(weight, std=0.38))
    repair = fix(model)
    assert repair.before.findings[0].rule == "first-loss"
    assert repair.after.layers["8"].activation_std < 3 < repair.before.layers["8"].activation_std
