"""The layers and their descriptor."""

import copy
import dataclasses
import pickle

import pytest
import torch
import torch.nn.functional as F

from dilconv import ConvolutionDescriptor, functional, nn

TWINS = [f"{kind}{rank}d" for kind in ("Conv", "ConvTranspose") for rank in (1, 2, 3)]
LAYERS = TWINS + [f"ConvBiasActivation{rank}d" for rank in (1, 2, 3)]


def twins(name, *args, **kwargs):
    layers = []
    for module in (nn, torch.nn):
        torch.manual_seed(1)
        layers.append(getattr(module, name)(*args, dtype=torch.float64, **kwargs))
    return layers


def sample(name, device="cpu", dtype=torch.float64):
    return torch.randn(2, 4, *[7] * int(name[-2]), device=device, dtype=dtype)


@pytest.mark.parametrize("name", TWINS)
def test_a_layer_is_its_torch_twin(name, device):
    ours, stock = twins(name, 4, 6, 3, 2, 1, dilation=2, groups=2, device=device)
    assert isinstance(ours, type(stock))
    assert repr(ours) == repr(stock)
    assert vars(ours).keys() == vars(stock).keys()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    input = sample(name, device)
    torch.testing.assert_close(ours(input), stock(input))
    torch.testing.assert_close(ours(input[0]), stock(input[0]))
    assert ours.descriptor.output_size(input.shape[2:], 3) == stock(input).shape[2:]


@pytest.mark.parametrize("padding", [2, "same", "valid"])
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("name", TWINS[:3])
def test_padding_modes(name, mode, padding, device):
    ours, stock = twins(
        name, 4, 2, 2, padding=padding, dilation=3, padding_mode=mode, device=device
    )
    input = sample(name, device).requires_grad_()
    outputs = ours(input), stock(input)
    torch.testing.assert_close(
        *[(y, torch.autograd.grad(y.square().sum(), input)) for y in outputs]
    )


@pytest.mark.parametrize("mode", ["zeros", "Reflect"])
@pytest.mark.parametrize(
    ("padding", "cells"),
    [("SAME", (1, 1, 2, 2)), ("causal", (1, 1, 4, 0)), ([(1, 2), (0, 3)], (0, 3, 1, 2))],
)
def test_extra_padding_forms(padding, cells, mode):
    layer = nn.Conv2d(4, 2, 3, 2, padding, (2, 1), padding_mode=mode, dtype=torch.float64)
    input = sample("Conv2d")
    padded = F.pad(input, cells, "constant" if mode == "zeros" else "reflect")
    torch.testing.assert_close(
        layer(input), F.conv2d(padded, layer.weight, layer.bias, 2, 0, (2, 1))
    )


def test_transposed_output_size():
    ours, stock = twins("ConvTranspose2d", 4, 2, 3, 3, 1, dilation=2)
    input = sample("Conv2d")
    for size in [(21, 23), torch.Size((2, 2, 22, 21))]:
        torch.testing.assert_close(ours(input, size), stock(input, size))
    for size in [(20, 21), (24, 21), (21,)]:
        with pytest.raises(ValueError, match="output_size"):
            ours(input, size)
    traced = torch.fx.symbolic_trace(ours)
    torch.testing.assert_close(traced(input), stock(input))
    torch.testing.assert_close(traced(input, (22, 22)), stock(input, (22, 22)))


@pytest.mark.parametrize("name", LAYERS)
def test_dilations(name):
    kind, rank = getattr(nn, name), int(name[-2])
    layer = kind(4, 2, 2, dilations=2)
    assert layer.dilations == layer.dilation == (2,) * rank
    layer.dilations = [3]
    assert layer.dilation == layer.descriptor.dilations == (3,) * rank
    layer.dilation = 4
    assert layer.dilations == (4,) * rank
    with pytest.raises(ValueError, match="dilations must be at least 1"):
        layer.dilations = 0
    assert layer.dilation == 4
    with pytest.raises(TypeError, match="not both"):
        kind(4, 2, 2, dilation=1, dilations=1)


@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_geometry_is_read_on_every_call(mode):
    layer, _ = twins("Conv2d", 4, 2, 3, 2, 1, padding_mode=mode)
    _, expected = twins("Conv2d", 4, 2, 3, 1, 2, 2, padding_mode=mode)
    input = sample("Conv2d")
    layer(input)
    layer.stride, layer.padding, layer.dilation = (1, 1), (2, 2), (2, 2)
    torch.testing.assert_close(layer(input), expected(input))


@pytest.mark.parametrize("name", LAYERS)
def test_layers_pickle_by_their_public_name(name):
    layer, input = getattr(nn, name)(4, 2, 2, dilations=2), sample(name, dtype=torch.float32)
    data = pickle.dumps(layer, protocol=2)
    assert f"cdilconv.nn\n{name}\n".encode() in data
    assert b"dilconv.nn._" not in data
    for clone in (pickle.loads(data), copy.deepcopy(layer)):
        assert torch.equal(clone(input), layer(input))


def test_the_fused_layer(device):
    finish = {"activation": "Leaky_ReLU", "negative_slope": 0.2, "side_scale": 0.5}
    scale = torch.tensor([1.0, 2.0], device=device)
    torch.manual_seed(1)
    layer = nn.ConvBiasActivation2d(4, 2, 3, 1, 2, 2, device=device, conv_scale=scale, **finish)
    torch.manual_seed(1)
    plain = torch.nn.Conv2d(4, 2, 3, device=device)
    assert not isinstance(layer, torch.nn.modules.conv._ConvNd)
    assert "activation=leaky_relu" in repr(layer)
    torch.testing.assert_close(layer.state_dict(), {**plain.state_dict(), "conv_scale": scale})
    input, side = sample("Conv2d", device, torch.float32), torch.randn(2, 2, 7, 7, device=device)
    expected = functional.conv_bias_activation(
        input, plain.weight, plain.bias, 1, 2, 2, side_input=side, conv_scale=scale, **finish
    )
    assert torch.equal(layer(input, side), expected)
    layer.reset_parameters()
    assert not torch.equal(layer.weight, plain.weight)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"groups": 3}, "divisible by groups"),
        ({"groups": 0}, "groups"),
        ({"stride": 0}, "stride"),
        ({"padding": "full"}, "padding"),
        ({"padding_mode": "wrap"}, "padding.mode"),
    ],
)
@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d", "ConvBiasActivation2d"])
def test_bad_constructor_arguments(name, bad, message):
    with pytest.raises(ValueError, match=message):
        getattr(nn, name)(4, 4, 3, **bad)


def test_descriptors_are_values():
    one = ConvolutionDescriptor(strides=2, dilations=[3], padding=(1, 2))
    other = ConvolutionDescriptor(2, strides=(2, 2), dilations=3, padding=[[1, 1], [2, 2]])
    assert len({one, other, pickle.loads(pickle.dumps(one)), eval(repr(one))}) == 1
    assert one != ConvolutionDescriptor(strides=2, dilations=3)
    assert ConvolutionDescriptor(padding="VALID") == ConvolutionDescriptor()
    assert one.output_size((10, 11), 3) == (3, 5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        one.groups = 2
    with pytest.raises(ValueError, match="needs a transposed convolution"):
        ConvolutionDescriptor(strides=2, output_padding=1)
    with pytest.raises(ValueError, match="ndims=4"):
        ConvolutionDescriptor(4)
