"""Each test fails when torch or Lightning changes a private name that initwatch relies on."""

import copy
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning_fabric import Fabric
from pytorch_lightning.strategies.strategy import _ForwardRedirection
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import distribute_tensor, init_device_mesh
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import initwatch
from initwatch.capture import compat as private

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class SeesFunctions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class SeesOperations(private.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def process_group():
    store = dist.HashStore()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if Path("/sys/class/net/lo").exists() else "lo0")
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def distributed_ones():
    return distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,)))


def during_backward(probe, run=lambda output, x, weight: output.backward()):
    """What `probe(weight)` returns from inside the backward pass that `run` makes."""
    x, weight, results = torch.ones(2, requires_grad=True), nn.Parameter(torch.ones(2)), []
    hidden = x * weight
    hidden.register_hook(lambda _: results.append(probe(weight)))
    run(hidden.sum(), x, weight)
    return results[0]


def test_no_other_file_imports_or_names_a_private_module():
    sources = (path for path in Path(initwatch.__file__).parent.rglob("*.py") if path.name != "compat.py")
    pattern = re.compile(r"\b(torch|lightning|transformers)(\.\w+)*(\.| import )_[A-Za-z]")
    assert [path.name for path in sources if pattern.search(path.read_text(encoding="utf-8"))] == []


def test_call_override_replaces_the_call_and_stays_out_of_copies():
    layer = nn.Identity()
    vars(layer)[private.CALL_OVERRIDE] = lambda x: "overridden"
    assert (layer(1), copy.deepcopy(layer)(1)) == ("overridden", 1)


def test_compile_uses_the_call_override():
    layer = nn.Identity()
    layer.compile(backend="eager")
    assert private.is_compiled_function(vars(layer)[private.CALL_OVERRIDE])


def test_plain_call_runs_the_hooks_but_not_the_override():
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, args, output: output + 1)
    vars(layer)[private.CALL_OVERRIDE] = lambda x: "overridden"
    assert private.plain_call(layer)(1) == 2


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: torch.compile(layer, backend="eager"),
        lambda layer: Fabric(accelerator="cpu").setup(layer),
        checkpoint_wrapper,
        lambda layer: FullyShardedDataParallel(layer, device_id=torch.device("cpu")),
    ],
    ids=["compile", "fabric", "checkpoint", "fsdp1"],
)
def test_wrapped_attributes(wrap, process_group):
    layer = nn.Linear(2, 2)
    assert [child for name, child in wrap(layer).named_children() if name in private.WRAPPED_ATTRIBUTES] == [layer]


@pytest.mark.parametrize(
    ("mode", "without"),
    [
        (SeesFunctions, private.without_function_modes),
        (SeesFunctions, private.without_modes),
        (SeesOperations, private.without_modes),
        (SeesFunctions, private.unobserved),
        (SeesOperations, private.unobserved),
    ],
)
def test_hiding_from_modes(mode, without):
    x = torch.ones(2)
    with mode() as watching:
        with without():
            x.exp()
        x.sin()
    assert ["sin" in str(function) for function in watching.seen] == [True]


def test_unobserved_leaves_distributed_tensors_working(process_group):
    tensor = distributed_ones()
    with SeesOperations(), private.unobserved():
        assert tensor.detach().to_local().tolist() == [1, 1]


def test_tree_map_only():
    assert private.tree_map_only(int, str, ({"a": [1]}, 2.0)) == ({"a": ["1"]}, 2.0)


def test_backward_id():
    first, second = (during_backward(lambda _: private.backward_id()) for _ in range(2))
    assert private.backward_id() == -1
    assert len({-1, first, second}) == 3


def test_own_parameters_and_buffers_are_the_live_tables():
    layer, weight, mean = nn.BatchNorm1d(2), nn.Parameter(torch.ones(2)), torch.ones(2)
    private.own_parameters(layer)["weight"], private.own_buffers(layer)["running_mean"] = weight, mean
    assert layer.weight is weight and layer.running_mean is mean


def test_version():
    x = torch.ones(2)
    before = private.version(x)
    assert private.version(x.zero_()) > before


def test_base():
    x = torch.ones(2, 2)
    assert private.base(x) is None and private.base(x.T[0]) is x


def test_transforms():
    seen = []

    def probe(x):
        seen.append((private.is_transformed(x), private.inside_transform()))
        return x

    torch.vmap(probe)(probe(torch.ones(2)))
    assert seen == [(False, False), (True, True)]


def test_inside_custom_function():
    seen = []

    def probe(x):
        seen.append(private.inside_custom_function())
        return x * 2

    x = torch.ones(2, requires_grad=True)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            probe(x)
    checkpoint(probe, x, use_reentrant=True)
    assert seen == [False, False, False, True]


def test_is_collective(process_group):
    from torch.distributed._functional_collectives import all_reduce

    for communicate in (dist.all_reduce, lambda x: all_reduce(x, "sum", dist.group.WORLD) + 0):
        with SeesOperations() as mode:
            communicate(torch.ones(2))
        assert set(map(private.is_collective, mode.seen)) == {False, True}


def test_is_wrapper_subclass(process_group):
    assert private.is_wrapper_subclass(distributed_ones())
    assert not private.is_wrapper_subclass(nn.Parameter(torch.ones(2)))


def test_norms_are_taken_in_float32():
    tensors = [torch.tensor([3.0, 4.0]), torch.full((4,), 6e4, dtype=torch.float16)]
    assert [norm.item() for norm in private.norms(tensors)] == [5.0, 1.2e5]


def test_running_backward_node():
    assert private.running_backward_node() is None
    assert during_backward(lambda _: private.running_backward_node().name()) == "MulBackward0"


def test_is_compiled_wrapper_type():
    assert private.is_compiled_wrapper_type(type(torch.compile(nn.Identity(), backend="eager")))
    assert not private.is_compiled_wrapper_type(nn.Identity)


def test_is_compiled_function():
    def function(x):
        return x

    kinds = (function, torch.compile(function, backend="eager"), torch.compiler.disable(function))
    assert list(map(private.is_compiled_function, kinds)) == [False, True, False]


def test_is_compiled_node():
    functions = (torch.exp, torch.compile(lambda x: x.exp(), backend="aot_eager"))
    outputs = [function(torch.ones(2, requires_grad=True)) for function in functions]
    assert [private.is_compiled_node(output.grad_fn) for output in outputs] == [False, True]


def test_eager_only():
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    with private.eager_only():
        assert compiled(torch.zeros(())) == 0
    assert compiled(torch.zeros(())) == 1


@pytest.mark.parametrize("overflows", [False, True])
def test_fused_step_overflowed(overflows):
    weight, scaler, flags = nn.Parameter(torch.ones(2)), torch.amp.GradScaler("cpu"), []
    optimizer = torch.optim.Adam([weight], fused=True)
    optimizer.register_step_pre_hook(lambda *_: flags.append(bool(private.fused_step_overflowed(optimizer))))
    scaler.scale(weight.sum() * (1e38 if overflows else 1.0)).backward()
    scaler.step(optimizer)
    assert flags == [overflows]
    assert private.fused_step_overflowed(optimizer) is False


def test_is_fully_sharded(process_group):
    model = nn.Sequential(nn.Linear(2, 2))
    assert not private.is_fully_sharded(model[0])
    fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    assert private.is_fully_sharded(model[0])


def test_default_store(process_group):
    private.default_store().set("key", "value")
    assert private.default_store().get("key") == b"value"


def test_lightning_step_counts_batches_and_not_optimizers():
    class TwoOptimizers(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.automatic_optimization = nn.Parameter(torch.ones(2)), False

        def training_step(self, batch):
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.parameters()) for _ in range(2)]

    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    trainer.fit(TwoOptimizers(), [0, 1, 2])
    assert (private.lightning_step(trainer), trainer.global_step) == (3, 6)


def test_is_lightning_redirection():
    module = pl.LightningModule()
    module.training_step = lambda: None
    assert _ForwardRedirection()(lambda: private.is_lightning_redirection(module.forward), module, "training_step")
    assert not private.is_lightning_redirection(pl.LightningModule().forward)


def test_send_to_launching_process():
    trainer = pl.Trainer(accelerator="cpu", strategy="ddp_spawn", devices=2, logger=False)
    private.send_to_launching_process(trainer, "parcel")
    launcher = trainer.strategy.launcher
    assert "parcel" in launcher.get_extra_results(trainer).values()
    assert "self.get_extra_results(trainer)" in inspect.getsource(type(launcher))


def test_run_backward_is_where_backward_and_grad_end(monkeypatch):
    seen, x = [], torch.ones((), requires_grad=True)
    monkeypatch.setattr(
        torch.autograd, private.RUN_BACKWARD, lambda *args, **kwargs: seen.append((args, kwargs)) or (x,)
    )
    (2 * x).backward(retain_graph=True)
    torch.autograd.grad(2 * x, x, create_graph=True)
    assert [(args[2:4], len(args[4]), kwargs["accumulate_grad"]) for args, kwargs in seen] == [
        ((True, False), 0, True),
        ((True, True), 1, False),
    ]


def test_optimizer_steps_running():
    counts, optimizer = [], torch.optim.SGD([nn.Parameter(torch.ones(()))], 0.1)
    optimizer.step(lambda: counts.append(private.optimizer_steps_running()))
    assert (counts, private.optimizer_steps_running(), private.has_step_hooks(optimizer)) == ([1], 0, True)


def test_is_running():
    assert private.is_running(test_is_running) and not private.is_running(distributed_ones)


def test_copy_on_write_leaves_the_original():
    original = torch.ones(4)
    address = original.data_ptr()
    assert private.copy_on_write(original).mul_(2).sum() == 8
    assert (original.sum(), original.data_ptr()) == (4, address)


def test_sequence_numbers():
    expected = private.next_sequence_number()
    assert private.sequence_number((torch.ones((), requires_grad=True) * 2).grad_fn) == expected


@pytest.mark.parametrize("is_shown", sorted({private.SHOWS_UNPACK_HOOKS, False}))
def test_saved_never_runs_a_checkpoint_or_another_hook(is_shown, monkeypatch):
    monkeypatch.setattr(private, "SHOWS_UNPACK_HOOKS", is_shown)
    runs, unpacked, x, targets = [], [], torch.ones(2, requires_grad=True), torch.zeros(2)

    def loss(x):
        runs.append(x)
        return nn.functional.mse_loss(x, targets)

    with initwatch.watch(_model := nn.Linear(2, 2)):
        assert private.saved(checkpoint(loss, x, use_reentrant=False).grad_fn, "target") is None
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda kept: unpacked.append(kept) or kept):
            offloaded = loss(x)
            assert private.saved(offloaded.grad_fn, "target") is None
        assert private.saved(offloaded.grad_fn, "target") is None
        assert private.saved(loss(x).grad_fn, "target").equal(targets)
        assert (len(runs), unpacked) == (3, [])
        offloaded.backward()
    assert unpacked


def test_loss_scale_and_accumulation_hooks():
    scaler, weight = torch.amp.GradScaler("cpu", 8.0), nn.Parameter(torch.ones(()))
    scaler.scale(weight)
    weight.register_post_accumulate_grad_hook(print)
    assert private.loss_scale(scaler) == 8 and list(private.accumulation_hooks(weight).values()) == [print]


def test_it_is_known_whether_anything_was_compiled():
    script = """
import torch
from initwatch.capture.compat import may_have_compiled
model = torch.nn.Linear(2, 2)
torch.optim.AdamW(model.parameters()).step()
before = may_have_compiled()
torch.compile(model, backend=lambda graph, _: graph)
print(before, may_have_compiled())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "True"]


def test_a_name_that_torch_has_dropped_raises_only_when_it_is_used():
    missing = private._private("torch._C", "_no_such_name")
    with pytest.raises(AttributeError, match=r"has no torch\._C\._no_such_name"):
        missing()


def test_a_function_can_be_kept_from_the_compiler_without_a_wrapper():
    graphs = []

    def double(x):
        return 2 * x

    private.never_compile_frames_of(double)
    torch._dynamo.optimize(lambda graph, _: graphs.append(graph) or graph)(double)(torch.ones(2))
    assert graphs == []
