"""The figures equal a float64 reference, at every magnitude."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from nets import Apply, assert_matches, batch, he, loss_of, mlp, reference, sgd, train
from torch import nn

import initwatch
from initwatch.capture.stats.logits import LogitSample
from initwatch.capture.stats.reducer import StatReducer

exponents = st.integers(-30, 30)
shapes = st.sampled_from([(2, 3), (64, 33), (5, 7, 11), (4, 3, 9, 9), (3, 70_001)])


def figures_of(values, gradient):
    model = nn.Sequential(Apply(torch.clone))
    with initwatch.watch(model, log_dir="memory://statistics") as watcher:
        model(values.requires_grad_()).backward(gradient)
    assert watcher.report().notes == ()
    return watcher.report().layers["0"]


@given(shapes, exponents, exponents, st.sampled_from([0, 1, 30, 1e3, 1e5]), st.integers(0, 99))
def test_any_magnitude_and_any_offset(shape, exponent, gradient_exponent, offset, seed):
    torch.manual_seed(seed)
    values, gradient = (torch.randn(shape) + offset) * 10.0**exponent, torch.randn(shape) * 10.0**gradient_exponent
    stats, exact = figures_of(values, gradient), values.detach().double()
    assert stats.activation_std == pytest.approx(exact.std().item(), rel=1e-3, abs=0)
    assert stats.activation_mean == pytest.approx(exact.mean().item(), rel=1e-3, abs=1e-6 * exact.std().item())
    assert stats.signal_std == pytest.approx(exact.var(0).mean().sqrt().item(), rel=1e-3, abs=0)
    assert stats.grad_norm == pytest.approx(gradient.double().norm().item(), rel=1e-3, abs=0)


@given(st.sampled_from([torch.float16, torch.bfloat16, torch.float64]), st.integers(-3, 3), shapes)
def test_other_types(dtype, exponent, shape):
    values = (torch.randn(shape) * 10.0**exponent).to(dtype)
    stats = figures_of(values, values.clone())
    assert stats.activation_std == pytest.approx(values.double().std().item(), rel=1e-3)
    assert stats.grad_norm == pytest.approx(values.double().norm().item(), rel=1e-3)


@given(st.integers(12, 20), st.floats(1, 2), st.floats(1.1, 3), st.integers(0, 99))
@example(17, 1.8, 1.23, 0)
def test_a_few_repeated_values_whose_rounding_errors_add_up(log_size, value, factor, seed):
    torch.manual_seed(seed)
    values = torch.where(torch.rand(64, 2**log_size // 64) > 0.5, value, value * factor)
    stats, exact = figures_of(values, values.clone()), values.detach().double()
    assert stats.activation_std == pytest.approx(exact.std().item(), rel=1e-3)
    assert stats.signal_std == pytest.approx(exact.var(0).mean().sqrt().item(), rel=1e-3)
    assert stats.grad_norm == pytest.approx(exact.norm().item(), rel=1e-3)


def test_a_faint_signal_on_a_fixed_pattern():
    values = torch.randn(50) + 1e-5 * torch.randn(40, 50)
    exact = values.double().var(0).mean().sqrt().item()
    assert figures_of(values, torch.ones(40, 50)).signal_std == pytest.approx(exact, rel=1e-3)


@given(st.integers(2, 8), st.floats(-3, 1), st.sampled_from([nn.ReLU, nn.Tanh, nn.GELU]), st.integers(0, 99))
def test_networks_match_plain_autograd(depth, log_std, activation, seed):
    torch.manual_seed(seed)
    model = mlp(depth, activation, draw=lambda weight: nn.init.normal_(weight, std=10**log_std))
    expected = reference(model, loss_of)
    report = initwatch.check(model, lambda: loss_of(model))
    assert_matches(report.layers, expected)
    last = expected[str(len(model) - 1)]["grad_norm"]
    assert report.layers["0"].grad_norm_ratio == pytest.approx(expected["0"]["grad_norm"] / last, rel=1e-3)


def test_steps_without_detail_match_too():
    model = mlp(4, draw=he)
    optimizer = sgd(model)
    with initwatch.watch(model, optimizer, every=1) as watcher:
        train(model, optimizer, 11)
        optimizer.zero_grad()
        expected = reference(model, loss_of)
        train(model, optimizer, 1)
    report = watcher.report()
    assert (report.step, report.detail_step) == (11, 8)
    assert_matches(report.layers, expected)


@pytest.mark.parametrize(("width", "tolerance"), [(48, 1e-3), (700, 0.05)])
def test_update_ratio_is_exact_for_small_weights_and_sampled_for_large(width, tolerance):
    model = mlp(3, width=width, draw=he)
    optimizer, before = torch.optim.Adam(model.parameters()), model[2].weight.detach().clone()
    with initwatch.watch(model, optimizer) as watcher:
        train(model, optimizer, 1)
    exact = ((model[2].weight - before).norm() / before.norm()).item()
    assert watcher.report().layers["2"].update_ratio == pytest.approx(exact, rel=tolerance)


@pytest.mark.parametrize("steps", [1, 3])
def test_dead_and_saturated_shares_with_module_and_functional_activations(steps):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.relu, self.second, self.third = (
                nn.Linear(16, 8),
                nn.ReLU(),
                nn.Linear(8, 8),
                nn.Linear(8, 8),
            )

        def forward(self, x):
            return self.third(self.second(self.relu(self.first(x))).relu()).tanh()

    model = Net()
    with torch.no_grad():
        model.first.bias.copy_(torch.tensor([-50.0] * 2 + [2.0] * 6))
        model.second.bias.copy_(torch.tensor([-50.0] * 4 + [5.0] * 4))
        model.third.weight.mul_(0.01)
        model.third.bias.copy_(torch.tensor([9.0, -9.0] + [0.0] * 6))
    with initwatch.watch(model) as watcher:
        for _ in range(steps):
            model(batch()[0]).sum().backward()
    layers = watcher.report().layers
    assert (layers["relu"].dead_fraction, layers["second"].dead_fraction) == (0.25, 0.5)
    assert layers["third"].saturated_fraction == pytest.approx(0.25)
    assert layers["first"].saturated_fraction is None


@pytest.mark.parametrize("shape", [(32, 5), (16, 64, 5000)])
def test_measuring_logits_waits_for_no_device(shape):
    """A tensor on the meta device has no values, so any fetch raises."""
    logits = torch.empty(shape, device="meta")
    sample = LogitSample(logits)
    sample.take_gradient(logits)
    fetch = sample.measure(StatReducer())
    with pytest.raises(NotImplementedError, match="meta"):
        fetch()
