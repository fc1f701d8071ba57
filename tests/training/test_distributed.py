import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from forked_python import ForkedPython
from synthetic_data import QUICK_OVERRIDES

import curlrun
from curlrun.training.distributed import ProcessGroup

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def create_loopback_environment():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}


def create_rank_environments():
    environment = os.environ | create_loopback_environment() | {"WORLD_SIZE": "2"}
    return [environment | {"RANK": rank} for rank in "01"]


def start_ranks(*arguments):
    """Start two ranks without torchrun, which would terminate one when the other exits."""
    return [ForkedPython(*arguments, env=environment) for environment in create_rank_environments()]


def test_two_ranks_match_single_process_gradients():
    for process in start_ranks(Path(__file__).with_name("rank_gradients.py")):
        stdout, stderr = process.communicate(timeout=200)
        assert "of 2 agrees in 17 cases" in stdout, stderr


def test_torchrun_creates_one_directory_and_one_wandb_run():
    environment = create_loopback_environment()
    command = [
        *TORCHRUN,
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={environment['MASTER_PORT']}",
    ]
    process = subprocess.run(
        [*command, "-m", "curlrun", *QUICK_OVERRIDES, "wandb.mode=offline"],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert process.returncode == 0, process.stderr
    [run_directory] = Path("outputs/digits").iterdir()
    assert '"processes": 2' in (run_directory / "results.json").read_text()
    assert len(list(Path().rglob("*.wandb"))) == 1


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="lists threads as Linux does")
def test_process_group_threads_end_with_run():
    threads = "[file.read_text() for file in pathlib.Path('/proc/self/task').glob('*/comm')]"
    script = f"import pathlib, curlrun; curlrun.run(*{QUICK_OVERRIDES}, folder='run'); print('Threads:', {threads})"
    # New interpreters, because a module that is imported during the run can keep a reference to the group.
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "-c", script]
    processes = [subprocess.Popen(command, env=environment, **options) for environment in create_rank_environments()]
    for process in processes:
        output = process.communicate(timeout=100)[0]
        assert process.returncode == 0, output
        assert "gloo" not in output.split("Threads:")[1], output


@pytest.mark.parametrize("signal_method", ["kill", "terminate"])
def test_rank_exit_stops_other_rank_and_run_resumes(signal_method):
    main_rank, worker_rank = start_ranks(
        "-m", "curlrun", *QUICK_OVERRIDES, "train.steps=400", "train.checkpoint_seconds=0", "hydra.run.dir=run"
    )
    while not Path("run/checkpoint.previous.safetensors").exists():
        assert main_rank.poll() is None
        time.sleep(0.01)
    getattr(worker_rank, signal_method)()
    output = "".join(main_rank.communicate(timeout=60))
    worker_rank.communicate(timeout=60)
    assert main_rank.returncode != 0
    assert "resume=" in output
    assert "Traceback" not in output
    if signal_method == "terminate":
        for process in start_ranks("-m", "curlrun", "resume=run", "train.checkpoint_seconds=null"):
            output = process.communicate(timeout=200)
            assert process.returncode == 0, output


def test_torchrun_trains_on_two_hosts():
    names = [f"curlrun{os.getpid()}{suffix}" for suffix in "ab"]

    def run_ip_command(arguments):
        return subprocess.run(["ip", *arguments.split()], capture_output=True).returncode

    if not shutil.which("ip") or run_ip_command(f"netns add {names[0]}"):
        pytest.skip("cannot make network namespaces")
    try:
        assert not run_ip_command(f"netns add {names[1]}")
        assert not run_ip_command(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        hosts = []
        for node_rank, name in enumerate(names):
            assert not any(
                run_ip_command(f"-n {name} {step}")
                for step in (f"addr add 10.77.0.{node_rank + 1}/24 dev wire", "link set wire up", "link set lo up")
            )
            command = [
                *TORCHRUN,
                "--nnodes=2",
                f"--node-rank={node_rank}",
                "--master-addr=10.77.0.1",
                "-m",
                "curlrun",
                *QUICK_OVERRIDES,
            ]
            hosts.append(
                subprocess.Popen(
                    ["ip", "netns", "exec", name, *command], env=os.environ | {"GLOO_SOCKET_IFNAME": "wire"}
                )
            )
        assert [host.wait(timeout=200) for host in hosts] == [0, 0]
    finally:
        for name in names:
            run_ip_command(f"netns delete {name}")
    [results] = Path().rglob("results.json")
    assert '"processes": 2' in results.read_text()


def test_collective_error_is_shown_and_logged(run, monkeypatch):
    def raise_nccl_error(*_):
        raise RuntimeError("NCCL error: invalid usage\nDuplicate GPU detected")

    monkeypatch.setattr(torch.distributed, "all_reduce", raise_nccl_error)
    monkeypatch.setattr(ProcessGroup, "average_gradients", lambda *_: ProcessGroup(0, 2).reduce_max(0))
    with pytest.raises(curlrun.CurlrunError, match=r"\(NCCL error: invalid usage\)"):
        run(folder="run")
    assert "Duplicate GPU detected" in Path("run/run.log").read_text()
