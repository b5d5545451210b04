"""Starts every test from one process-wide state, so that tests pass alone and in any order.

`pytest --shuffle SEED` shows that they do.
"""

import os
import random
import sys

import numpy as np
import pytest
import torch

import dilconv
from dilconv._runtime.library import native

# Importing torch's own test tables calls this, after which no test could set a flag.
torch.backends.disable_global_flags = lambda: None

_THREADS = torch.get_num_threads()
_ATTRIBUTES = [
    (torch.backends.cudnn, "allow_tf32", False),  # the accuracy limits are for true float32
    (torch.backends.cuda.matmul, "allow_tf32", False),
    (torch.backends.cudnn, "benchmark", False),
    (torch.backends.cudnn, "deterministic", False),
    (torch.backends.cudnn, "enabled", True),
    (torch.backends.mkldnn, "enabled", True),
    *[
        (dilconv.options, field, getattr(dilconv.options, field))
        for field in ("algorithm", "winograd", "vendor", "autotune", "isa")
    ],
]


def reset():
    for owner, name, value in _ATTRIBUTES:
        setattr(owner, name, value)
    if torch.get_num_threads() != _THREADS:
        torch.set_num_threads(_THREADS)
    if torch.are_deterministic_algorithms_enabled():  # setting it imports Inductor
        torch.use_deterministic_algorithms(False)
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    torch.set_flush_denormal(False)
    # Dynamo remembers which sizes changed, and stops compiling a function seen too often.
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    native.reset_jobs()
    dilconv.release_memory()
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Unlike a fixture, this also comes before the fixtures that several tests share."""
    environment = dict(os.environ)
    reset()
    try:
        return (yield)
    finally:
        if os.environ != environment:
            os.environ.clear()
            os.environ.update(environment)


def pytest_addoption(parser):
    parser.addoption("--shuffle", type=int, metavar="SEED", help="run the tests in a seeded order")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if (seed := config.getoption("shuffle")) is not None:
        random.Random(seed).shuffle(items)
