"""Cases that test_distributed.py runs on both ranks of one torchrun launch."""

import os
import uuid
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning_fabric import Fabric
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy
from setups import harness
from setups import test_transformers as on_transformers
from setups.fitting import Manual, Module, batchwise_module, loader, trainer_for
from setups.harness import assert_silent, batchwise_net, loss_of, plain_step, sgd, split
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import initwatch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
RANK = int(os.environ["RANK"])


@pytest.fixture(scope="module", autouse=True)
def process_group():
    dist.init_process_group("gloo", timeout=timedelta(seconds=90))
    yield
    dist.destroy_process_group()


def from_each_rank(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


class Run(harness.Run):
    """Both ranks are given one log directory."""

    def __init__(self, build=batchwise_net, **options):
        name = from_each_rank(uuid.uuid4().hex)[0]
        super().__init__(build, log_dir=os.path.join(os.environ["SHARED_DIRECTORY"], name), **options)

    def record(self, step):
        dist.barrier()
        return super().record(step)


def assert_works(train, build=batchwise_net, **options):
    """The figures are compared with those of one process on the whole batch."""
    run = harness.assert_works(train, build, make_run=Run, **options)
    assert len(list(Path(run.log_dir).rglob("*initwatch*"))) == 1
    first, second = from_each_rank(run.watcher.report())
    assert first == second
    return run


def assert_ranks_equal(model):
    harness.assert_same_bits(*from_each_rank({name: harness.bits(model)[name] for name in model.state_dict()}))


def share(data):
    return split(data, 2)[RANK]


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full((1, harness.FEATURES), 0.1))

    def forward(self, x):
        return x + self.weight


def sharded(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (2,))
    for module in model.modules():
        if isinstance(module, harness.Block):
            fully_shard(module, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def compiled_ddp(model):
    torch.compiler.reset()
    return torch.compile(DistributedDataParallel(model), backend="aot_eager")


def ddp_of_compiled(model):
    torch.compiler.reset()
    return DistributedDataParallel(torch.compile(model, backend="aot_eager"))


WRAPS = {
    "ddp": DistributedDataParallel,
    "ddp-bucket-views": partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "ddp-static-graph": partial(DistributedDataParallel, static_graph=True),
    "ddp-find-unused": partial(DistributedDataParallel, find_unused_parameters=True),
    "compiled-ddp": compiled_ddp,
    "ddp-of-compiled": ddp_of_compiled,
    "fsdp2": sharded,
    "fsdp2-replicated": lambda model: sharded(model, init_device_mesh("cpu", (2, 1), mesh_dim_names=("copy", "shard"))),
}
MAIN_WRAPS = ["ddp", "fsdp2"]


def loop(wrap, *, watches_inner=False, spoil=lambda step, data: data, **options):
    def train(run):
        model = WRAPS[wrap](run.model)
        optimizer = sgd(model)
        with run.watch(run.model if watches_inner else model, optimizer, **options):
            for step, data in enumerate(run.batches()):
                plain_step(model, optimizer, spoil(step, share(data)))

    return train


@pytest.mark.parametrize("wrap", WRAPS)
def test_figures_are_those_of_the_whole_batch(wrap):
    assert_works(loop(wrap))


@pytest.mark.parametrize("wrap", ["ddp", "compiled-ddp"])
def test_watching_the_model_inside_the_wrapper(wrap):
    assert_works(loop(wrap, watches_inner=True))


@pytest.mark.parametrize("wrap", ["ddp", "compiled-ddp"])
def test_buffers_and_dropout_keep_their_bits(wrap):
    harness.assert_unchanged(loop(wrap), harness.Net, Run)


@pytest.mark.parametrize("wrap", MAIN_WRAPS)
def test_whole_model_figures_and_update_ratios(wrap):
    run = Run()
    loop(wrap)(run)
    before, after = (harness.restored(batchwise_net, run.states[step]) for step in (0, 1))
    harness.plain_backward(before, harness.batch(0))
    weights = {name: p for name, p in before.named_parameters() if name.endswith("weight")}
    total = torch.cat([weight.grad.flatten() for weight in weights.values()]).norm().item()
    assert run.record(0).grad_norm == pytest.approx(total, 1e-3)
    for name, weight in weights.items():
        ratio = ((after.get_parameter(name) - weight).norm() / weight.norm()).item()
        assert run.record(0).layers[name.removesuffix(".weight")].update_ratio == pytest.approx(ratio, 1e-3)


@pytest.mark.parametrize("wrap", MAIN_WRAPS)
def test_accumulation_without_synchronising(wrap):
    def train(run):
        model = WRAPS[wrap](run.model)
        optimizer = sgd(model)
        with run.watch(model, optimizer):
            for data in run.batches():
                optimizer.zero_grad()
                for is_last, part in enumerate(split(share(data), 2)):
                    if wrap == "fsdp2":
                        model.set_requires_gradient_sync(bool(is_last))
                    with model.no_sync() if wrap == "ddp" and not is_last else nullcontext():
                        (loss_of(model, part) / 2).backward()
                optimizer.step()

    assert_works(train)


def test_gradient_scaler():
    def train(run):
        model, scaler = DistributedDataParallel(run.model), torch.amp.GradScaler("cpu", 2.0**22)
        optimizer = sgd(model)
        with run.watch(model, optimizer):
            for data in run.batches():
                harness.scaled_step(model, optimizer, scaler, share(data))

    assert_works(train, backward=harness.autocast_backward(torch.float16), tolerance=5e-3)


def test_nan_in_one_ranks_data_under_a_gradient_scaler():
    run, scaler = Run(), torch.amp.GradScaler("cpu", 256.0)
    model = DistributedDataParallel(run.model)
    optimizer = sgd(model)
    with run.watch(model, optimizer):
        for step, (x, y) in enumerate(map(share, run.batches(range(6)))):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, (x * torch.nan if (step, RANK) == (3, 1) else x, y))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    finding = harness.non_finite_finding(run.watcher)
    assert (finding.rank, finding.step, finding.cause, finding.cleared_step) == (1, 3, "data", 4)


@pytest.mark.parametrize("wrap", [*MAIN_WRAPS, "compiled-ddp"])
@pytest.mark.parametrize("step", [0, 3, 4])
def test_nan_made_on_one_rank(wrap, step):
    run = Run(harness.Tripwire)
    loop(wrap, spoil=lambda at, data: harness.trip(data) if (at, RANK) == (step, 1) else data)(run)
    finding = harness.non_finite_finding(run.watcher) if wrap == "fsdp2" else harness.assert_tripped(run.watcher, step)
    assert (finding.rank, finding.step) == (1, step)
    assert "on rank 1" in finding.message


@pytest.mark.parametrize("wrap", MAIN_WRAPS)
def test_nan_in_one_ranks_data(wrap):
    run = Run()
    loop(wrap, spoil=lambda at, data: (data[0] * torch.nan, data[1]) if (at, RANK) == (3, 1) else data)(run)
    finding = harness.non_finite_finding(run.watcher)
    assert (finding.rank, finding.step, finding.cause) == (1, 3, "data")


@pytest.mark.parametrize("wrap", MAIN_WRAPS)
def test_stop_on_stops_every_rank(wrap):
    run = Run(faulty=True)
    with pytest.raises(initwatch.TrainingStopped):
        loop(wrap, stop_on="warning")(run)
    assert list(run.states) == [0]


@pytest.mark.parametrize(
    ("wrap", "repair"),
    [
        ("ddp", initwatch.fix),
        ("fsdp2", initwatch.fix),
        ("ddp", initwatch.initialize),
        ("fsdp2", initwatch.initialize),
    ],
)
def test_repair_leaves_the_ranks_equal(wrap, repair):
    run = Run(faulty=True)
    model = WRAPS[wrap](run.model)
    torch.manual_seed(RANK)
    assert repair(model, partial(loss_of, model, share(harness.batch(0)))).after.ok
    assert_ranks_equal(model)
    upper, lower = harness.bits(run.model)["blocks.0.linear.weight"].chunk(2)
    assert not upper.equal(lower)
    optimizer = sgd(model)
    with run.watch(model, optimizer):
        for data in run.batches():
            plain_step(model, optimizer, share(data))
    assert_silent(run.watcher)
    assert_ranks_equal(model)


def test_fsdp2_fix_after_an_evaluation_has_left_the_weights_gathered():
    model, data = sharded(Run(faulty=True).model), share(harness.batch(0))
    with torch.no_grad():
        loss_of(model, data)
    assert initwatch.fix(model, partial(loss_of, model, data)).after.ok
    assert_ranks_equal(model)


@pytest.mark.parametrize("wrap", [*MAIN_WRAPS, "ddp-static-graph"])
def test_check_changes_nothing(wrap):
    states = []
    for checks in (False, True):
        model = WRAPS[wrap](harness.initialised(batchwise_net))
        if checks:
            assert initwatch.check(model, partial(loss_of, model, share(harness.batch(9)))).ok
        plain_step(model, sgd(model), share(harness.batch(0)))
        states.append(harness.bits(model))
    harness.assert_same_bits(*states)


def test_ranks_that_take_different_branches():
    def train(run):
        skipped = run.model.blocks[RANK]
        run.model.run_block = lambda block, x: x if block is skipped else block(x)
        loop("ddp-find-unused")(run)

    run = harness.assert_unchanged(train, batchwise_net, Run)
    assert {"blocks.0.linear", "blocks.1.linear"} <= set(run.watcher.report().layers)


@pytest.mark.parametrize("wrap", MAIN_WRAPS)
@pytest.mark.parametrize("failing", [0, 1])
def test_one_ranks_watcher_fails(wrap, failing):
    unwatched, run = Run(watched=False), Run()
    loop(wrap)(unwatched)

    def break_the_watcher(step, data):
        if (step, RANK) == (2, failing):
            run.watcher._engine.judge = None
        return data

    loop(wrap, spoil=break_the_watcher)(run)
    harness.assert_same_bits(harness.bits(run.model), harness.bits(unwatched.model))
    report = run.watcher.report()
    if failing == RANK:
        assert ["Watching stopped" in note for note in report.notes] == [True]
    else:
        assert (report.ok, report.step) == (True, 4)
        assert ["1 of 2 ranks" in note for note in report.notes] == [True]
        assert (report.layers["head"].weight_grad_norm is None) == (wrap == "fsdp2")


@pytest.mark.parametrize("watching", [0, 1])
def test_only_one_rank_watches(watching):
    run = Run(faulty=True, watched=watching == RANK)
    loop("ddp")(run)
    if run.watched:
        assert [(finding.cause, finding.step) for finding in run.watcher.findings] == [("init", 0)]
        assert ["1 of 2 ranks" in note for note in run.watcher.report().notes] == [True]


def test_all_ranks_watch_after_only_one_has():
    loop("ddp")(Run(watched=RANK == 0))
    assert_works(loop("ddp"))


def test_fsdp2_with_a_shard_that_is_empty_on_one_rank():
    def build():
        return nn.Sequential(Shift(), batchwise_net())

    assert_works(loop("fsdp2"), build)
    run = Run(build)
    loop("fsdp2", spoil=lambda at, data: (data[0] * torch.nan, data[1]) if (at, RANK) == (3, 1) else data)(run)
    assert harness.non_finite_finding(run.watcher).rank == 1


def test_fsdp2_in_mixed_precision_with_checkpoints():
    def train(run):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for index, block in enumerate(run.model.blocks):
            run.model.blocks[index] = checkpoint_wrapper(block)
        model = sharded(run.model, mp_policy=policy)
        optimizer = sgd(model)
        with run.watch(model, optimizer):
            for data in run.batches():
                plain_step(model, optimizer, share(data))

    def in_bfloat16(model, data):
        harness.plain_backward(model.bfloat16(), (data[0].bfloat16(), data[1]))

    assert_works(train, backward=in_bfloat16, tolerance=2e-2)


def test_compiled_fsdp2_is_not_reported_as_healthy():
    run = Run()
    for block in run.model.blocks:
        block.compile(backend="eager")
    loop("fsdp2")(run)
    report = run.watcher.report()
    assert not report.ok
    assert ["its weights are sharded" in note for note in report.notes] == [True]


@pytest.mark.parametrize("watches_inner", [False, True])
def test_fsdp1_is_refused_once(caplog, watches_inner):
    run = Run()
    model = FullyShardedDataParallel(run.model, device_id=torch.device("cpu"))
    optimizer = sgd(model)
    with run.watch(run.model if watches_inner else model, optimizer):
        for data in map(harness.batch, range(3)):
            plain_step(model, optimizer, share(data))
    report = run.watcher.report()
    assert not report.ok and not report.layers
    assert ["FullyShardedDataParallel cannot be measured" in note for note in report.notes] == [True]
    assert sum(from_each_rank(caplog.text.count("cannot be measured"))) == 1


@pytest.mark.parametrize("with_fsdp2", [False, True])
def test_tensor_parallelism_is_refused(with_fsdp2):
    run, mesh = Run(), init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    plan = {"blocks.0.linear": ColwiseParallel(), "blocks.1.linear": RowwiseParallel()}
    model = parallelize_module(run.model, mesh["tensor"], plan)
    model = fully_shard(model, mesh=mesh["data"]) if with_fsdp2 else model
    with run.watch(model, sgd(model)):
        harness.assert_detached(model)
    assert ["tensor parallelism cannot be measured" in note for note in run.watcher.report().notes] == [True]


def test_fabric():
    def train(run):
        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        model, optimizer = fabric.setup(run.model, sgd(run.model))
        with run.watch(model, optimizer):
            for data in run.batches():
                optimizer.zero_grad()
                fabric.backward(loss_of(model, share(data)))
                optimizer.step()

    assert_works(train)


class Sharded(Module):
    def __init__(self):
        super().__init__(norm=False, dropout=0.0)

    def configure_model(self):
        for module in (self.stem, self.norm, *self.blocks, self.head):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


STRATEGIES = {
    "ddp": (partial(DDPStrategy, process_group_backend="gloo"), batchwise_module),
    "model-parallel": (partial(ModelParallelStrategy, 2, 1, process_group_backend="gloo"), Sharded),
}


def fit(strategy, run, callback_options=None, **options):
    options |= {"strategy": STRATEGIES[strategy][0](), "devices": 2, "use_distributed_sampler": False}
    trainer = trainer_for(run, callback_options, **options)
    trainer.fit(run.model, loader(micro_batches=trainer.accumulate_grad_batches, rank=RANK, ranks=2))
    return trainer


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_lightning(strategy, micro_batches):
    assert_works(partial(fit, strategy, accumulate_grad_batches=micro_batches), STRATEGIES[strategy][1])


def test_lightning_with_manual_optimisation():
    assert_works(partial(fit, "ddp"), partial(Manual, norm=False, dropout=0.0))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_lightning_nan_in_one_ranks_data(strategy):
    run = Run(STRATEGIES[strategy][1])
    run.model.on_after_batch_transfer = lambda data, _: (
        (data[0] * torch.nan, data[1]) if (run.model.global_step, RANK) == (3, 1) else data
    )
    fit(strategy, run)
    finding = harness.non_finite_finding(run.watcher)
    assert (finding.rank, finding.step, finding.cause) == (1, 3, "data")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_lightning_fix_leaves_the_ranks_equal(strategy):
    run = Run(STRATEGIES[strategy][1], faulty=True)
    torch.manual_seed(RANK)
    fit(strategy, run, {"fix": True})
    assert run.watcher.repair.changed
    assert_silent(run.watcher)
    assert_ranks_equal(run.model)


def test_lightning_stop_on_and_no_logger():
    run = Run(batchwise_module, faulty=True)
    assert fit("ddp", run, {"stop_on": "warning"}, logger=False).global_step == 1
    assert len(list(Path(run.log_dir).rglob("events*"))) == 1


@pytest.mark.parametrize("fixes", [False, True])
def test_transformers_trainer(fixes):
    run = on_transformers.Run(faulty=True, log_dir=Run().log_dir)
    trainer = on_transformers.train(run, {"fix": fixes, "stop_on": "warning"}, ddp_backend="gloo")
    (assert_silent if fixes else on_transformers.assert_init_fault)(run.watcher)
    assert trainer.state.global_step == (harness.STEPS if fixes else 1)
    assert_ranks_equal(run.model)
    assert len(list(Path(run.log_dir).rglob("events*"))) == 1
