import os
import re
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def torchrun(script, *arguments):
    """Two gloo processes on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    finished = subprocess.run(
        [*launcher, *address, ROOT / script, *arguments],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr
    assert "strides" not in finished.stderr
    return finished.stdout


def test_ddp_and_fsdp_match_stock_without_stride_warnings():
    assert torchrun("tests/integration/distributed_worker.py").count("matched") == 2


def test_the_example_learns():
    losses = re.findall(r"loss (\S+)", torchrun("examples/train_distributed.py"))
    assert float(losses[-1]) < float(losses[0]) / 2
