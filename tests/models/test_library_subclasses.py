"""Libraries whose layers subclass torch's: every convolution is converted, and nothing changes."""

import pickle

import pytest
import torch
from networks import assert_close, pair
from torch import nn
from torch.utils._pytree import tree_leaves

import dilconv


def tcn(**keywords):
    library = pytest.importorskip("pytorch_tcn")
    model = library.TCN(4, [16] * 4, kernel_size=3, use_skip_connections=True, **keywords)
    return model, torch.randn(2, 4, 100)


def efficientnet_encoder():
    library = pytest.importorskip("segmentation_models_pytorch")
    return library.encoders.get_encoder("efficientnet-b0", weights=None), torch.randn(2, 3, 64, 64)


def timm_same_padding():
    layers = pytest.importorskip("timm.layers")
    model = nn.Sequential(
        layers.Conv2dSame(3, 8, 3, stride=2),
        layers.StdConv2d(8, 8, 3),
        layers.ScaledStdConv2dSame(8, 8, 3, stride=2),
        layers.pool2d_same.MaxPool2dSame(3, 2),
        layers.AvgPool2dSame(3, 2),
    )
    return model, torch.randn(2, 3, 33, 32)


MODELS = {
    "causal tcn": tcn,
    "centred tcn": lambda: tcn(causal=False, use_norm="batch_norm"),
    "efficientnet": efficientnet_encoder,
    "timm": timm_same_padding,
}


def outputs_and_gradients(model, x):
    x = x.clone().requires_grad_()
    outputs = tree_leaves(model(x))
    loss = sum((output - 1).square().mean() for output in outputs)
    gradients = torch.autograd.grad(loss, [x, *model.parameters()], allow_unused=True)
    return outputs, gradients[0], torch.cat([g.flatten() for g in gradients[1:] if g is not None])


@pytest.mark.parametrize("name", MODELS)
def test_every_convolution_is_ours_with_stock_outputs_and_gradients(name):
    stock, x = MODELS[name]()
    stock, model = pair(stock.eval())
    before, after = dilconv.explain(stock, x), dilconv.explain(model, x)
    assert after.unconverted == {}
    assert [row.layer for row in after] == [row.layer for row in before]
    assert all(row.op.startswith("adaptive") for row in after if row.algorithm == "torch")
    classes = map(nn.utils.parametrize.type_before_parametrizations, stock.modules())
    assert all(map(isinstance, model.modules(), classes))
    assert_close(outputs_and_gradients(model, x), outputs_and_gradients(stock, x), 1e-4)
    with torch.no_grad():
        assert_close(dilconv.fuse(stock)(x), stock(x), 1e-4)
        assert_close(dilconv.revert(model)(x), stock(x), 0)


def test_a_converted_efficientnet_pickles():
    model, x = efficientnet_encoder()
    model = dilconv.convert(model.eval())
    assert_close(pickle.loads(pickle.dumps(model))(x), model(x), 0)


@pytest.mark.parametrize("rewrite", [lambda model: pair(model)[1], dilconv.fuse])
def test_the_tcn_s_own_streaming_state_still_works(rewrite):
    stock, x = tcn(use_norm="batch_norm")
    model = rewrite(stock.eval())
    with torch.no_grad():
        for _ in range(2):
            model.reset_buffers()
            pieces = [model(chunk, inference=True) for chunk in x[:1].split(25, -1)]
            assert_close(torch.cat(pieces, -1), stock(x[:1]), 1e-4)
