"""Loads the optional library of CUDA kernels, when the first CUDA tensor needs it."""

import ctypes
import functools
import warnings

import torch

from dilconv._runtime.library import CUDA_LIBRARY

_OLDEST_CAPABILITY = (8, 0)
_REBUILD = (
    "reinstall dilconv from source with nvcc on PATH: "
    "DILCONV_BUILD_CUDA=1 pip install --no-build-isolation --force-reinstall --no-deps <source>"
)


@functools.cache
def _load() -> str:
    """Returns why the library is missing, or nothing."""
    if torch.version.cuda is None:
        return "this PyTorch is not built for CUDA; install one that is, then " + _REBUILD
    try:
        torch.ops.load_library(str(CUDA_LIBRARY))
    except OSError as error:
        return f"its CUDA library did not load ({error.__cause__ or error}); " + _REBUILD
    return ""


@functools.cache
def _driver_failure(device: torch.device) -> str:
    """Why the driver cannot load the library's kernels on this GPU, or nothing."""
    probe = ctypes.CDLL(str(CUDA_LIBRARY)).dilconv_cuda_load_failure
    probe.restype = ctypes.c_char_p
    with torch.cuda.device(device):
        return (probe() or b"").decode()


def status() -> str:
    """One line for people, which does not start CUDA."""
    return f"not loaded: {_load()}" if _load() else "loaded"


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"dilconv leaves CUDA tensors to PyTorch's own kernels: {reason}", stacklevel=2)


def serves(device: torch.device) -> bool:
    """Whether the library runs on a CUDA device. If not, one warning gives the remedy."""
    if _load():
        _warn_once(_load())
        return False
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < _OLDEST_CAPABILITY:
        _warn_once(
            f"this GPU has compute capability {major}.{minor}; "
            "use one with 8.0 (Ampere) or later to run dilconv's kernels"
        )
        return False
    if _driver_failure(device):
        _warn_once(
            f"the driver cannot load dilconv's ({_driver_failure(device)}); "
            "update it, or build dilconv with a CUDA toolkit that is no newer than it"
        )
        return False
    return True
