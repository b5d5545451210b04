"""Every test runs on the native kernels, from a fixed seed, into poisoned results."""

import json
from pathlib import Path

import pytest
import torch

import dilconv
from dilconv import _cpu
from dilconv._runtime import planning as _planning

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
RECORDED_CASES = Path(__file__).parents[2] / "shared" / "cases" / "tensorflow.jsonl"

pytest_plugins = ["isolation"]


@pytest.fixture(autouse=True)
def _native_kernels(monkeypatch):
    allocate = _planning.allocate

    def poisoned(*args):
        result = allocate(*args)
        return result.fill_(float("nan") if result.is_floating_point() else 85)

    monkeypatch.setattr(_planning, "allocate", poisoned)
    torch.manual_seed(0)
    with dilconv.options.override(vendor=False):
        yield


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=_cpu.available_isas())
def isa(request):
    with dilconv.options.override(isa=request.param):
        yield request.param


@pytest.fixture(scope="session")
def tensorflow_cases():
    """Results recorded from TensorFlow, one dictionary a case. They live outside the project."""
    if not RECORDED_CASES.exists():
        pytest.skip("the recorded TensorFlow results are absent")
    return [json.loads(line) for line in RECORDED_CASES.read_text().splitlines()]


@pytest.fixture
def without_libraries(monkeypatch):
    """As on a device that no native library serves."""
    monkeypatch.setattr(_planning, "offers", lambda *args, **keywords: [])
    monkeypatch.setattr(_planning, "conditions", lambda device: object())
    with dilconv.options.override(vendor=True):
        yield
