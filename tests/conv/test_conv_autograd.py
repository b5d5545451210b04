"""Derivatives of every order and mode, and the ops under torch's transforms."""

import pytest
import torch
import torch.nn.functional as F
from conv_cases import ACTIVATIONS, Case, laid_out
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import dilconv
from dilconv import functional
from dilconv._runtime import planning as _planning

SMALL = [
    Case(2, 1, (7,), kernel=2, dilation=2, stride=2, padding=((2, 1),), groups=2, batch=2),
    Case(1, 2, (4, 3), kernel=2, dilation=(2, 1), stride=(1, 2)),
    Case(1, 1, (3, 2, 3), kernel=2, dilation=(2, 1, 1), groups=2),
]


def randn(device, *shapes):
    return [
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        for shape in shapes
    ]


def check_derivatives(function, args):
    assert gradcheck(
        function,
        args,
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=True,
    )
    assert gradgradcheck(function, args, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("case", SMALL, ids=str)
def test_gradcheck_convolution(case, device):
    input, weight, _ = case.tensors()
    check_derivatives(case.ours, randn(device, input.shape, weight.shape, len(weight)))


@pytest.mark.parametrize("name", ["input_grad", "weight_grad"])
def test_gradcheck_raw_gradient_ops(name, device):
    case = SMALL[0]
    args = randn(device, *(tensor.shape for tensor in case.tensors()))
    check_derivatives(lambda *tensors: case.passes(*tensors)[name](), args)


@pytest.mark.parametrize(
    ("stride", "padding", "extra", "dilation"), [(2, 1, 1, 1), (1, 0, 2, 3), (2, 3, 3, 4)]
)
def test_gradcheck_transposed(stride, padding, extra, dilation, device):
    def function(*args):
        return functional.conv_transpose2d(*args, stride, padding, (extra, 0), 2, dilation)

    check_derivatives(function, randn(device, (1, 2, 3, 3), (2, 1, 2, 2), 2))


def fused(activation, slope=0.2):
    def function(input, weight, bias, side, conv_scale, side_scale):
        finish = {"side_input": side, "conv_scale": conv_scale, "side_scale": side_scale}
        return functional.conv_bias_activation(
            input, weight, bias, 1, 1, 2, activation=activation, negative_slope=slope, **finish
        )

    return function


def fused_args(device, conv_scale_shape=(2,)):
    return randn(device, (2, 1, 4), (2, 1, 2), 2, (2, 2, 4), conv_scale_shape, ())


@pytest.mark.parametrize(
    ("activation", "slope"), [*((name, 0.2) for name in ACTIVATIONS), ("leaky_relu", -0.5)]
)
def test_gradcheck_fused(activation, slope, device):
    check_derivatives(fused(activation, slope), fused_args(device))


def test_gradcheck_fused_with_scalar_scales(device):
    check_derivatives(fused("gelu"), fused_args(device, ()))
    check_derivatives(lambda *args: fused("tanh")(*args, 1.5, -2), fused_args(device)[:4])


@pytest.mark.parametrize("position", range(6))
def test_gradcheck_fused_for_one_argument(position, device):
    args = [arg.requires_grad_(i == position) for i, arg in enumerate(fused_args(device))]
    check_derivatives(fused("silu"), args)


def pairs(device):
    """Scalar functions that reach every op, each with its stock twin, and a point."""
    weight = torch.randn(2, 2, 2, dtype=torch.float64, device=device)

    def make(module, finish):
        def function(x):
            w, b = weight * x.mean(), x[0, :, 0]
            y = module.conv_transpose1d(module.conv1d(x, w, b, dilation=2), w, b, dilation=2)
            return finish(y, w, b, x).sin().sum()

        return function

    def ours(y, w, b, side):
        return functional.conv_bias_activation(
            y, w, b, 1, 1, 2, activation="gelu", side_input=side, conv_scale=b
        )

    def stock(y, w, b, side):
        return F.gelu(b[:, None] * F.conv1d(y, w, None, 1, 1, 2) + side + b[:, None])

    point = torch.randn(1, 2, 4, dtype=torch.float64, device=device)
    return make(functional, ours), make(F, stock), point


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(grad, id="grad"),
        pytest.param(hessian, id="hessian"),
        pytest.param(lambda f: jacrev(jacrev(f)), id="reverse_twice"),
        pytest.param(lambda f: jacfwd(jacfwd(f)), id="forward_twice"),
        pytest.param(lambda f: jacrev(jacfwd(f)), id="reverse_over_forward"),
        pytest.param(lambda f: jacfwd(jacrev(jacfwd(f))), id="third_order"),
        pytest.param(lambda f: jacrev(jacrev(jacrev(f))), id="reverse_thrice"),
        pytest.param(
            lambda f: lambda x: jvp(lambda y: jvp(f, (y,), (y,))[1], (x,), (x,)), id="jvp"
        ),
        pytest.param(torch.func.functionalize, id="functionalize"),
    ],
)
def test_torch_func_transforms(transform, device):
    ours, stock, point = pairs(device)
    torch.testing.assert_close(transform(ours)(point), transform(stock)(point))


def test_forward_mode_under_no_grad(device):
    ours, stock, point = pairs(device)
    with torch.no_grad(), forward_ad.dual_level():
        dual = forward_ad.make_dual(point, torch.randn_like(point))
        results = [forward_ad.unpack_dual(function(dual)).tangent for function in (ours, stock)]
    torch.testing.assert_close(*results)


def check_vmap(function, args, mapped, count=3):
    dims = [(i % (arg.dim() + 1)) if i in mapped else None for i, arg in enumerate(args)]
    slices = [
        [torch.randn_like(arg) if i in mapped else arg.detach() for i, arg in enumerate(args)]
        for _ in range(3)
    ]
    stacked = [
        column[0] if dim is None else torch.stack(column, dim).narrow(dim, 0, count)
        for column, dim in zip(zip(*slices, strict=True), dims, strict=True)
    ]
    expected = torch.stack([function(*each) for each in slices])[:count]
    torch.testing.assert_close(vmap(function, tuple(dims))(*stacked), expected)


@pytest.mark.parametrize("count", [3, 0])
@pytest.mark.parametrize("mapped", [{0}, {1}, {2}, {0, 1}, {0, 1, 2}], ids=str)
def test_vmap_convolutions(mapped, count, device):
    args = randn(device, (2, 4, 5, 5), (4, 2, 2, 2), 4)
    check_vmap(lambda *a: functional.conv2d(*a, 2, "same", 2, 2), args, mapped, count)
    check_vmap(lambda *a: functional.conv_transpose2d(*a, 2, 1, 1, 2), args, mapped, count)


@pytest.mark.parametrize("scale_shape", [(), (2,)])
@pytest.mark.parametrize("mapped", [*({i} for i in range(6)), {0, 3}, {1, 4}, {*range(6)}], ids=str)
def test_vmap_fused(mapped, scale_shape, device):
    check_vmap(fused("silu"), fused_args(device, scale_shape), mapped)


@pytest.mark.parametrize("length", [100, 12000])
def test_only_the_gradients_asked_for_are_computed(length, device):
    """Unless asking takes longer: a small CPU layer's weight and bias go together."""
    input, weight, bias = randn(device, (1, 16, length), (16, 16, 3), 16)
    together = length == 100 and device == "cpu"
    both = ["weight_grad", "epilogue_grad"]
    hidden = 2 * input
    for target, ops in [
        (input, ["input_grad"]),
        (hidden, ["input_grad"]),
        (weight, both if together else ["weight_grad"]),
        (bias, both if together else ["epilogue_grad"]),
    ]:
        loss = functional.conv1d(hidden, weight, bias).sum()
        with _planning.recording() as choices:
            torch.autograd.grad(loss, target, retain_graph=True)
            loss.backward(inputs=[target], retain_graph=True)
        assert [choice.op for choice in choices] == 2 * ops
    with _planning.recording() as choices:
        functional.conv1d(input.detach(), weight, bias.detach()).sum().backward()
    assert [choice.op for choice in choices] == ["forward", "weight_grad"]


def test_a_frozen_layer_keeps_no_input():
    (input,) = randn("cpu", (1, 2, 5))
    output = functional.conv1d(input, torch.ones(2, 2, 3, dtype=torch.float64))
    assert output.grad_fn.saved_tensors[0] is None


@pytest.mark.parametrize("layout", ["first", "last", "reversed"])
@pytest.mark.parametrize("shape", [(4, 3, 3, 2), (4, 3, 1, 1), (4, 1, 3, 3), (1, 3, 3, 1)])
def test_gradients_have_their_tensors_strides(shape, layout, device):
    weight = laid_out(torch.randn(shape, device=device), layout)
    if layout == "last":
        weight = torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight)
    input = laid_out(torch.randn(2, shape[1], 6, 7, device=device), "last")
    args = input.requires_grad_(), weight.requires_grad_()
    grads = torch.autograd.grad(functional.conv2d(*args).sum(), args)
    assert [each.stride() for each in grads] == [each.stride() for each in args]


def test_the_output_may_be_changed_in_place(device):
    args = randn(device, (2, 5), (2, 2, 3))
    assert gradcheck(lambda *a: functional.conv1d(*a).mul_(2).relu_(), args)


def test_weights_written_through_data_are_seen(device):
    layer = dilconv.nn.Conv2d(16, 16, 3, bias=False, device=device)
    input = torch.randn(1, 16, 12, 12, device=device)
    before = layer(input)
    layer.weight.data.mul_(2)
    assert torch.equal(layer(input), 2 * before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_follows_its_dtype(dtype, device):
    args = [arg.detach().float().requires_grad_() for arg in fused_args(device)]
    input, weight, bias = args[:3]
    with torch.autocast(device, dtype):
        outputs = (
            functional.conv1d(input, weight, bias),
            functional.conv_transpose1d(args[3], weight),
            fused("relu")(*args),
        )
        assert functional.conv1d(input.double(), weight.double()).dtype == torch.float64
        integers = (tensor.detach().to(torch.int8) for tensor in (input, weight))
        assert functional.conv_bias_activation(*integers, bias.detach()).dtype == torch.int8
    assert [output.dtype for output in outputs] == [dtype] * 3
    assert torch.equal(outputs[0], functional.conv1d(*(t.to(dtype) for t in args[:3])))
    sum(output.sum() for output in outputs).backward()
    assert all(arg.grad.dtype == torch.float32 and arg.grad.any() for arg in args)


def test_complex_gradients_go_through_vendor():
    args = [
        torch.randn(shape, dtype=torch.complex128, requires_grad=True)
        for shape in ((1, 2, 5), (2, 2, 2), 2)
    ]
    with dilconv.options.override(vendor=True):
        check_derivatives(lambda *a: functional.conv1d(*a, 2, [(2, 1)], 2), args)
        check_derivatives(lambda *a: functional.conv_transpose1d(*a, 2, 1, 1), args)
