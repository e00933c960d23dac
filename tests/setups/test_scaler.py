"""float16 with a gradient scaler whose first scale is far too large, so that it skips steps."""

import pytest
import torch
from setups import harness
from setups.harness import Run, assert_works, loss_of, split

TOO_LARGE = 2.0**24
TOLERANCE = 5e-3
"""The reference has another scale, so it rounds other bits away."""


def scaled_backward(model, data, scaler=None, micro_batches=1, clears_late=False):
    for part in split(data, micro_batches):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, part) / micro_batches
        if clears_late:
            model.zero_grad()
        (scaler.scale(loss) if scaler else loss).backward()


def attempt(model, optimizer, scaler, data, *, clips=False, micro_batches=1, set_to_none=True, clears_late=False):
    """Says whether the scaler let the step through."""
    if not clears_late:
        optimizer.zero_grad(set_to_none)
    scaled_backward(model, data, scaler, micro_batches, clears_late)
    if clips:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scale = scaler.get_scale()
    scaler.step(optimizer)
    scaler.update()
    return scaler.get_scale() >= scale


def loop(*, fused=False, shown=("optimizer", "scaler"), growth_interval=2000, **options):
    def train(run):
        optimizer = torch.optim.Adam(run.model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler("cpu", TOO_LARGE, growth_factor=8.0, growth_interval=growth_interval)
        arguments = {"optimizer": optimizer, "scaler": scaler}
        skipped = 0
        with run.watch(run.model, **{name: arguments[name] for name in shown}):
            for data in run.batches():
                while not attempt(run.model, optimizer, scaler, data, **options):
                    skipped += 1
        assert skipped > 1

    return train


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize("shown", [("optimizer", "scaler"), ("optimizer",)], ids=["passed", "forgotten"])
@pytest.mark.parametrize(
    "options",
    [{}, {"clips": True}, {"micro_batches": 2}, {"growth_interval": 1}, {"set_to_none": False}, {"clears_late": True}],
    ids=["bare", "clipped", "accumulated", "always-skipping", "zeroed", "cleared-after-forward"],
)
def test_figures_are_unscaled_and_skips_are_no_alarm(fused, shown, options):
    assert_works(loop(fused=fused, shown=shown, **options), harness.batchwise_net, scaled_backward, TOLERANCE)


def test_scaler_without_an_optimizer():
    assert_works(loop(shown=("scaler",)), harness.batchwise_net, scaled_backward, TOLERANCE)
    harness.assert_unchanged(loop(shown=("scaler",), growth_interval=1))


def test_the_scale_is_known_with_neither_scaler_nor_optimizer():
    assert_works(loop(shown=()), harness.batchwise_net, scaled_backward, TOLERANCE)


class Switch(torch.nn.Module):
    broken = False

    def forward(self, x):
        """Once broken, its output is still finite but its slope is not."""
        return x + torch.sqrt(x - x) if self.broken else x * 1


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("clears_late", [False, True])
def test_scaler_that_never_recovers(fused, start, clears_late):
    run = Run(lambda: torch.nn.Sequential(harness.batchwise_net(), Switch()))
    optimizer, scaler = torch.optim.Adam(run.model.parameters(), fused=fused), torch.amp.GradScaler("cpu", 256.0)
    with run.watch(run.model, optimizer, scaler=scaler):
        for step, data in enumerate(run.batches(range(start + 35))):
            run.model[1].broken = step >= start
            assert attempt(run.model, optimizer, scaler, data, clears_late=clears_late) == (step < start)
            if step == start + 20:
                assert run.watcher.findings == []
    finding = harness.non_finite_finding(run.watcher)
    assert (finding.step, finding.layers) == (start, ("1",))
    assert "sqrt" in finding.message and "not recovering" in finding.message


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_overflowing_start_is_told_although_every_step_is_skipped(fused):
    run = Run(harness.sequential)
    for layer in run.model[1:-1:2]:
        torch.nn.init.normal_(layer.weight, std=10.0)
    optimizer, scaler = torch.optim.Adam(run.model.parameters(), fused=fused), torch.amp.GradScaler("cpu")
    with run.watch(run.model, optimizer):
        for data in run.batches():
            assert not attempt(run.model, optimizer, scaler, data)
    assert run.watcher.report().notes == ()
    assert [(f.cause, f.step) for f in run.watcher.findings if f.is_alarm] == [("init", 0)]
