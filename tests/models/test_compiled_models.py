"""Public models through the passes, against float64. `make test-models` installs them."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F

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


def _gradients(model, call, x):
    torch.manual_seed(0)  # for dropout
    zoo.prediction(call(x)).square().mean().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize(
    "name", [n for n, model in zoo.MODELS.items() if model.source == "library"]
)
def test_a_training_step(name):
    """A ReLU whose argument rounds to the other side of zero changes a gradient by about 1e-3."""
    pytest.importorskip(zoo.MODELS[name].package)
    model, x = zoo.load(name, small=True)
    stock, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    actual = _gradients(model, torch.compile(model, backend="dilconv"), x)
    expected, true = _gradients(stock, stock, x), _gradients(exact, exact, x.double())
    assert (actual - true).norm() <= max(1e-2 * true.norm(), 10 * (expected - true).norm())
    torch.testing.assert_close([*model.buffers()], [*stock.buffers()], rtol=1e-3, atol=1e-3)


def test_fine_tuning_follows_the_stock_loss_curve():
    timm = pytest.importorskip("timm")
    stock = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=4, output_stride=8)
    labels = torch.arange(24) % 4
    stripes = (torch.arange(48) * (labels[:, None] + 1) / 3).sin()
    images = stripes[:, None, None] + torch.randn(24, 3, 48, 48) / 2

    def losses(model, call):
        optimizer = torch.optim.SGD(model.parameters(), 0.005, momentum=0.9)
        for batch in torch.arange(24).view(3, 8).repeat(6, 1):
            optimizer.zero_grad()
            (loss := F.cross_entropy(call(images[batch]), labels[batch])).backward()
            optimizer.step()
            yield loss.item()

    ours = copy.deepcopy(stock)
    actual = list(losses(ours, torch.compile(ours, backend="dilconv")))
    expected = list(losses(stock, stock))
    assert expected[-1] < expected[0] / 2
    assert actual == pytest.approx(expected, rel=0.02)


def test_fused_and_saved_programs(loaded):
    model, x = loaded
    program = torch.export.export(model, (x,))
    actual, expected = check(dilconv.fuse(program).module(), model, x)
    assert actual.stride() == expected.stride()
    dilconv.save(program, file := io.BytesIO())
    check(dilconv.load(io.BytesIO(file.getvalue())), model, x)
