"""Derivatives and transforms of window reductions, pools and scans."""

import math
import random

import pytest
import torch
import window_reference as reference
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint
from window_reference import assert_equal, channels_last, random_window

from dilconv import functional as F

WINDOW = [2, 3], [2, 1], [1, 2], [2, 1], [(3, 0), (-1, 2)]


def windowed(reducer, window=WINDOW):
    return lambda x: F.reduce_window(x, 0.25, reducer, *window)


FUNCTIONS = {
    **{name: windowed(name) for name in ("sum", "prod", "max", "min")},
    "callable": windowed(torch.logaddexp),
    "same": windowed("max", ([1, 2], [1, 2], None, [1, 2], "same")),
    "max_pool": lambda x: F.max_pool1d(x, 2, 2, 3, 2, ceil_mode=True).clamp(min=-9),
    "indices": lambda x: F.max_pool2d(x[None], 2, 1, return_indices=True)[0],
    "avg_pool": lambda x: F.avg_pool2d(x[None], 2, 2, 1, True, False, dilation=(1, 2)),
    "cumsum": lambda x: F.cumsum(x, 0, exclusive=True),
    "cumprod": lambda x: F.cumprod(x, -1, reverse=True),
}


def sample(device, *shape):
    return torch.randn(shape or (3, 4), dtype=torch.float64, device=device, requires_grad=True)


def check_derivatives(function, *inputs):
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradcheck(name, device):
    check_derivatives(FUNCTIONS[name], sample(device))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_vendor_gradients_match(name, device, request):
    x = sample(device)
    expected = torch.func.jacrev(FUNCTIONS[name])(x)
    request.getfixturevalue("without_libraries")
    torch.testing.assert_close(torch.func.jacrev(FUNCTIONS[name])(x), expected)


@pytest.mark.parametrize("reducer", ["sum", "prod", "max", "min", torch.logaddexp])
@pytest.mark.parametrize("seed", range(4))
def test_gradcheck_with_init_on_random_windows(reducer, seed, device):
    shape, *window = random_window(random.Random(f"{seed}"), 1 + seed % 3)
    init = torch.tensor(0.3, dtype=torch.float64, device=device, requires_grad=True)
    check_derivatives(
        lambda x, start: F.reduce_window(x, start, reducer, *window), sample(device, *shape), init
    )


@pytest.mark.parametrize("taps", [3, 11])
def test_products_are_right_at_zeros(taps, device):
    x = sample(device, 16).detach()
    x[[2, 9, 10]] = 0
    check_derivatives(windowed("prod", ([taps], None, None, None, [(2, 1)])), x.requires_grad_())


@pytest.mark.parametrize("reducer", ["max", "min"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_first_extreme_or_last_nan_takes_the_gradient(reducer, dtype, device, isa):
    rng = random.Random(f"{reducer}{dtype}{isa}")
    choices = torch.tensor([0.0, -0.0, 1, -1] * 6 + [math.inf, -math.inf, math.nan])
    for rank in (1, 2, 3, 4, 4):
        shape, *window = random_window(rng, rank)
        x = choices[torch.randint(len(choices), shape)].to(device, dtype)
        x = (channels_last(x) if rank == 4 else x).requires_grad_()
        init = x.new_tensor(rng.choice([0, 1, math.inf, -math.inf]), requires_grad=True)
        result = F.reduce_window(x, init, reducer, *window)
        assert_equal(result, reference.reduce_window(x, init.item(), reducer, *window))

        values, wins = [*x.flatten().tolist(), init.item()], [0] * (x.numel() + 1)
        _, offsets = reference.windows(shape, *window)
        for members, best in zip(offsets, result.flatten().tolist(), strict=True):
            nans = [offset for offset in members if math.isnan(values[offset])]
            wins[nans[-1] if nans else next(o for o in [*members, -1] if values[o] == best)] += 1
        gradients = torch.autograd.grad(result.sum(), (x, init))
        assert_equal(torch.cat([g.flatten() for g in gradients]), x.new_tensor(wins))


def test_ties_break_in_row_major_order(device):
    x = torch.tensor([[0.0, 1], [1, 0]], device=device, requires_grad=True)
    F.reduce_window(x, 1, "max", [2, 2]).sum().backward()
    assert x.grad.tolist() == [[0, 1], [0, 0]]


@pytest.mark.parametrize("reducer", ["sum", "prod", "max", torch.logaddexp])
@pytest.mark.parametrize("size", [0, 1])
def test_windows_that_miss_the_input(reducer, size, device):
    x, init = sample(device, size), sample(device, 1)[0]
    result = F.reduce_window(x, init, reducer, [2], None, None, [2], [(1, 2 - size)])
    assert_equal(result, init[None])
    gradients = torch.autograd.grad(result.sum(), (x, init))
    assert [g.tolist() for g in gradients] == [[0] * size, 1]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_transforms(name, device):
    function, xs = FUNCTIONS[name], sample(device, 3, 2, 4)

    def loss(x):
        return function(x).square().sum()

    for mapped in (function, torch.func.grad(loss)):
        expected = torch.stack([mapped(x) for x in xs.unbind(1)])
        torch.testing.assert_close(torch.vmap(mapped, 1)(xs), expected)
    x = xs[:, 0]
    hessian = torch.autograd.functional.hessian(loss, x)
    torch.testing.assert_close(torch.func.hessian(loss)(x), hessian)
    torch.testing.assert_close(torch.func.jacfwd(torch.func.jacfwd(loss))(x), hessian)


@pytest.mark.parametrize("reducer", ["sum", "max"])
def test_vmap_over_init(reducer, device):
    x, inits = sample(device), sample(device, 3)
    gradient = torch.func.grad(
        lambda init: F.reduce_window(x, init, reducer, *WINDOW).square().sum()
    )
    expected = torch.stack([gradient(init) for init in inits])
    torch.testing.assert_close(torch.vmap(gradient)(inits), expected)


@pytest.mark.parametrize(
    ("backend", "dynamic"),
    [("aot_eager", True), pytest.param("inductor", False, marks=pytest.mark.slow)],
)
def test_compile(backend, dynamic, device):
    def everything(x):
        return torch.stack([function(x).square().sum() for function in FUNCTIONS.values()])

    compiled = torch.compile(everything, backend=backend, fullgraph=True, dynamic=dynamic or None)
    x = sample(device, 7, 9)
    actual, expected = compiled(x), everything(x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*[torch.autograd.grad(y.sum(), x) for y in (actual, expected)])


def test_fake_kernels_agree(device):
    ops, x = torch.ops.dilconv, channels_last(sample(device, 2, 3, 5, 6).detach()).requires_grad_()
    window, pool = (
        ([2, 2], [1, 2], [2, 1], [1, 2], [1, 0, 0, 1]),
        ([2, 2], [1, 1], [0, 0], [1, 1], False),
    )
    init = x.new_zeros(())
    values, indices = ops.reduce_window_with_indices(x.detach(), init, "min", *window, False)
    for op, args in [
        (ops.reduce_window, (x, init, "max", *window, True)),
        (ops.reduce_window_with_indices, (x, init, "max", [2], [1], [1], [1], [0, 0], False)),
        (ops.window_scatter, (values.requires_grad_(), indices, [5, 6], *window)),
        (ops.max_pool, (x, *pool)),
        (ops.max_pool_with_indices, (x, *pool)),
        (ops.avg_pool, (x, *pool, False, None)),
        (ops.avg_pool_backward, (x, [6, 7], False, *pool, True, 3)),
        (ops.scan, (x, 1, "prod", True, False)),
        (ops.linear_recurrence, (x.contiguous().detach(), x, -1, True)),
    ]:
        checks = "test_schema", "test_faketensor", "test_autograd_registration"
        assert set(torch.library.opcheck(op, args, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", ["sum", "prod", "max", "avg_pool", "cumsum"])
def test_gradients_repeat_exactly(name, device):
    x = torch.randn(150, 200, device=device, requires_grad=True)
    result = FUNCTIONS[name](x)
    grad = torch.randn_like(result)
    first, *others = [torch.autograd.grad(result, x, grad, retain_graph=True) for _ in range(3)]
    for other in others:
        assert_equal(other, first)


@pytest.mark.parametrize("reducer", ["sum", "prod", "max"])
def test_scalar_operand(reducer, device):
    x = sample(device, 1)[0].abs() + 1
    check_derivatives(windowed(reducer, [[]]), x)


@pytest.mark.parametrize("name", ["prod", "max", "cumprod"])
def test_checkpoint_and_saved_tensor_hooks(name, device):
    x = sample(device)
    expected = torch.autograd.grad(FUNCTIONS[name](x).sum(), x)
    with torch.autograd.graph.save_on_cpu():
        result = checkpoint(FUNCTIONS[name], x, use_reentrant=False)
        assert_equal(torch.autograd.grad(result.sum(), x), expected)
