"""conv_chain: what it folds in, its `out` form, and frozen weights."""

import gc
import itertools

import pytest
import torch
import torch.nn.functional as F

import dilconv
from dilconv._runtime.library import native

chain = torch.ops.dilconv.conv_chain
LAST = [0, 2, 3, 1]


def plain(input, weight, frozen=0, side=None):
    geometry = [1, 1], [1] * 4, [1, 1], 1, "explicit", False, []
    rest = "none", 0.0, "none", 0.0, False, LAST, frozen
    return input, weight, None, side, None, None, None, *geometry, *rest


def close(result, expected):
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("route", ["native", "frozen", "vendor"])
@pytest.mark.parametrize(
    ("transposed", "side_last"), list(itertools.product([False, True], repeat=2))
)
def test_it_computes_its_formula(transposed, side_last, route, isa, request):
    if route == "vendor":
        request.getfixturevalue("without_libraries")
    input, weight = torch.randn(2, 6, 9, 10), torch.randn(6, 6, 3, 3)
    bias, scale, input_scale, shift = torch.randn(4, 6, 1, 1)
    convolve = F.conv_transpose2d if transposed else F.conv2d
    sums = convolve(F.leaky_relu(input * input_scale + shift, 0.1), weight, None, 2, 1) * scale
    side = torch.randn_like(sums)
    expected = F.silu(sums + bias) + side if side_last else F.silu(sums + bias + side)
    vectors = [values.flatten() for values in (bias, scale, input_scale, shift)]
    geometry = [2, 2], [1] * 4, [1, 1], 1, "explicit", transposed, []
    rest = "leaky_relu", 0.1, "silu", 0.0, side_last, LAST, 7 * (route == "frozen")
    result = chain(input, weight, vectors[0], side, *vectors[1:], *geometry, *rest)
    close(result, expected)
    assert result.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("vendor", [False, True])
def test_out_may_be_a_slice_or_an_argument(vendor):
    input, weight = torch.randn(1, 8, 7, 7), torch.randn(8, 8, 3, 3)
    expected = F.conv2d(input, weight, padding=1)
    whole = torch.zeros(1, 20, 7, 7).to(memory_format=torch.channels_last)
    with dilconv.options._override_state(vendor=vendor, libraries=not vendor):
        chain.out(*plain(input, weight), out=whole[:, 4:12])
        close(whole, F.pad(expected, (0, 0, 0, 0, 4, 8)))
        expected += input
        assert chain.out(*plain(input, weight, side=input), out=input) is input
        close(input, expected)
    with pytest.raises(RuntimeError, match="out must not overlap itself"):
        chain.out(*plain(input, weight), out=input[:, :1].expand_as(input))


def test_packed_weights_are_bounded_and_go_with_the_weight():
    gc.collect()
    before = native.packed_weight_bytes()
    weight = torch.randn(64, 64, 3, 3)
    for size in (1, 4, 9, 30, 64, 4):
        input = torch.randn(1, 64, size, size)
        close(chain(*plain(input, weight, frozen=11)), F.conv2d(input, weight, padding=1))
        assert native.packed_weight_bytes() - before <= 2 * weight.nbytes + 2**16
    assert native.packed_weight_bytes() > before
    dilconv.release_memory()
    assert (native.packed_weight_bytes(), native.workspace_bytes()) == (0, 0)
    close(chain(*plain(input, weight, frozen=11)), F.conv2d(input, weight, padding=1))
    del weight
    assert native.packed_weight_bytes() == 0


def test_weights_of_one_shape_or_address_are_never_confused():
    input, weights = torch.randn(1, 16, 8, 8), torch.randn(2, 16, 16, 3, 3)
    for token in (0, 0, 5, 6):
        weights.normal_()
        for weight in weights:
            close(chain(*plain(input, weight, frozen=token)), F.conv2d(input, weight, padding=1))
