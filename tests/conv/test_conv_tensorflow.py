"""dilconv.tf."""

import pytest
import torch
from conv_cases import Case

import dilconv
from dilconv import tf
from dilconv._runtime import planning as _planning


def test_recorded_results(tensorflow_cases, isa, device):
    cases = [case for case in tensorflow_cases if case["op"] in ("conv2d", "conv3d")]
    assert cases
    names = "input", "filters", "out_backprop", "output", "input_grad", "filters_grad"
    for case in cases:
        input, filters, grad, *expected = (
            torch.tensor(case[name]["values"], device=device).float().reshape(case[name]["shape"])
            for name in names
        )
        settings = {key: case[key] for key in ("strides", "padding", "dilations")}
        op = case["op"]
        with dilconv.options.override(winograd=False):
            output = getattr(tf, op)(input.requires_grad_(), filters.requires_grad_(), **settings)
            results = [
                output,
                getattr(tf, f"{op}_backprop_input")(input.shape, filters, grad, **settings),
                getattr(tf, f"{op}_backprop_filter")(input, filters.shape, grad, **settings),
                *torch.autograd.grad(output, (input, filters), grad),
            ]
        torch.testing.assert_close(results, expected + expected[1:], rtol=0, atol=0)


def as_filters(weight):
    return weight.permute(*range(2, weight.dim()), 1, 0).contiguous()


def arranged(tensor, data_format):
    if data_format == "NCHW_VECT_C":
        return tf.to_vect_c(tensor)
    return tensor.movedim(1, -1).contiguous() if data_format.endswith("C") else tensor


def full_rank(values, data_format, neutral):
    last = data_format in ("NHWC", "NDHWC")
    return [neutral, *values, neutral] if last else [neutral, neutral, *values]


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW", "NDHWC", "NCDHW"])
def test_every_pass_in_every_format(data_format, device):
    rank = len(data_format) - 2
    padding = ((1, 2), (0, 3), (2, 0))[:rank]
    case = Case(2, 3, (7, 6, 5)[:rank], 2, (2, 3, 1)[:rank], (2, 1, 3)[:rank], padding, 2, 2)
    tensors = case.tensors(device, torch.float64)
    expected = case.stock_passes(*tensors)
    input, grad = (arranged(tensor, data_format) for tensor in tensors[::2])
    filters = as_filters(tensors[1])
    settings = (
        full_rank(case.stride, data_format, 1),
        full_rank(padding, data_format, [0, 0]),
        data_format.lower(),
        case.dilation,
    )
    sizes = torch.tensor(input.shape), list(filters.shape)
    results = (
        getattr(tf, f"conv{rank}d")(input, filters, *settings),
        getattr(tf, f"conv{rank}d_backprop_input")(sizes[0], filters, grad, *settings),
        getattr(tf, f"conv{rank}d_backprop_filter")(input, sizes[1], grad, *settings),
    )
    references = [arranged(expected[name], data_format) for name in ("forward", "input_grad")]
    references.append(as_filters(expected["weight_grad"]))
    torch.testing.assert_close(results, references, check_device=False, check_stride=True)


@pytest.mark.parametrize("filter_format", ["HWIO", "OIHW", "OIHW_VECT_I"])
@pytest.mark.parametrize("data_format", ["NHWC", "NCHW", "NCHW_VECT_C"])
def test_the_fused_op_in_every_format(data_format, filter_format, device):
    case = Case(4, 4, (6, 7), dilation=2, groups=2)
    input, weight, side = case.tensors(device, torch.float64)
    bias = torch.randn(8, dtype=torch.float64, device=device)
    filters = {"HWIO": as_filters(weight), "OIHW": weight, "OIHW_VECT_I": tf.to_vect_c(weight)}
    output = tf.fused_conv2d_bias_activation(
        arranged(input, data_format),
        filters[filter_format],
        bias,
        padding="same",
        conv_input_scale=0.5,
        side_input_scale=2.0,
        side_input=arranged(side, data_format),
        data_format=data_format,
        filter_format=filter_format,
        dilations=2,
    )
    expected = (0.5 * case.stock(input, weight) + 2 * side + bias[:, None, None]).relu()
    torch.testing.assert_close(output, arranged(expected, data_format))


def test_vect_c_puts_each_channel_in_its_place():
    tensor = torch.randn(2, 8, 3, 5)
    packed = tf.to_vect_c(tensor)
    assert packed.shape == (2, 2, 3, 5, 4)
    assert all(torch.equal(packed[:, c // 4, ..., c % 4], tensor[:, c]) for c in range(8))
    assert torch.equal(tf.from_vect_c(packed), tensor)


def test_nhwc_tensors_reach_the_kernel_uncopied():
    tensors = torch.randn(1, 5, 5, 3), torch.randn(3, 3, 3, 2)
    with _planning.recording() as choices, torch.profiler.profile() as profile:
        output = tf.conv2d(*tensors, 1, "SAME")
    assert [choice.copied for choice in choices] == [[]]
    assert "aten::copy_" not in [event.name for event in profile.events()]
    assert output.is_contiguous()


def conv(input=(1, 5, 5, 4), filters=(3, 3, 4, 4), strides=1, padding="VALID", **more):
    return tf.conv2d(torch.ones(input), torch.ones(filters), strides, padding, **more)


def fused(input=(1, 5, 5, 4), filters=(3, 3, 4, 4), bias=4, **more):
    return tf.fused_conv2d_bias_activation(*map(torch.ones, (input, filters, bias)), **more)


def test_side_inputs_that_are_ignored():
    for side in (torch.empty(0), torch.full((1, 3, 3, 4), float("nan")), torch.ones(7)):
        assert torch.equal(fused(side_input=side), fused())


@pytest.mark.parametrize(
    ("input", "filters", "padding", "output"),
    [
        ((0, 5, 5, 4), (3, 3, 4, 2), "VALID", (0, 3, 3, 2)),
        ((1, 2, 5, 4), (3, 3, 4, 2), "VALID", (1, 0, 3, 2)),
        ((1, 0, 5, 4), (3, 3, 4, 2), "SAME", (1, 0, 5, 2)),
        ((1, 5, 5, 4), (3, 3, 4, 0), "SAME", (1, 5, 5, 0)),
    ],
)
def test_empty_outputs(input, filters, padding, output):
    args = [torch.ones(shape, requires_grad=True) for shape in (input, filters)]
    result = tf.conv2d(*args, 1, padding)
    assert result.shape == fused(input, filters, filters[-1], padding=padding).shape == output
    zeros = [torch.zeros(input), torch.zeros(filters)]
    torch.testing.assert_close(torch.autograd.grad(result.sum(), args), zeros)
    grads = (
        tf.conv2d_backprop_input(input, args[1], result, 1, padding),
        tf.conv2d_backprop_filter(args[0], filters, result, 1, padding),
    )
    torch.testing.assert_close(grads, zeros)


def backprop(sizes, grad):
    return tf.conv2d_backprop_input(sizes, torch.ones(3, 3, 4, 4), torch.ones(grad), 1, "VALID")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: conv(strides=[1, 1, 1]), "strides must have 1, 2 or 4 entries"),
        (lambda: conv(dilations=[1] * 5), "dilations must have 1, 2 or 4 entries"),
        (lambda: conv(strides=[2, 1, 1, 1]), "strides must be 1 on the batch and channel"),
        (lambda: conv(dilations=[1, 1, 1, 2]), "dilations must be 1 on the batch and channel"),
        (lambda: conv(strides=0), "strides must be at least 1"),
        (lambda: conv(dilations=[1, -1]), "dilations must be at least 1"),
        (lambda: conv(padding="causal"), "padding must be one of SAME, VALID"),
        (lambda: conv(padding=[[1, 1]] * 2), "padding must have 4 entries"),
        (lambda: conv(padding=[0] * 4), "pair per axis"),
        (lambda: conv(padding=[[1, 1]] * 4), "padding must be 0 on the batch and channel"),
        (lambda: conv(padding=[[0, 0], [-3, 0], [0, 0], [0, 0]]), "padding must be at least 0"),
        (lambda: conv(input=(5, 5, 4)), "input must have 4 axes"),
        (lambda: conv(filters=(3, 4, 4)), "filters must have 4 axes"),
        (lambda: conv(filters=(3, 3, 3, 4)), "input depth 4 .* filter depth 3"),
        (lambda: conv(filters=(3, 3, 0, 4)), "filter depth must be at least 1"),
        (lambda: conv(filters=(3, 3, 2, 3)), "output depth 3 must be divisible by 2"),
        (lambda: conv(dilations=3), "spans 7 .* padded input size 5"),
        (lambda: conv(data_format="NCHW_VECT_C"), "data_format must be one of NHWC, NCHW,"),
        (lambda: backprop((1, 5, 5), (1, 3, 3, 4)), "input_sizes must have 4 entries"),
        (lambda: backprop((1, 5, 5, 4), (1, 2, 3, 4)), r"out_backprop .* shape \(1, 3, 3, 4\)"),
        (lambda: backprop((0, 5, 5, 4), (1, 3, 3, 4)), r"out_backprop .* shape \(0, 3, 3, 4\)"),
        (lambda: fused(filter_format="HWOI"), "filter_format must be one of"),
        (lambda: fused(activation_mode="Swish"), "activation must be one of"),
        (lambda: fused(side_input_scale=1.0), "needs a side_input"),
        (lambda: fused(side_input_scale=1.0, side_input=torch.ones(1, 3, 3, 2)), "side_input must"),
        (lambda: fused(bias=3), "bias must have shape"),
        (lambda: fused(data_format="NCHW_VECT_C"), r"conv_input must have shape \[N, C/4"),
        (
            lambda: fused((1, 1, 5, 5, 4), (3, 3, 4, 6), 6, data_format="NCHW_VECT_C"),
            "multiple of 4",
        ),
        (lambda: tf.to_vect_c(torch.ones(1, 6, 2, 2)), "multiple of 4"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
