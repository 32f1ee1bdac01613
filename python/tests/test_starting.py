"""Whole programs, under each launcher, as a user runs them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import DEADLINE

SCRIPT = str(Path(__file__).with_name("script.py"))
RANKWISE = str(Path(sys.executable).with_name("rankwise"))


def output(*command: str, status: int = 0) -> str:
    ran = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=False)
    assert ran.returncode == status, ran.stdout + ran.stderr
    return ran.stdout + ran.stderr


def check_training(text: str, times: int = 1) -> None:
    assert [text.count(f"rank {rank} of 2: 1.0") for rank in (0, 1)] == [times, times], text


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def test_torchrun_with_no_destroy() -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    text = output(*torchrun, SCRIPT, "unfinished")
    check_training(text)
    assert text.count("callback") == text.count("unmatched") == 2, text


def test_spawn_with_each_init_method_in_turn(tmp_path: Path) -> None:
    environment = ["env", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}"]
    methods = [f"file://{tmp_path}/store", f"tcp://127.0.0.1:{free_port()}", "env://"]
    check_training(output(*environment, sys.executable, SCRIPT, "destroy", *methods), times=3)


def test_our_launcher_and_an_exception_that_reaches_the_other_rank() -> None:
    text = output(RANKWISE, "run", "-n", "2", sys.executable, SCRIPT, "raise", status=1)
    check_training(text)
    assert "KeyError: 'label'" in text


def test_numpy_under_our_launcher_needs_no_torch() -> None:
    program = "import rankwise, sys; print(rankwise.World().allgather(7).tolist(), 'torch' in sys.modules)"
    assert output(RANKWISE, "run", "-n", "3", sys.executable, "-c", program).count("[7, 7, 7] False") == 3


@pytest.mark.parametrize("order", ["h0:1,h1:1", "h1:1,h0:1"])
def test_our_launcher_on_two_hosts_with_rank_0_on_either(order: str) -> None:
    peers = Path(__file__).parents[2] / "benches" / "peers"
    hosts = ["--hosts", order, "--ssh", os.fspath(peers / "enter")]
    launch = [RANKWISE, "run", *hosts, sys.executable, SCRIPT, "destroy"]
    check_training(output(os.fspath(peers / "network"), "2", "1000", "0", *launch))
