"""Looking at an evaluation changes nothing, and measures what a plain computation does."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rules.loops import Noisy, clusters, fit, net, norm
from torch import nn
from torch.overrides import _get_current_function_mode

import initwatch
from initwatch.analysis.schedule import RateSchedule


def trained(model, records):
    optimizer = torch.optim.Adam(model.parameters())
    watcher = initwatch.watch(model, optimizer, rules=[records.append])
    fit(model, optimizer, 4)
    return watcher, optimizer


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fused_layers_keep_their_bits_and_run_once(mode):
    calls = []
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    counted = Noisy(lambda _, x: calls.append(1) or nn.functional.dropout(x, 0.5))
    model = nn.Sequential(nn.Unflatten(1, (2, 8)), block, nn.Flatten(), counted, nn.Linear(16, 4))
    watcher, _ = trained(model, [])
    outputs = []
    for own in (model, copy.deepcopy(model)):
        torch.manual_seed(0)
        with mode():
            outputs.append(own.eval()(clusters()[0]))
    watcher.close()
    assert torch.equal(*outputs)
    assert [finding.rule for finding in watcher.findings] == ["evaluation-dropout"]
    assert len(calls) == 4 + 2


def test_an_evaluation_that_raises_leaves_no_mode_behind():
    watcher, _ = trained(model := net(), [])
    with torch.no_grad(), pytest.raises(RuntimeError, match="shapes"):
        model.eval()(torch.ones(8, 3))
    assert _get_current_function_mode() is None
    watcher.close()
    assert watcher.report().ok


def test_the_statistics_are_right():
    records, inputs = [], 3 * clusters()[0][:200] + 1
    watcher, optimizer = trained(model := net(norm()), records)
    with torch.no_grad():
        model.eval()(inputs)
        given = model[0](inputs).double()
        kept = model[1].running_var + model[1].eps
        shift = ((given.mean(0) - model[1].running_mean).abs() / kept.sqrt()).median()
        scale = ((given.var(0) + model[1].eps) / kept).sqrt().median()
    fit(model.train(), optimizer, 1)
    watcher.close()
    seen = records[-1].loop.evaluation
    assert seen.inputs[0] == pytest.approx((inputs.mean().item(), inputs.std(correction=0).item(), 1.0), 1e-4)
    assert seen.norms[0][1:] == pytest.approx((shift.item(), scale.item(), 0.1, 4), 1e-4)


def test_closing_puts_torchs_functions_back():
    def functions():
        return torch.optim.lr_scheduler.LRScheduler.step, nn.utils.clip_grad_value_

    before = functions()
    trained(net(), [])[0].close()
    assert functions() == before


@given(st.floats(0.1, 1.0), st.integers(1, 50), st.integers(50, 400))
def test_no_power_law_or_floor_of_a_tenth_is_negligible(power, warm_up, steps):
    for rate_at in (lambda t: min(t / warm_up, (warm_up / t) ** power), lambda t: max(1 - t / warm_up, 0.1)):
        schedule = RateSchedule()
        for step in range(1, steps + 1):
            schedule.add(rate_at(step))
        assert schedule.working_steps == steps
