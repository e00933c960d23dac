"""Two gloo processes on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from setups import harness
from setups.fitting import batchwise_module, loader, trainer_for

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
LAUNCH_TIMEOUT = 600


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_cases_under_torchrun(tmp_path):
    """Starting processes is slow, so one launch runs all of on_each_rank.py."""
    torchrun = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    cases = ["pytest", str(Path(__file__).with_name("on_each_rank.py")), "-qx", "--tb=short", "-p", "no:cacheprovider"]
    if torch.__version__ < "2.7":  # its fully_shard needs a GPU
        cases += ["-k", "not fsdp2 and not tensor_parallel and not model-parallel"]
    result = subprocess.run(
        [sys.executable, "-m", *torchrun, "-m", *cases],
        env=os.environ | LOOPBACK | {"SHARED_DIRECTORY": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=LAUNCH_TIMEOUT,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_ddp_spawn_hands_its_results_to_the_main_process(monkeypatch):
    for name, value in (LOOPBACK | {"MASTER_PORT": str(free_port())}).items():
        monkeypatch.setenv(name, value)
    run = harness.Run(batchwise_module, faulty=True)
    trainer_for(run, {"fix": True}, strategy="ddp_spawn", devices=2).fit(run.model, loader())
    assert run.watcher.repair.before.findings[0].cause == "init"
    harness.assert_silent(run.watcher)
    assert run.watcher.report().step == harness.logged(run.log_dir).recorded_steps[-1] == 2
