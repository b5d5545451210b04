"""Inputs that have broken other libraries."""

import pytest
import torch
from conv_cases import Case, laid_out, limit, on_every_kernel, relative_error

import dilconv
from dilconv import functional

BROKEN_WEIGHT_GRADIENTS = [
    Case(24, 24, (66, 66), dilation=32),
    Case(1, 1, (56, 56), kernel=7, dilation=3, groups=64, batch=2),
]


@pytest.mark.parametrize("case", BROKEN_WEIGHT_GRADIENTS, ids=str)
def test_bfloat16_channels_last_weight_gradient(case, device):
    dtype = torch.bfloat16
    tensors = case.tensors(device, dtype, "last")
    expected = case.stock_passes(*tensors)["weight_grad"]
    compute = case.passes(*tensors)["weight_grad"]
    for _, label, result in on_every_kernel(compute, device, dtype):
        assert relative_error(result, expected) <= limit(dtype), label
    with dilconv.options.override(vendor=True, algorithm="vendor"):
        assert relative_error(compute(), expected) <= limit(dtype)


def test_float64_ones(device):
    input, weight = (
        torch.ones(shape, dtype=torch.float64, device=device)
        for shape in ((2, 1, 8, 8), (4, 1, 3, 3))
    )
    output = functional.conv2d(input, weight, dilation=2)
    torch.testing.assert_close(output, input.new_full((2, 4, 4, 4), 9), rtol=1e-12, atol=0)


def test_bfloat16_single_window(device):
    ones = torch.ones(1, 1, 2, 2, dtype=torch.bfloat16, device=device)
    assert functional.conv2d(ones, ones).tolist() == [[[[4]]]]


def test_strided_input_gradient_counts_windows(device):
    input = torch.ones(1, 9, 32, 32, device=device, requires_grad=True)
    functional.conv2d(input, input.new_ones(3, 9, 5, 5), stride=3, padding=1).sum().backward()
    counts = input.new_tensor([1, 1] + [2, 2, 1] * 9 + [1, 1, 0])
    assert torch.equal(input.grad, (3 * counts.outer(counts)).expand_as(input))


def test_every_tap_in_padding(device):
    input, weight, bias = (
        torch.randn(shape, device=device, requires_grad=True)
        for shape in ((2, 3, 100), (4, 3, 2), (4,))
    )
    output = functional.conv1d(input, weight, bias, padding="same", dilation=280)
    assert torch.equal(output, bias[:, None].expand(2, 4, 100))
    output.sum().backward()
    assert not input.grad.any()
    assert not weight.grad.any()
    assert bias.grad.tolist() == [200] * 4


def test_same_padding_with_stride_and_dilation(device):
    geometry = dilconv.ConvolutionDescriptor(strides=2, dilations=(3, 1), padding="same")
    assert geometry.output_size(14, 3) == (7, 7)
    assert geometry.pads(14, 3) == ((2, 3), (0, 1))
    case = Case(2, 3, (14, 14), dilation=(3, 1), stride=2, padding=((2, 3), (0, 1)))
    input, weight, _ = case.tensors(device)
    output = functional.conv2d(input, weight, None, 2, "same", (3, 1))
    torch.testing.assert_close(output, case.stock(input, weight))


def test_circular_padding_wraps_more_than_once(device):
    layer = dilconv.nn.Conv2d(1, 1, 3, padding=15, dilation=15, padding_mode="circular").to(device)
    input = torch.randn(1, 1, 10, 10, device=device)
    expected = layer.bias + sum(
        layer.weight[0, 0, i, j] * input.roll((15 - 15 * i, 15 - 15 * j), (2, 3))
        for i in range(3)
        for j in range(3)
    )
    torch.testing.assert_close(layer(input), expected)


def test_side_input_is_the_input(device):
    input = torch.randn(2, 1, 5, 6, device=device, requires_grad=True)
    weight = input.new_full((1, 1, 1, 1), 2.0)
    output = functional.conv_bias_activation(input, weight, side_input=input)
    torch.testing.assert_close(output, (3 * input).relu())
    output.sum().backward()
    assert torch.equal(input.grad, 3.0 * (input > 0))


@pytest.mark.parametrize("layout", ["first", "last"])
def test_side_input_is_a_channel_slice(layout, device):
    input, weight, _ = Case(4, 5, (6, 7), dilation=2, batch=2).tensors(device, layout=layout)
    side = laid_out(torch.randn(2, 12, 6, 7, device=device), layout)[:, 3:8]
    sliced, copied = (
        functional.conv_bias_activation(input, weight, None, 1, 2, 2, side_input=each)
        for each in (side, side.contiguous())
    )
    torch.testing.assert_close(sliced, copied)


@pytest.mark.parametrize(("value", "expected"), [(127, 63), (-128, 64)])
def test_int8_products_do_not_saturate(value, expected, device):
    full = torch.full((1, 4, 1, 1), value, dtype=torch.int8, device=device)

    def compute():
        return functional.conv_bias_activation(full, full, conv_scale=1 / 1024)

    for _, label, result in on_every_kernel(compute, device, torch.int8):
        assert result.item() == expected, label


def test_int8_rounds_half_to_even(device):
    input = torch.tensor([[[1, 2, 3, 4]]], dtype=torch.int8, device=device)

    def compute():
        weight = input.new_ones(1, 1, 1)
        return functional.conv_bias_activation(input, weight, activation=None, conv_scale=0.5)

    for _, label, result in on_every_kernel(compute, device, torch.int8):
        assert result.tolist() == [[[0, 1, 2, 2]]], label
