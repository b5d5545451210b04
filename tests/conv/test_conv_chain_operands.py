"""What rewritten graphs fold into a convolution, on every kernel, against float64."""

import pytest
import torch
import torch.nn.functional as F
from conv_cases import LAYOUTS, Case, as_reference, limit, on_every_kernel, relative_error

import dilconv
from dilconv._ops.layout import dim_order

ops = torch.ops.dilconv
ACTIVATIONS = {
    "none": lambda x, *_: x,
    "relu": lambda x, *_: F.relu(x),
    "leaky_relu": lambda x, slope, _: torch.where(x > 0, x, x * slope),
    "gelu_tanh": lambda x, *_: F.gelu(x, approximate="tanh"),
    "hardsigmoid": lambda x, *_: F.hardsigmoid(x),
    "mish": lambda x, *_: F.mish(x),
    "softplus": lambda x, *_: F.softplus(x),
    "snake": lambda x, slope, gain: x + gain * (slope * x).sin() ** 2,
}
NEW_ACTIVATIONS = ["gelu_tanh", "hardsigmoid", "mish", "softplus"]
CASES = [
    Case(19, 18, (45,), 7, batch=3),
    Case(9, 10, (9, 11), dilation=(1, 2), groups=2, batch=2),
    Case(1, 1, (8, 19), groups=21, batch=2),
    Case(3, 17, (4, 5, 9), stride=(1, 2, 1), batch=2),
    Case(35, 20, (5, 7), 1, batch=3),
]
# The activation, and the operands besides scale and shift. "samples" gives those a row a sample.
PROLOGUES = [
    "none centre",
    "relu samples",
    "mish centre samples",
    "leaky_relu slopes",
    "snake slopes gains centre samples",
    "snake slopes gains unscaled",
]


def spread(values, like):
    return as_reference(values).view(*values.shape, *[1] * (like.dim() - 2))


def with_prologue(words, input):
    """The input, the op's keywords, and in float64 what the convolution should then read."""
    activation, *words = words.split()
    channels = input.shape[1]
    shape = (len(input), channels) if "samples" in words else (channels,)
    given = {}
    if "unscaled" not in words:
        given |= {"scale": torch.randn(shape), "shift": torch.randn(shape)}
    if "centre" in words:  # so large that scaling before subtracting would lose the data
        given["centre"] = torch.randn(shape) * (1e5 if input.dtype == torch.float32 else 1)
        input = input.add_(spread(given["centre"], input))
    given |= {name: torch.randn(channels) for name in ("slopes", "gains") if name in words}
    wide = {name: spread(values, input) for name, values in given.items()}
    value = (as_reference(input) - wide.get("centre", 0)) * wide.get("scale", 1)
    value = value + wide.get("shift", 0)
    read = ACTIVATIONS[activation](value, wide.get("slopes"), wide.get("gains"))
    dtype = torch.promote_types(input.dtype, torch.float32)
    keywords = {f"input_{name}": values.to(dtype) for name, values in given.items()}
    return input, {**keywords, "input_activation": activation, "input_slope": 0.0}, read


def geometry(case):
    padding = [cells for pair in case.padding for cells in pair]
    names = "stride", "padding", "dilation", "groups", "padding_rule"
    values = case.stride, padding, case.dilation, case.groups, "explicit"
    return dict(zip(names, values, strict=True))


def chain(case, input, weight, **keywords):
    absent = dict.fromkeys(("bias", "side_input", "conv_scale", "input_scale", "input_shift"))
    plain = {"transposed": False, "output_padding": [], "side_after_activation": False, "frozen": 0}
    plain |= {"input_activation": "none", "input_slope": 0, "activation": "none"}
    plain |= {"negative_slope": 0, "dim_order": dim_order(input)}
    return lambda: ops.conv_chain(input, weight, **(absent | plain | geometry(case) | keywords))


def weight_grad(case, input, grad, weight, **keywords):
    layout = {"weight_size": weight.shape, "dim_order": dim_order(weight), "causal": []}
    return lambda: ops.chain_weight_grad(input, grad, **(geometry(case) | layout | keywords))


def assert_everywhere(compute, expected, dtype=torch.float32):
    # A half type rounds what the prologue gives, as well as the result.
    for _, label, result in on_every_kernel(compute, "cpu", dtype):
        assert relative_error(result, expected) <= limit(dtype), label
    with dilconv.options._override_state(vendor=True, libraries=False):
        assert relative_error(compute(), expected) <= limit(dtype), "vendor"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("words", PROLOGUES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_prologue_in_the_forward_pass_and_the_weight_gradient(case, words, layout):
    input, weight, grad = case.tensors(layout=layout)
    input, keywords, read = with_prologue(words, input)
    expected = case.stock_passes(read, weight, grad)
    frozen = int("samples" in words and layout == "last")
    assert_everywhere(chain(case, input, weight, frozen=frozen, **keywords), expected["forward"])
    assert_everywhere(weight_grad(case, input, grad, weight, **keywords), expected["weight_grad"])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("case", "layout"), [(CASES[1], "last"), (CASES[2], "sliced")], ids=str)
def test_a_prologue_in_other_dtypes(case, layout, dtype):
    input, weight, grad = case.tensors(dtype=dtype, layout=layout)
    input, keywords, read = with_prologue("snake slopes gains centre samples", input)
    expected = case.stock_passes(read, weight, grad)
    assert_everywhere(chain(case, input, weight, **keywords), expected["forward"], dtype)
    compute = weight_grad(case, input, grad, weight, **keywords)
    assert_everywhere(compute, expected["weight_grad"], dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES[1:4], ids=str)
def test_a_prologue_of_a_transposed_convolution(case, layout):
    output, weight, input = case.tensors(layout=layout)
    input, keywords, read = with_prologue("snake slopes gains centre samples", input)
    expected = case.stock_passes(output, weight, read)["input_grad"]
    assert_everywhere(chain(case, input, weight, transposed=True, **keywords), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("activation", [*NEW_ACTIVATIONS, "leaky_relu"])
@pytest.mark.parametrize("case", CASES[:3], ids=str)
def test_an_epilogue(case, activation, layout):
    input, weight, side = case.tensors(layout=layout)
    bias, slope = torch.randn(len(weight)), torch.tensor([-0.3])
    sums = case.stock(*map(as_reference, (input, weight / 8, bias))) + side
    keywords = {"slope": slope, "negative_slope": 9.0} if activation == "leaky_relu" else {}
    keywords |= {"bias": bias, "side_input": side, "activation": activation}
    compute = chain(case, input, weight / 8, **keywords)
    assert_everywhere(compute, ACTIVATIONS[activation](sums, slope.double(), None))


@pytest.mark.parametrize("where", ["input_activation", "activation"])
@pytest.mark.parametrize("activation", NEW_ACTIVATIONS)
def test_activations_at_every_magnitude(activation, where, isa):
    sizes = torch.cat([torch.logspace(-20, 30, 101), torch.linspace(0, 90, 181)])
    input = torch.cat([sizes, -sizes, torch.tensor([torch.inf, torch.nan])]).view(1, 1, -1)
    case = Case(1, 1, input.shape[2:], 1)
    result = chain(case, input, torch.ones(1, 1, 1), **{where: activation})()
    expected = ACTIVATIONS[activation](input.double())
    torch.testing.assert_close(result.double(), expected, rtol=2e-6, atol=3e-7, equal_nan=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_an_axis_that_is_declared_causal_is(axis):
    case = Case(16, 16, (22, 22), padding=0)
    input, weight, grad = case.tensors()
    causal = [int(axis == 0), int(axis == 1)]
    other = input.clone()
    other.narrow(2 + axis, 13, 9).normal_(std=5)
    grad.narrow(2 + axis, 11, 9).zero_()
    expected = case.stock_passes(input, weight, grad)

    calls = [chain(case, x, weight, causal=causal) for x in (input, other)]
    for _, label, results in on_every_kernel(lambda: [f() for f in calls], "cpu", input.dtype):
        assert relative_error(results[0], expected["forward"]) <= limit(input.dtype), label
        assert torch.equal(*(result.narrow(2 + axis, 0, 11) for result in results)), label
    keywords = {"causal": causal, "input_activation": "none", "input_slope": 0.0}
    calls = [weight_grad(case, x, grad, weight, **keywords) for x in (input, other)]
    for _, label, results in on_every_kernel(lambda: [f() for f in calls], "cpu", input.dtype):
        assert relative_error(results[0], expected["weight_grad"]) <= limit(input.dtype), label
        assert torch.equal(*results), label


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"input_centre": torch.ones(4)}, "input_centre needs both"),
        ({"input_scale": torch.ones(2, 4), "input_shift": torch.ones(4)}, r"shape \(2, 4\)"),
        ({"input_scale": torch.ones(3, 4), "input_shift": torch.ones(3, 4)}, r"shape \(2, 4\)"),
        ({"input_activation": "snake", "input_slopes": torch.ones(4)}, "needs input_slopes and"),
        ({"input_slopes": torch.ones(3)}, r"input_slopes must have shape \(4,\)"),
        ({"activation": "snake"}, "activation must be one of"),
        ({"slope": torch.ones(4)}, r"slope must have shape \(1,\)"),
        ({"causal": [1, 0]}, "causal needs no value, or one for each"),
    ],
)
def test_bad_operands_are_refused(keywords, message):
    case = Case(4, 4, (8,), batch=2)
    with pytest.raises(ValueError, match=message):
        chain(case, *case.tensors()[:2], **keywords)()
