"""Public models through the passes, against themselves. `make test-models` installs them."""

import pytest
import torch
from networks import assert_close

import dilconv
from benchmarks import zoo


@pytest.fixture(params=zoo.MODELS)
def loaded(request):
    pytest.importorskip(zoo.MODELS[request.param].package)
    model, x = zoo.load(request.param, small=True)
    return zoo.with_fitting_statistics(model, torch.randn(8, *x.shape[1:])), x


def assert_all_ours(fast, stock, x):
    with torch.no_grad():
        actual, expected = zoo.prediction(fast(x)), zoo.prediction(stock(x))
        assert_close(actual, expected, 1e-3)
        assert actual.stride() == expected.stride()
        with torch.profiler.profile() as profile:
            fast(x)
    names = {event.name for event in profile.events()}
    assert not names & {"aten::convolution", "aten::max_pool2d", "aten::max_pool3d"}
    assert "dilconv::conv_chain" in names


def test_frozen_backend(loaded):
    model, x = loaded
    assert_all_ours(torch.compile(model, backend="dilconv", options={"freeze": True}), model, x)


def test_fused_program(loaded):
    model, x = loaded
    assert_all_ours(dilconv.fuse(torch.export.export(model, (x,))).module(), model, x)
