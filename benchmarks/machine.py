"""What the machine is, and the measured limits that a layer's time is held against."""

import contextlib
import functools
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import torch

import dilconv
from benchmarks.layers import Layer
from dilconv._cli.timing import race
from dilconv._runtime.library import native


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def describe(device: str) -> str:
    if device == "cuda":
        hardware = f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"
    else:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        name = model[1] if model else platform.machine()
        hardware = f"{name}, {dilconv.options.isa}, {torch.get_num_threads()} threads"
    return f"{hardware}, PyTorch {torch.__version__}"


@functools.cache
def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written per second, on more data than a cache holds."""
    source = torch.ones(1 << (28 if device == "cuda" else 25), device=device)
    target = torch.empty_like(source)
    seconds = race({"copy": lambda: target.copy_(source)}, 0.1, device=device)["copy"]
    return 2 * source.nbytes / seconds


@functools.cache
def peak_rate(precision: str, device: str) -> float:
    """Operations per second: of a loop on registers on CPU, of a large matrix product on CUDA."""
    if device == "cpu":
        return native.peak_rate("float32" if precision == "tf32" else precision)
    side = 8192
    dtype = torch.float32 if precision == "tf32" else getattr(torch, precision)
    matrix = torch.ones(side, side, dtype=dtype, device=device)
    product = torch._int_mm if precision == "int8" else torch.mm
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    seconds = race({"product": lambda: product(matrix, matrix.T)}, 0.1, device=device)["product"]
    return 2 * side**3 / seconds


def least_seconds(layer: Layer, precision: str, device: str) -> float:
    """One direct pass at the arithmetic peak or the copy bandwidth, whichever is slower."""
    element_size = {"float32": 4, "tf32": 4, "bfloat16": 2, "int8": 1}[precision]
    return max(
        layer.operations / peak_rate(precision, device),
        layer.elements * element_size / copy_bandwidth(device),
    )


def describe_limits(precision: str, device: str) -> str:
    return (
        f"Measured limits: {peak_rate(precision, device) / 1e9:.0f} G {precision} operations/s, "
        f"{copy_bandwidth(device) / 1e9:.1f} GB/s copied."
    )


def resident_bytes(field: str) -> int:
    """`VmRSS` for now or `VmHWM` for the peak, of this process. Needs Linux."""
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) << 10


def restart_peak() -> int:
    """Forgets this process's peak memory so far. Returns its present memory."""
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes("VmRSS")
