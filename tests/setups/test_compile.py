"""torch.compile. Its layers are measured by an eager replay, and the compiled step must not notice."""

import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from setups import harness
from setups.harness import Net, Run, assert_works, loss_of, plain_step, sgd, split
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import initwatch
from initwatch.capture.replay.sandbox import Sandbox, Snapshot

QUICK = {"backend": "aot_eager", "fullgraph": True}
INDUCTOR = {"backend": "inductor", "fullgraph": True}


@pytest.fixture(autouse=True)
def compiler_is_reset():
    yield
    torch.compiler.reset()


def warm_up(model):
    """Compiles the forward and backward passes, and changes nothing."""
    state = harness.bits(model)
    harness.plain_backward(model, harness.batch(0))
    torch.set_rng_state(state.pop("random state"))
    model.load_state_dict(state)
    model.zero_grad()


def compile_blocks(model, options, in_place):
    for index, block in enumerate(model.blocks):
        if in_place:
            block.compile(**options)
        else:
            model.blocks[index] = torch.compile(block, **options)
    return model


def compile_forward(model, options):
    model.forward = torch.compile(model.forward, **options)
    return model


WAYS = {
    "wrapper": lambda model, options: torch.compile(model, **options),
    "in-place": lambda model, options: model.compile(**options) or model,
    "forward": compile_forward,
    "wrapped-blocks": partial(compile_blocks, in_place=False),
    "in-place-blocks": partial(compile_blocks, in_place=True),
}


def loop(way, order, options=QUICK, backward=harness.plain_backward, graphs=None):
    """`graphs` is given the number of graphs that each run compiled."""

    def train(run):
        torch.compiler.reset()
        counters.clear()
        optimizer = sgd(run.model)
        compiled = None if order == "watch-first" else WAYS[way](run.model, options)
        if order.startswith("warm"):
            warm_up(compiled)
        with run.watch(run.model if compiled is None or order.endswith("inner") else compiled, optimizer):
            compiled = WAYS[way](run.model, options) if compiled is None else compiled
            for data in run.batches():
                optimizer.zero_grad()
                backward(compiled, data)
                optimizer.step()
        if graphs is not None:
            graphs.append(counters["stats"]["unique_graphs"])

    return train


def assert_compiled_works(way, order, build, options=QUICK):
    graphs = []
    run = assert_works(loop(way, order, options, graphs=graphs), build)
    assert graphs[0] > 0 and set(graphs) == {graphs[0]}
    assert run.watcher.report().replayed and run.record(0).replayed


@pytest.mark.parametrize("order", ["watch-first", "compile-first", "compile-first-inner", "warm", "warm-inner"])
def test_wrapper(order):
    assert_compiled_works("wrapper", order, Net)


@pytest.mark.parametrize("order", ["watch-first", "warm-inner"])
def test_wrapper_of_a_built_in_module(order):
    assert_compiled_works("wrapper", order, harness.sequential)


@pytest.mark.parametrize("way", ["in-place", "forward", "wrapped-blocks", "in-place-blocks"])
@pytest.mark.parametrize("order", ["watch-first", "warm"])
def test_other_ways_to_compile(way, order):
    assert_compiled_works(way, order, Net)


def test_inductor():
    assert_compiled_works("wrapper", "watch-first", partial(Net, dropout=0.0, depth=3), INDUCTOR)


def test_inductor_keeps_its_bits_with_dropout_and_bfloat16():
    train = loop("wrapper", "compile-first", INDUCTOR, harness.autocast_backward(torch.bfloat16))
    assert harness.assert_unchanged(train, partial(Net, depth=1)).watcher.report().replayed


def test_accumulation():
    backward = harness.accumulated_backward(2)
    assert_works(loop("wrapper", "compile-first", backward=backward), backward=backward)


class Outputs(Net):
    """Returns its loss, and twice the transposed logits that the loss is made from."""

    def forward(self, x, y):
        logits = super().forward(x).T
        torch._dynamo.graph_break()
        return F.cross_entropy(logits.T, y), logits, logits


def test_outputs_that_are_made_from_one_another():
    def backward(model, data):
        loss, logits, _ = model(*data)
        (loss + 0.1 * logits[0].square().mean()).backward()

    assert_works(loop("wrapper", "compile-first", {"backend": "aot_eager"}, backward), Outputs, backward)


def test_output_is_a_view_that_is_changed_in_place():
    class Transposes(Net):
        def forward(self, x):
            return super().forward(x).clone().T

    def backward(model, data):
        F.cross_entropy(model(data[0]).div_(2).T, data[1]).backward()

    assert_works(loop("in-place-blocks", "compile-first", backward=backward), Transposes, backward)


def test_gradient_scaler():
    def train(run):
        torch.compiler.reset()
        optimizer, scaler = sgd(run.model), torch.amp.GradScaler("cpu", 2.0**22)
        compiled = torch.compile(run.model, **QUICK)
        with run.watch(compiled, optimizer):
            for data in run.batches():
                harness.scaled_step(compiled, optimizer, scaler, data)

    assert_works(train, harness.batchwise_net, harness.autocast_backward(torch.float16), 5e-3)


@pytest.mark.parametrize("way", ["wrapper", "in-place-blocks"])
def test_compiled_in_mid_run(way):
    def train(run):
        torch.compiler.reset()
        optimizer, model = sgd(run.model), run.model
        with run.watch(model, optimizer):
            for step, data in enumerate(run.batches()):
                model = WAYS[way](model, QUICK) if step == 3 else model
                plain_step(model, optimizer, data)

    assert_works(train)


def test_compiled_optimizer():
    def train(run):
        torch.compiler.reset()
        optimizer = sgd(run.model)
        step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
        with run.watch(run.model, optimizer):
            for data in run.batches():
                optimizer.zero_grad()
                harness.plain_backward(run.model, data)
                step()

    assert_works(train)


class CompilesAMethod(Net):
    def forward(self, x):
        return self.head(self.trunk(self.dropout(self.norm(self.stem(x)))))

    def trunk(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Decorated(CompilesAMethod):
    trunk = torch.compile(CompilesAMethod.trunk, **QUICK)


@pytest.mark.parametrize("build", [CompilesAMethod, Decorated])
def test_compiled_method_inside_an_eager_forward(build):
    graphs = []

    def eagerly(model, data):
        with torch.compiler.set_stance("force_eager"):
            harness.plain_backward(model, data)

    def train(run):
        torch.compiler.reset()
        counters.clear()
        if build is CompilesAMethod:
            run.model.trunk = torch.compile(run.model.trunk, **QUICK)
        optimizer = sgd(run.model)
        with run.watch(run.model, optimizer):
            for data in run.batches():
                plain_step(run.model, optimizer, data)
        graphs.append(counters["stats"]["unique_graphs"])

    assert_works(train, build, eagerly)
    assert graphs == [1, 1, 1]


def test_compiled_function_inside_an_eager_forward():
    def train(run):
        torch.compiler.reset()
        run.model.run_block = torch.compile(harness.call_block, **QUICK)
        optimizer = sgd(run.model)
        with run.watch(run.model, optimizer):
            for data in run.batches():
                plain_step(run.model, optimizer, data)

    assert assert_works(train).record(0).replayed


def test_checkpoints_and_evaluation():
    def backward(model, data):
        with torch.no_grad():
            model.eval()(data[0] * 100)
        harness.plain_backward(model.train(), data)

    def train(run):
        run.model.run_block = partial(checkpoint, use_reentrant=False)
        loop("wrapper", "compile-first-inner", backward=backward, graphs=graphs)(run)

    graphs = []
    assert_works(train, partial(Net, depth=3))
    assert graphs == [2, 2, 2]


def loss_function_loop(tracked):
    def train(run):
        torch.compiler.reset()
        optimizer, loss = sgd(run.model), torch.compile(partial(loss_of, run.model), **QUICK)
        with run.watch(run.model, optimizer) as watcher:
            loss = watcher.track(loss) if watcher and tracked else loss
            for data in run.batches():
                optimizer.zero_grad()
                loss(data).backward()
                optimizer.step()

    return train


def test_tracked_function():
    assert assert_works(loss_function_loop(tracked=True)).watcher.report().replayed


def test_untracked_function_is_not_reported_as_healthy():
    unwatched = Run(watched=False)
    loss_function_loop(tracked=False)(unwatched)
    expected, run = harness.bits(unwatched.model), Run()
    loss_function_loop(tracked=False)(run)
    harness.assert_same_bits(harness.bits(run.model), expected)
    report = run.watcher.report()
    assert not report.ok
    assert ["watcher.track" in note for note in report.notes] == [True]


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_nan_origin_on_an_unrecorded_step(micro_batches):
    run = Run(harness.Tripwire)
    optimizer, compiled = sgd(run.model), torch.compile(run.model, **QUICK)
    counters.clear()
    with run.watch(compiled, optimizer):
        for step, data in enumerate(run.batches()):
            optimizer.zero_grad()
            for part in split(harness.trip(data) if step == 3 else data, micro_batches):
                harness.plain_backward(compiled, part)
            optimizer.step()
    harness.assert_tripped(run.watcher, 3)
    assert counters["stats"]["unique_graphs"] == 1


def test_check_and_fix_take_a_compiled_model():
    compiled = torch.compile(harness.initialised(Net, faulty=True), **QUICK)
    counters.clear()
    repair = initwatch.fix(compiled, partial(loss_of, compiled, harness.batch(0)))
    assert (repair.before.findings[0].cause, repair.after.ok) == ("init", True)
    assert "blocks.0.linear.weight" in repair.changed
    assert counters["stats"]["unique_graphs"] == 0


def test_a_replay_is_freed_without_the_garbage_collector():
    """It holds copies of the step's inputs."""

    def alive():
        return sum(type(thing) in (Sandbox, Snapshot) for thing in gc.get_objects())

    torch.compiler.reset()
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 3))
    compiled, counts = torch.compile(model, **QUICK), []
    with initwatch.watch(compiled, every=1) as watcher:
        compiled(torch.randn(16, 8)).square().mean().backward()
        gc.collect()
        gc.disable()
        try:
            for _ in range(4):
                compiled(torch.randn(16, 8)).square().mean().backward()
                counts.append(alive())
        finally:
            gc.enable()
    assert watcher.report().replayed and counts == [counts[0]] * 4
