"""The native libraries. Importing this module registers `torch.ops.dilconv`."""

from pathlib import Path

import torch  # noqa: F401  (the libraries link against it)

import dilconv._native as native

_FOLDER = Path(native.__file__).parent
CUDA_LIBRARY = _FOLDER / "libdilconv_cuda.so"
C_LIBRARY = _FOLDER / "libdilconv_runtime.so"


def library_paths() -> list[str]:
    """The libraries that a C++ program loads, in order, to get `torch.ops.dilconv`.

    They need libtorch, and no Python. The CUDA library is listed if it was built.
    """
    return [str(path) for path in (_FOLDER / "libdilconv.so", CUDA_LIBRARY) if path.exists()]


def release_memory() -> None:
    """Frees what is kept between calls: workspaces and packed weights."""
    native.release_workspaces()
    native.empty_packed_weights()
