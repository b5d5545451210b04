"""Every test runs on the native kernels, from a fixed seed, into poisoned results."""

import json
import logging.handlers
from pathlib import Path

import pytest
import torch

import dilconv
from dilconv._runtime.library import native

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
RECORDED_CASES = Path(__file__).parents[2] / "shared" / "cases" / "tensorflow.jsonl"

pytest_plugins = ["isolation"]

# TorchScript's entry points are gone from torch 2.16, so there a test ends where it needs one.
for _name in ("load", "save", "script", "trace"):
    vars(torch.jit).setdefault(_name, lambda *_, **__: pytest.skip("this torch has no TorchScript"))


@pytest.fixture(autouse=True)
def _native_kernels():
    with dilconv.options._override_state(vendor=False, poison=True):
        yield


@pytest.fixture(autouse=True)
def _no_failed_capture():
    """A fused model whose graph we fail to compile still runs, so only the log would tell."""
    log, handler = (
        logging.getLogger("torch._dynamo.convert_frame"),
        logging.handlers.BufferingHandler(99),
    )
    log.addHandler(handler)
    yield
    log.removeHandler(handler)
    assert not [
        text
        for record in handler.buffer
        if "BackendCompilerFailed" in (text := record.getMessage())
    ]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=native.available_isas())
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
def without_libraries():
    """As on a device that no native library serves."""
    with dilconv.options._override_state(vendor=True, libraries=False):
        yield
