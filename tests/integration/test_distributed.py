import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def torchrun(script, *arguments):
    """Two gloo processes on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(
        [*launcher, *address, ROOT / script, *arguments],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=150)
        except subprocess.TimeoutExpired:
            process.terminate()  # killing the launcher would orphan its workers
            output, _ = process.communicate()
    assert process.returncode == 0, output
    assert "strides" not in output
    return output


def test_ddp_and_fsdp_match_stock_without_stride_warnings():
    assert torchrun("tests/integration/distributed_worker.py").count("matched") == 2


def test_the_example_learns():
    losses = re.findall(r"loss (\S+)", torchrun("examples/train_distributed.py"))
    assert float(losses[-1]) < float(losses[0]) / 2


@pytest.mark.slow
def test_ddp_and_fsdp_through_the_compile_backend():
    assert torchrun("tests/compile/compiled_worker.py").count("matched") == 2
