"""Public models through the passes, against float64. `make test-models` installs them."""

import copy
import io

import pytest
import torch

import dilconv
from benchmarks import zoo


@pytest.fixture(params=zoo.MODELS)
def loaded(request):
    pytest.importorskip(zoo.MODELS[request.param].package)
    model, x = zoo.load(request.param, small=True)
    model = zoo.with_fitting_statistics(model, torch.randn(8, *x.shape[1:]))
    with torch.no_grad():
        yield model, x


def check(fast, stock, x):
    """Holds `fast` to the accuracy of a rewrite, and gives its result and the stock one."""
    actual, expected = zoo.prediction(fast(x)), zoo.prediction(stock(x))
    exact = zoo.prediction(copy.deepcopy(stock).double()(x.double()))
    ours, eager = ((y - exact).norm() / exact.norm() for y in (actual, expected))
    assert ours <= max(1e-5, 10 * eager)
    with torch.profiler.profile() as profile:
        fast(x)
    names = {event.name for event in profile.events()}
    assert not names & {"aten::convolution", "aten::max_pool2d", "aten::max_pool3d"}
    return actual, expected


def frozen(model):
    return torch.compile(model, backend="dilconv", options={"freeze": True})


@pytest.mark.parametrize("prepare", [frozen, dilconv.fuse])
def test_it_runs_as_native_steps_alone(loaded, prepare):
    model, x = loaded
    fast = prepare(model)
    actual, expected = check(fast, model, x)
    assert actual.stride() == expected.stride()
    algorithms = {row.algorithm for row in dilconv.explain(fast, x)}
    assert algorithms and "torch" not in algorithms


def test_fused_and_saved_programs(loaded):
    model, x = loaded
    program = torch.export.export(model, (x,))
    actual, expected = check(dilconv.fuse(program).module(), model, x)
    assert actual.stride() == expected.stride()
    dilconv.save(program, file := io.BytesIO())
    check(dilconv.load(io.BytesIO(file.getvalue())), model, x)
