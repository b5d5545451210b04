import os

import pytest
import torch

import dilconv

THREADS = torch.get_num_threads()


@pytest.mark.parametrize("turn", range(3))
def test_no_state_reaches_the_next_test(turn):
    assert torch.get_default_dtype() == torch.float32
    assert torch.is_grad_enabled()
    assert torch.get_num_threads() == THREADS
    assert not torch.backends.cudnn.benchmark
    assert dilconv.options.algorithm != "leaked"
    assert "LEAKED" not in os.environ
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(0))

    torch.backends.disable_global_flags()
    torch.backends.cudnn.benchmark = True
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)
    torch.set_num_threads(THREADS + 1)
    dilconv.options.algorithm = "leaked"
    os.environ["LEAKED"] = "1"
