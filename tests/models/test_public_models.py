"""Public models, converted and fused, against themselves. `make test-models` installs them."""

import copy

import pytest
import torch
from networks import assert_close, kernels_run, pair
from torch import nn

import dilconv
from benchmarks import zoo

NAMES = ["deeplabv3_resnet50", "deeplabv3_mobilenet", "deeplabv3plus", "highresnet", "resnet18_os8"]


@pytest.fixture(params=NAMES)
def loaded(request):
    pytest.importorskip(zoo.MODELS[request.param].package)
    return zoo.load(request.param, small=True)


def with_fitting_statistics(model, x):
    """Eval mode, with batch norms that keep an untrained network's values in range."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(8, *x.shape[1:], dtype=x.dtype))
    return model.eval()


def step(model, x):
    torch.manual_seed(0)  # for dropout
    model.zero_grad()
    output = zoo.prediction(model(x))
    loss = (output - 1).square().mean()
    loss.backward()
    gradients = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    return loss.detach(), output.detach(), gradients


def test_every_convolution_is_converted(loaded):
    model, x = loaded
    count = sum(isinstance(m, nn.modules.conv._ConvNd) for m in model.modules())
    report = dilconv.explain(dilconv.convert(model), x)
    assert report.unconverted == {}
    assert sum(row.op == "forward" for row in report) == count


def test_outputs_gradients_and_loss_curve(loaded):
    # In float32 a deep network amplifies rounding until ReLUs flip, whoever's kernels run.
    stock, model = pair(loaded[0].double())
    x = loaded[1].double()
    optimizers = [torch.optim.SGD(each.parameters(), 1e-4) for each in (stock, model)]
    losses = []
    for _ in range(3):
        expected = step(stock, x)
        assert_close(step(model, x), expected, 1e-6)
        losses.append(expected[0])
        for optimizer in optimizers:
            optimizer.step()
    assert losses[-1] != losses[0]


def test_float32_output_converted_and_fused(loaded):
    stock, x = with_fitting_statistics(*loaded), loaded[1]
    converted, fused = dilconv.convert(copy.deepcopy(stock)), dilconv.fuse(stock)
    with torch.no_grad():
        expected = stock(x)
        assert_close(converted(x), expected, 1e-3)
        assert_close(fused(x), expected, 1e-3)
        # The engine runs linear layers as convolutions too.
        linear = ["forward" for layer in stock.modules() if isinstance(layer, nn.Linear)]
        assert kernels_run(fused, x) == kernels_run(converted, x) + linear

    def norms_run(model):
        model(x)  # tracing would show in the profile
        with torch.profiler.profile() as profile:
            model(x)
        return sum(event.name == "aten::batch_norm" for event in profile.events())

    assert norms_run(fused) == 0 < norms_run(stock)
