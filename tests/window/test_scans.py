"""cumsum and cumprod."""

import itertools

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from window_reference import assert_equal, channels_last

import dilconv
from dilconv.functional import cumprod, cumsum, reduce_window

MODES = list(itertools.product([False, True], repeat=2))


def check_against_windows(x):
    for dim, (exclusive, reverse) in itertools.product(range(x.dim()), MODES):
        taps, padding, size = [1] * x.dim(), [(0, 0)] * x.dim(), x.shape[dim]
        taps[dim] = size
        padding[dim] = (size - 1 + exclusive, -exclusive)[:: -1 if reverse else 1]
        for scan, init, reducer in ((cumsum, 0, "sum"), (cumprod, 1, "prod")):
            actual = scan(x, dim - x.dim(), exclusive=exclusive, reverse=reverse)
            assert_equal(actual, reduce_window(x, init, reducer, taps, padding=padding))


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int8, torch.int64]
)
def test_equals_the_matching_window(dtype, device, isa):
    x = (torch.randn(2, 3, 19, 37, device=device) + 1).sign().to(dtype)
    x[0, 1, 7, 9] = 0
    for operand in (x, channels_last(x), x[1, :, ::2].mT):
        check_against_windows(operand)


def test_vendor_equals_the_matching_window(device, without_libraries):
    check_against_windows(torch.randint(-2, 3, (4, 11), device=device).half())


def test_long_lines_stay_accurate(device):
    x = torch.rand(1_000_000, device=device)
    torch.testing.assert_close(cumsum(x, 0), x.double().cumsum(0).float(), rtol=1e-5, atol=0)
    assert cumsum(torch.ones(4096, dtype=torch.bfloat16, device=device), 0)[-1] == 4096


@pytest.mark.parametrize(("exclusive", "reverse"), MODES)
@pytest.mark.parametrize("scan", [cumsum, cumprod])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_derivatives_at_zeros(scan, exclusive, reverse, dtype, device):
    x = torch.randn(6, 3, dtype=dtype, device=device)
    x[2, 0] = x[1, 1] = x[4, 1] = 0

    def function(t):
        return scan(t, 0, exclusive=exclusive, reverse=reverse)

    with dilconv.options.override(vendor=dtype.is_complex):
        assert gradcheck(function, x.requires_grad_(), check_forward_ad=True, fast_mode=True)
        assert gradgradcheck(function, x, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0)])
@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
def test_scalars_and_empty_inputs(shape, name, device):
    x = torch.randn(shape, device=device, requires_grad=True)
    actual, expected = getattr(dilconv.functional, name)(x, -1), getattr(torch, name)(x, -1)
    assert_equal(actual, expected)
    assert_equal(*[torch.autograd.grad(y.sum(), x) for y in (actual, expected)])


def test_vmap_over_scalars(device):
    x = torch.randn(4, device=device)
    assert_equal(torch.vmap(lambda t: cumprod(t, 0, exclusive=True))(x), torch.ones_like(x))


def test_bad_arguments():
    with pytest.raises(IndexError, match="dim must be from -2 to 1 for 2 axes, got 2"):
        cumsum(torch.ones(2, 2), 2)
    with pytest.raises(RuntimeError, match="does not take bool"):
        cumsum(torch.ones(2, dtype=torch.bool), 0)
    with pytest.raises(TypeError, match="dim"):
        cumprod(torch.ones(2), 0.0)
