"""conv_bias_activation against the unfused composition, in float and int8."""

import pytest
import torch
from conv_cases import (
    ACTIVATIONS,
    FLOATS,
    LAYOUTS,
    Case,
    as_reference,
    laid_out,
    limit,
    machines,
    on_every_kernel,
    random_case,
    relative_error,
)

import dilconv
from dilconv._ops.layout import per_channel
from dilconv._runtime import planning as _planning
from dilconv.functional import conv_bias_activation

CASES = [
    Case(17, 19, (7, 9), dilation=2, batch=2),
    Case(3, 5, (3, 4, 19), dilation=2),
    Case(1, 1, (6, 19), dilation=2, groups=18),
    Case(4, 6, (37,), kernel=2, dilation=3, stride=2, groups=2),
]


def operands(case, device, dtype, layout="first"):
    """Input, weight, bias, side input, conv scale and side scale, and an output gradient."""
    input, weight, side = case.tensors(device, dtype, layout)
    weight /= weight[0].numel() ** 0.5
    bias, scale = torch.randn(2, len(weight), device=device, dtype=dtype)
    return [input, weight, bias, side, scale, bias.new_tensor(0.75)], torch.randn_like(side)


def fused(case, activation, input, weight, bias, side, conv_scale, side_scale, **more):
    return conv_bias_activation(
        input,
        weight,
        bias,
        *case.geometry,
        activation=activation,
        side_input=side,
        conv_scale=conv_scale,
        side_scale=side_scale,
        **more,
    )


def unfused(case, function, input, weight, bias, side, conv_scale, side_scale):
    conv_scale, bias = (
        per_channel(torch.as_tensor(values, dtype=input.dtype), input.dim())
        for values in (conv_scale, bias)
    )
    return function(conv_scale * case.stock(input, weight) + side_scale * side + bias)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_forward_on_every_kernel(activation, dtype, device):
    for number, case in enumerate(CASES):
        layout = LAYOUTS[(number + len(activation)) % 2]
        args, _ = operands(case, device, dtype, layout)
        expected = unfused(case, ACTIVATIONS[activation], *map(as_reference, args))
        results = on_every_kernel(lambda c=case, a=args: fused(c, activation, *a), device, dtype)
        for algorithm, label, result in results:
            assert relative_error(result, expected) <= limit(dtype, algorithm), (case, label)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_number_scales_and_the_kept_argument(case, layout, device):
    (input, weight, bias, side, _, _), _ = operands(case, device, torch.float32, layout)
    side = laid_out(side, "sliced")
    flat = [cells for pair in case.padding for cells in pair]
    geometry = case.stride, flat, case.dilation, case.groups, "explicit"
    tensors = input, weight, bias, side
    argument = unfused(case, lambda x: x, *map(as_reference, tensors), 1.5, -0.25)

    def compute():
        settings = "silu", 0.0, 1.5, -0.25, False, True
        return torch.ops.dilconv.conv_bias_activation(*tensors, None, None, *geometry, *settings)

    for algorithm, label, (output, kept) in on_every_kernel(compute, device, torch.float32):
        bound = limit(torch.float32, algorithm)
        assert relative_error(kept, argument) <= bound, label
        assert relative_error(output, ACTIVATIONS["silu"](argument)) <= bound, label


@pytest.mark.parametrize("algorithm", [None, "vendor"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients_match_the_composition(activation, algorithm, device):
    case = CASES[0]
    args, grad = operands(case, device, torch.float32)
    references = [as_reference(arg).requires_grad_() for arg in args]
    expected = unfused(case, ACTIVATIONS[activation], *references)
    expected = expected, *torch.autograd.grad(expected, references, as_reference(grad))
    with dilconv.options.override(vendor=algorithm is not None, algorithm=algorithm):
        output = fused(case, activation, *(arg.requires_grad_() for arg in args))
        results = output, *torch.autograd.grad(output, args, grad)
    for number, (result, reference) in enumerate(zip(results[:-1], expected[:-1], strict=True)):
        assert relative_error(result, reference.detach()) <= limit(torch.float32), number
    # One sum of terms with both signs: its error scales with the terms, not with the total.
    assert abs(results[-1].item() - expected[-1].item()) <= limit(torch.float32) * grad.norm()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_epilogue_gradient_on_every_instruction_set(activation, dtype, device):
    layouts = [("first", "first"), ("last", "last"), ("sliced", "last"), ("last", "first")]
    shapes = [(2, 19, 37), (1, 35, 5, 7), (2, 17, 2, 3, 5), (3, 16, 4, 8)]
    for shape, (grad_layout, saved_layout) in zip(shapes, layouts, strict=True):
        grad = laid_out(torch.randn(shape).to(device, dtype), grad_layout)
        argument = (3 * torch.randn(shape)).to(device, dtype)
        keeps_argument = activation in ("gelu", "silu", "hardswish")
        saved = laid_out(
            argument if keeps_argument else ACTIVATIONS[activation](argument), saved_layout
        )
        point = as_reference(saved)
        from_value = {"elu": (point + 1).clamp(max=1), "sigmoid": point * (1 - point)}
        from_value["tanh"] = 1 - point * point
        slope = from_value.get(activation)
        if slope is None:
            slope = torch.func.grad(lambda x: ACTIVATIONS[activation](x).sum())(point)
        expected = as_reference(grad) * slope
        for machine in machines(device, torch.float32):
            with dilconv.options._override_state(**machine):
                result, sums = torch.ops.dilconv.epilogue_grad(
                    grad, None if activation == "none" else saved, activation, 0.01, True
                )
            if activation != "none":
                assert relative_error(result, expected) <= limit(dtype, "direct"), machine
            totals = expected.sum([0, *range(2, len(shape))])
            assert relative_error(sums, totals) <= limit(dtype, "direct"), machine


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(activation, dtype, device):
    values = [0, 1e-4, 0.3, 1, 2.99, 3, 5.5, 6, 9, 20, 90, 200, 6e4, float("nan")]
    input = torch.tensor([[values + [-value for value in values]]]).to(device, dtype)
    expected = ACTIVATIONS[activation](as_reference(input))

    def compute():
        return conv_bias_activation(input, input.new_ones(1, 1, 1), activation=activation)

    tolerance = limit(dtype, "direct")
    for _, label, result in on_every_kernel(compute, device, dtype):
        torch.testing.assert_close(
            as_reference(result),
            expected,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=label,
        )


@pytest.mark.parametrize("activation", ["relu", "relu6", "tanh"])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_activations_that_hide_infinities_keep_them_local(value, activation, device):
    case = CASES[0]
    args, _ = operands(case, device, torch.float32)
    args[0][0, 1, 3, 4] = args[3][1, 2, 0, 0] = value
    expected = unfused(case, ACTIVATIONS[activation], *map(as_reference, args))
    results = on_every_kernel(lambda: fused(case, activation, *args), device, torch.float32)
    for _, label, result in results:
        torch.testing.assert_close(
            as_reference(result), expected, rtol=1e-4, atol=1e-4, equal_nan=True, msg=label
        )


def test_a_zero_side_scale_leaves_the_side_input_unread(device):
    case = CASES[0]
    (input, weight, bias, side, _, _), _ = operands(case, device, torch.float32)
    output = fused(case, "relu", input, weight, bias, side.fill_(float("nan")), 1.0, 0)
    torch.testing.assert_close(output, fused(case, "relu", input, weight, bias, None, 1.0, 1.0))


def test_spellings_of_the_same_call(device):
    case = CASES[3]
    (input, weight, bias, side, _, _), _ = operands(case, device, torch.float32)
    expected = fused(case, "none", input, weight, bias, side, 2.0, 0.5)
    scales = torch.tensor(2.0), input.new_tensor(0.5)
    torch.testing.assert_close(fused(case, None, input, weight, bias, side, *scales), expected)
    unbatched = fused(case, "None", input[0], weight, bias, side[0], 2, 0.5)
    torch.testing.assert_close(unbatched, expected[0])


@pytest.mark.parametrize(
    ("activation", "slope", "saves_argument"),
    [(name, 0.01, name in ("gelu", "silu", "hardswish")) for name in ACTIVATIONS if name != "none"]
    + [("leaky_relu", 0.0, False), ("leaky_relu", -0.5, True)],
)
def test_saves_only_what_determines_the_derivative(activation, slope, saves_argument):
    case = CASES[0]
    (input, weight, bias, side, _, _), _ = operands(case, "cpu", torch.float32)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = fused(
            case, activation, input, weight, bias.requires_grad_(), side, 2, 3, negative_slope=slope
        )
    assert len(saved) == 1
    assert (saved[0].data_ptr() != output.data_ptr()) == saves_argument
    with _planning.recording() as choices:
        output.sum().backward()
    assert [choice.op for choice in choices] == ["epilogue_grad"]


def int8_operands(case, device, layout):
    tensors = case.tensors(
        device, torch.int8, layout, lambda shape: torch.randint(-128, 128, shape)
    )
    channels, terms = len(tensors[1]), tensors[1][0].numel()
    bias = 20 * torch.randn(channels, device=device)
    scale = (torch.rand(channels, device=device) + 0.5) / (80 * terms**0.5)
    return tensors[0], tensors[1], bias, tensors[2], scale, 0.3


def int8_reference(case, relu, input, weight, bias, side, conv_scale, side_scale):
    bias, conv_scale = (per_channel(t.cpu(), input.dim()) for t in (bias, conv_scale))
    total = case.stock(as_reference(input), as_reference(weight)).float() * conv_scale
    total = (as_reference(side) * torch.tensor(side_scale).double() + total.double()).float()
    return (total + bias).round().clamp(0 if relu else -128, 127).to(torch.int8)


@pytest.mark.parametrize("layout", [*LAYOUTS, "sliced"])
@pytest.mark.parametrize(
    "case", [*CASES, Case(67, 70, (5, 9)), *map(random_case, range(16))], ids=str
)
def test_int8_is_bit_exact(case, layout, device):
    args = int8_operands(case, device, layout)
    activation = "relu" if case.outs % 2 else None
    expected = int8_reference(case, activation, *args)
    for _, label, result in on_every_kernel(
        lambda: fused(case, activation, *args), device, torch.int8
    ):
        assert torch.equal(result.cpu(), expected), label
    with dilconv.options.override(vendor=True, algorithm="vendor"):
        assert torch.equal(fused(case, activation, *args).cpu(), expected)


@pytest.mark.parametrize(
    "case",
    [
        Case(20, 36, (7, 9), dilation=2, batch=2),
        Case(4, 4, (5, 19), dilation=2, stride=2),
        Case(6, 2, (6, 7), dilation=3, groups=2),
        Case(1, 1, (6, 7), dilation=2, groups=20),
    ],
    ids=str,
)
def test_int8_vect_c_is_bit_exact(case, device):
    input, weight, bias, side, conv_scale, side_scale = args = int8_operands(case, device, "first")
    expected = dilconv.tf.to_vect_c(int8_reference(case, True, *args))

    def compute(layout="first"):
        packed_input, packed_side = (
            laid_out(dilconv.tf.to_vect_c(t), layout) for t in (input, side)
        )
        geometry = case.stride, [(0, 0), (0, 0), *case.padding]
        finish = conv_scale, side_scale, packed_side, "Relu"
        return dilconv.tf.fused_conv2d_bias_activation(
            packed_input, weight, bias, *geometry, *finish, "NCHW_VECT_C", "OIHW", case.dilation
        )

    for _, label, result in on_every_kernel(compute, device, torch.int8):
        assert result.is_contiguous()
        assert torch.equal(result.cpu(), expected), label
    assert torch.equal(compute("sliced").cpu(), expected)
    with dilconv.options.override(vendor=True, algorithm="vendor"):
        assert torch.equal(compute().cpu(), expected)


@pytest.mark.parametrize(
    ("channels", "kernel"),
    [(21845, (3,)), (21846, (3,)), (16383, (2,)), (3640, (3, 3)), (3641, (3, 3)), (606, (3, 3, 3))],
)
@pytest.mark.parametrize("value", [-128, 127])
def test_int8_sums_at_the_limit_of_a_winograd_tile(channels, kernel, value):
    input = torch.full((1, channels, *(taps + 1 for taps in kernel)), value, dtype=torch.int8)
    weight = torch.full((1, channels, *kernel), -128, dtype=torch.int8)
    algorithms = set()
    for algorithm, label, result in on_every_kernel(
        lambda: conv_bias_activation(input, weight, activation=None, conv_scale=2.0**-24),
        "cpu",
        torch.int8,
    ):
        algorithms.add(algorithm)
        assert (result == round(weight.numel() * value * -128 / 2**24)).all(), label
    assert ("winograd" in algorithms) == (channels != 21846)


@pytest.mark.parametrize(("first", "second"), [(-128, -128), (127, -128), (127, 127)])
def test_the_longest_int8_sum(first, second, device):
    terms = 131071
    input, weight = (
        torch.full((1, terms, 1), value, dtype=torch.int8, device=device)
        for value in (first, second)
    )

    def compute():
        return conv_bias_activation(input, weight, activation=None, conv_scale=2.0**-25)

    for _, label, result in on_every_kernel(compute, device, torch.int8):
        assert result.item() == round(terms * first * second / 2**25), label
