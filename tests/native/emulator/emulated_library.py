"""A pytest plugin that hands CPU tensors to the CUDA library, built against the emulator."""

import _cuda
import pytest
import torch

from dilconv import _cpu
from dilconv._runtime import planning as _planning

_ALIGNMENT = 256

# Tests repeat for each instruction set, which would now be the same kernels again.
_cpu.available_isas = lambda: ["generic"]


def _offers(device, planner, *, every_variant=False):
    if device.type != "cpu":
        return []
    return planner(_cuda, _cuda.Settings(every_variant=every_variant, multiprocessors=2))


def _run(plan, device, addresses):
    poisoned = torch.full([plan.workspace + _ALIGNMENT], 255, dtype=torch.uint8)
    plan.run(addresses, poisoned.data_ptr() + -poisoned.data_ptr() % _ALIGNMENT, 0)


@pytest.fixture(autouse=True)
def _emulated_library(monkeypatch):
    monkeypatch.setattr(_planning, "offers", _offers)
    monkeypatch.setattr(_planning, "run", _run)
