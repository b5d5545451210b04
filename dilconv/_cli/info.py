"""Print versions, instruction set, threads and CUDA status."""

import argparse
import platform

import torch

import dilconv
from dilconv._runtime import cuda_library
from dilconv._runtime.library import native


def _gpus() -> str:
    return ", ".join(
        "{} (sm_{}{})".format(torch.cuda.get_device_name(i), *torch.cuda.get_device_capability(i))
        for i in range(torch.cuda.device_count())
    )


def _caches() -> str:
    level1, level2, level3, cores = native.current_options().caches
    return (
        f"L1 {level1 >> 10} KiB and L2 {level2 >> 10} KiB a core, "
        f"L3 {level3 / 2**20:g} MiB shared by {cores}"
    )


def run(args: argparse.Namespace) -> int:
    facts = {
        "dilconv": dilconv.__version__,
        "PyTorch": torch.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "instruction set": f"{dilconv.options.isa} (present: {', '.join(native.available_isas())})",
        "threads": torch.get_num_threads(),
        "caches": _caches(),
        "CUDA kernels": cuda_library.status(),
        "GPUs": _gpus() or "none",
        "options": dilconv.options,
    }
    for name, value in facts.items():
        print(f"{name:17}{value}")
    return 0
