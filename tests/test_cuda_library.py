"""Loading the CUDA library, and what happens when it cannot serve."""

import contextlib
import ctypes
import types
import warnings

import pytest
import torch

from dilconv._runtime import cuda_library

GPU = torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch):
    """As on a machine with this torch, this library and this GPU."""

    def pretend(cuda="13.0", built=True, capability=(9, 0), failure=None):
        def load(path):
            if not built:
                raise OSError(f"there is no {path}")

        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.ops, "load_library", load)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        library = types.SimpleNamespace(dilconv_cuda_load_failure=lambda: failure)
        monkeypatch.setattr(ctypes, "CDLL", lambda path: library)
        forget()

    def forget():
        for cached in (cuda_library._load, cuda_library._driver_failure, cuda_library._warn_once):
            cached.cache_clear()

    yield pretend
    forget()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (12, 0)])
def test_it_serves_ampere_and_later(machine, capability):
    machine(capability=capability)
    assert cuda_library.serves(GPU)
    assert cuda_library.status() == "loaded"


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        ({"cuda": None}, "not built for CUDA"),
        ({"built": False}, "DILCONV_BUILD_CUDA=1"),
        ({"capability": (7, 5)}, "7.5; use one with 8.0"),
        ({"failure": b"unsupported toolchain"}, "(unsupported toolchain); update it"),
    ],
    ids=["cpu torch", "no library", "old gpu", "old driver"],
)
def test_otherwise_one_warning_gives_the_remedy(machine, fault, remedy):
    machine(**fault)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [cuda_library.serves(GPU) for _ in range(3)] == [False] * 3
    assert [remedy in str(warning.message) for warning in caught] == [True]
