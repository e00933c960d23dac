"""Real processes: the order of imports, tracebacks through a watched model, and programs that start others."""

import socket

import pytest
from runner.commands import LOGS, SCRIPTS, initwatch_run, python, write


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.mark.parametrize("first", ["", "from initwatch import watch"])
def test_torch_is_imported_by_the_script_and_errors_show_no_frame_of_ours(first):
    script = write(f"""
        import os
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "2"
        {first}
        import torch
        print(torch.get_num_threads() == min(2, os.cpu_count()), type(torch.__loader__).__name__)
        model = torch.nn.Sequential(torch.nn.Linear(4, 2))
        for width in (4, 4, 4, 5):
            model(torch.randn(8, width)).square().mean().backward()
            model[0].bias.data -= 0.1 * model[0].bias.grad
    """)
    outcome = initwatch_run(script)
    assert (outcome.status, outcome.stdout, list(outcome.runs)) == (1, "True SourceFileLoader\n", ["model"])
    frames = [line for line in outcome.stderr.splitlines() if line.startswith('  File "')]
    assert script in frames[0]
    assert all("torch/nn/" in frame for frame in frames[1:])
    assert outcome.stderr.index("RuntimeError: mat1") < outcome.stderr.index("tensorboard --logdir")


def assert_one_run_from_all_ranks(outcome):
    assert outcome.status == 0, outcome.stderr
    (report,) = outcome.runs.values()
    assert report.findings[0].cause == "init"
    assert report.notes == ()  # one would name a rank that is not watched
    assert outcome.stderr.count(": watched ") == 1
    assert outcome.stderr.count("tensorboard --logdir") == 1
    assert "not seen to train" not in outcome.stderr


def test_torchrun():
    script = write(f"""
        import sys
        sys.path.append({str(SCRIPTS)!r})
        from common import *
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(network(broken=True))
        train(model)
        torch.distributed.destroy_process_group()
    """)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = ["-m", "initwatch", "run", "--log-dir", LOGS, script]
    assert_one_run_from_all_ranks(python(*torchrun, f"--master-port={free_port()}", *command))


@pytest.mark.parametrize(("strategy", "options"), [("ddp", []), ("ddp_fork", []), ("ddp_spawn", ["--steps", "5"])])
def test_lightnings_launchers(strategy, options):
    script = [SCRIPTS / "with_lightning.py", "--broken", "--devices=2", f"--strategy={strategy}"]
    assert_one_run_from_all_ranks(initwatch_run(*options, *script))
