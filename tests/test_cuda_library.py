"""Loading the CUDA library, and what happens when it cannot serve."""

import sys
import types
import warnings

import pytest
import torch

from dilconv._runtime import cuda_library

GPU = torch.device("cuda", 0)
LIBRARY = types.ModuleType("dilconv._cuda")


@pytest.fixture
def machine(monkeypatch):
    """Loads the library as on a machine with this torch, this library and this GPU."""

    def pretend(cuda="13.0", library=LIBRARY, capability=(9, 0)):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setitem(sys.modules, "dilconv._cuda", library)
        monkeypatch.setattr(cuda_library, "_capability", lambda index: capability)
        loaded, why_missing = cuda_library._load()
        monkeypatch.setattr(cuda_library, "_library", loaded)
        monkeypatch.setattr(cuda_library, "_why_missing", why_missing)
        cuda_library._warn_once.cache_clear()

    return pretend


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (12, 0)])
def test_it_serves_ampere_and_later(machine, capability):
    machine(capability=capability)
    assert cuda_library.library_for(GPU) is LIBRARY
    assert cuda_library.status() == "loaded"


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        ({"cuda": None}, "not built for CUDA"),
        ({"library": None}, "DILCONV_BUILD_CUDA=1"),
        ({"capability": (7, 5)}, "7.5; use one with 8.0"),
    ],
    ids=["cpu torch", "no library", "old gpu"],
)
def test_otherwise_one_warning_gives_the_remedy(machine, fault, remedy):
    machine(**fault)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [cuda_library.library_for(GPU) for _ in range(3)] == [None] * 3
    assert [remedy in str(warning.message) for warning in caught] == [True]
