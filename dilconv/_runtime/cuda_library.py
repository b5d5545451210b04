"""Finds the optional library of CUDA kernels. Importing this module never starts CUDA."""

import functools
import importlib
import warnings
from types import ModuleType

import torch

_OLDEST_CAPABILITY = (8, 0)
_REBUILD = (
    "reinstall dilconv from source with nvcc on PATH: "
    "DILCONV_BUILD_CUDA=1 pip install --no-build-isolation --force-reinstall --no-deps <source>"
)


def _load() -> tuple[ModuleType | None, str]:
    """The library, or why there is none."""
    if torch.version.cuda is None:
        return None, "this PyTorch is not built for CUDA; install one that is, then " + _REBUILD
    try:
        return importlib.import_module("dilconv._cuda"), ""
    except ImportError as error:
        return None, f"its CUDA library did not load ({error}); " + _REBUILD


_library, _why_missing = _load()


def status() -> str:
    """One line for people, which does not start CUDA."""
    return "loaded" if _library is not None else f"not loaded: {_why_missing}"


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"dilconv leaves CUDA tensors to PyTorch's own kernels: {reason}", stacklevel=2)


@functools.cache
def _capability(index: int) -> tuple[int, int]:
    return torch.cuda.get_device_capability(index)


def library_for(device: torch.device) -> ModuleType | None:
    """The library that serves a CUDA device, or None after one warning that gives the remedy."""
    if _library is None:
        _warn_once(_why_missing)
        return None
    major, minor = _capability(
        torch.cuda.current_device() if device.index is None else device.index
    )
    if (major, minor) < _OLDEST_CAPABILITY:
        _warn_once(
            f"this GPU has compute capability {major}.{minor}; "
            "use one with 8.0 (Ampere) or later to run dilconv's kernels"
        )
        return None
    return _library
