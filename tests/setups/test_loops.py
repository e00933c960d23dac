"""Plain loops that differ in how they make gradients and use them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from setups import harness
from setups.harness import (
    Net,
    Run,
    accumulated_backward,
    assert_works,
    autocast_backward,
    loss_of,
    plain_backward,
    sgd,
    split,
)
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts


def loop(backward=plain_backward, make_optimizer=sgd):
    def train(run):
        optimizer = make_optimizer(run.model)
        with run.watch(run.model, optimizer):
            for data in run.batches():
                optimizer.zero_grad()
                backward(run.model, data)
                optimizer.step()

    return train


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    assert_works(loop(autocast_backward(dtype)), backward=autocast_backward(dtype))


def test_accumulation_pools_the_micro_batches():
    assert_works(loop(accumulated_backward(4)), backward=accumulated_backward(4))


def test_accumulation_gives_the_figures_of_the_whole_batch():
    assert_works(loop(accumulated_backward(4)), harness.batchwise_net)


@pytest.mark.parametrize("spoilt", [0, 2, 3])
def test_nan_in_one_micro_batch_of_an_unrecorded_step(spoilt):
    run = Run(harness.Tripwire)
    optimizer = sgd(run.model)
    with run.watch(run.model, optimizer):
        for step, data in enumerate(run.batches()):
            optimizer.zero_grad()
            for index, part in enumerate(split(data, 4)):
                plain_backward(run.model, harness.trip(part) if (step, index) == (3, spoilt) else part)
            optimizer.step()
    harness.assert_tripped(run.watcher, 3)


def test_figures_are_from_before_clipping():
    def clipped(model, data):
        plain_backward(model, data)
        assert nn.utils.clip_grad_norm_(model.parameters(), 1e-3) > 1e-3

    assert_works(loop(clipped, lambda model: torch.optim.Adam(model.parameters())))


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_is_measured_at_its_first_evaluation(line_search):
    def train(run):
        optimizer = torch.optim.LBFGS(run.model.parameters(), lr=0.05, max_iter=3, line_search_fn=line_search)

        def closure(data):
            optimizer.zero_grad()
            loss = loss_of(run.model, data)
            loss.backward()
            return loss

        with run.watch(run.model, optimizer):
            for data in run.batches():
                optimizer.step(partial(closure, data))

    assert_works(train)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.net = nn.Embedding(100, harness.FEATURES, sparse=True), Net()

    def forward(self, x):
        return self.net(self.table(x))


def test_sparse_gradients_with_an_optimizer_of_their_own():
    def backward(model, data):
        plain_backward(model, (data[0].argmax(1), data[1]))

    def train(run):
        optimizers = [torch.optim.SparseAdam(list(run.model.table.parameters())), sgd(run.model.net)]
        with run.watch(run.model, optimizers):
            for data in run.batches():
                run.model.zero_grad()
                backward(run.model, data)
                for optimizer in optimizers:
                    optimizer.step()

    assert_works(train, Lookup, backward)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_gan(compiled):
    def build():
        generator = nn.Sequential(harness.sequential(), nn.Linear(harness.CLASSES, harness.FEATURES))
        return nn.ModuleDict({"generator": generator, "critic": harness.batchwise_net()})

    def critic_loss(model, real):
        fake = model.generator(real.flip(0)).detach()
        return F.softplus(model.critic(fake)).mean() + F.softplus(-model.critic(real)).mean()

    def generator_loss(model, real):
        return F.softplus(-model.critic(model.generator(real.flip(0)))).mean()

    def train(run):
        torch.compiler.reset()
        for network in run.model.values() if compiled else ():
            network.forward = torch.compile(network.forward, backend="eager")
        turns = {critic_loss: sgd(run.model.critic), generator_loss: sgd(run.model.generator)}
        with run.watch(run.model, list(turns.values())):
            for real, _ in run.batches():
                for loss, optimizer in turns.items():
                    optimizer.zero_grad()
                    loss(run.model, real).backward()
                    optimizer.step()

    run = harness.assert_unchanged(train, build)
    assert harness.logged(run.log_dir).recorded_steps == [0, 1, 2, 4]
    own_norms = {}

    def both_turns(model):
        for name, loss in {"critic": critic_loss, "generator": generator_loss}.items():
            model.zero_grad()
            loss(model, harness.batch(0)[0]).backward()
            for path, parameter in model[name].named_parameters(name):
                own_norms[path] = parameter.grad.norm().item()
            sgd(model[name]).step()

    expected = harness.reference(harness.restored(build, run.states[0]), both_turns)
    for name, figures in expected.items():
        figures["weight_grad_norm"] = own_norms.get(f"{name}.weight")
    harness.assert_figures(run.record(0).layers, expected)
    faulty = Run(build, faulty=True)
    train(faulty)
    harness.assert_init_fault(faulty.watcher)


def test_gradient_penalty():
    def penalised(model, data):
        x = data[0].clone().requires_grad_()
        logits = model(x)
        (slope,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
        for output in getattr(model, "outputs", ()):
            output.grad = None
        (F.cross_entropy(logits, data[1]) + 0.01 * slope.square().mean()).backward()

    def without_the_inner_pass(model, data):
        """`retain_grad` would add the inner pass's gradients to those of the loss."""
        model.outputs = []
        for module in model.modules():
            module.register_forward_hook(lambda module, args, output: model.outputs.append(output))
        penalised(model, data)

    assert_works(loop(penalised), backward=without_the_inner_pass)


def save_products(context, operation, *args, **kwargs):
    saved = operation in (torch.ops.aten.addmm.default, torch.ops.aten.sum.default, torch.ops.aten.dot.default)
    return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "selective": partial(
        checkpoint, use_reentrant=False, context_fn=partial(create_selective_checkpoint_contexts, save_products)
    ),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointed_blocks(kind):
    def train(run):
        run.model.run_block = CHECKPOINTS[kind]
        loop()(run)

    assert_works(train)


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_whole_model_in_a_checkpoint(kind):
    def backward(model, data):
        F.cross_entropy(CHECKPOINTS[kind](model, data[0].requires_grad_()), data[1]).backward()

    assert_works(loop(backward))


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("with_head", [False, True])
def test_children_checkpointed_by_the_loop(kind, with_head):
    """The loop never calls the model itself, as in a `training_step`."""

    def backward(model, data):
        x = model.dropout(model.norm(model.stem(data[0])))
        for pair in (model.blocks[:2], model.blocks[2:]):
            x = CHECKPOINTS[kind](nn.Sequential(*pair), x)
        F.cross_entropy(CHECKPOINTS[kind](model.head, x) if with_head else model.head(x), data[1]).backward()

    assert_works(loop(backward))
