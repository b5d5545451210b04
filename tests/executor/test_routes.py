"""Which calls a layer makes: on the native kernels, and where PyTorch's come first, as on CUDA."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import dilconv
from dilconv import functional

LAYERS = [
    (nn.Conv1d(4, 6, 3, padding="same", dilation=2), (2, 4, 9)),
    (nn.Conv2d(4, 4, 3, 2, 1, groups=4), (2, 4, 9, 8)),
    (nn.Conv3d(4, 2, 1, bias=False), (4, 3, 3, 3)),
    (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1), (2, 4, 5, 5)),
    (nn.MaxPool1d(3, 1, 1, 2), (2, 4, 9)),
    (nn.MaxPool2d(3, 2, 1, ceil_mode=True), (2, 4, 9, 8)),
    (nn.AvgPool2d(3, 2, 1), (2, 4, 9, 8)),
    (nn.AvgPool3d(2, divisor_override=3), (2, 4, 4, 4, 4)),
]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **(kwargs or {}))

    @property
    def ours(self):
        return [name.removeprefix("dilconv::") for name in self.names if "dilconv" in name]


def step(layer, input):
    input = input.detach().requires_grad_()
    output = layer(input)
    leaves = [input, *layer.parameters()]
    return output, torch.autograd.grad(output, leaves, torch.ones_like(output))


@pytest.fixture
def vendor_first():
    with dilconv.options._override_state(vendor=True, vendor_first=True):
        yield


@pytest.mark.parametrize(
    ("layer", "forward"),
    [
        (dilconv.nn.Conv2d(4, 4, 3), "conv"),
        (dilconv.nn.ConvTranspose2d(4, 6, 3, 2), "conv_transpose"),
        (dilconv.nn.ConvBiasActivation2d(4, 4, 3, activation="gelu"), "conv_bias_activation"),
    ],
)
def test_a_backward_pass_is_one_native_call(layer, forward):
    with Calls() as calls:
        step(layer, torch.randn(2, 4, 8, 8))
    assert calls.ours == [forward, "conv_backward"]


@pytest.mark.parametrize("frozen", ["nothing", "input", "weight"])
@pytest.mark.parametrize("stock", [nn.Conv2d(4, 6, 3, 2), nn.ConvTranspose2d(4, 6, 3, 2)])
def test_a_step_has_the_stock_flops_and_layouts(stock, frozen):
    def run(layer):
        layer = layer.to(memory_format=torch.channels_last).requires_grad_(frozen != "weight")
        input = torch.ones(2, 4, 8, 8).to(memory_format=torch.channels_last)
        leaves = [
            t for t in (input.requires_grad_(frozen != "input"), layer.weight) if t.requires_grad
        ]
        with FlopCounterMode(display=False) as counter:
            layer.forward(input).sum().backward()
        return counter.get_total_flops(), [leaf.grad for leaf in leaves]

    ours, theirs = run(dilconv.convert(copy.deepcopy(stock))), run(copy.deepcopy(stock))
    torch.testing.assert_close(ours, theirs, check_stride=True)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("stock", "shape"), LAYERS, ids=str)
def test_what_torch_can_compute_goes_to_it_whole(stock, shape, last, vendor_first, device):
    layer, input = dilconv.convert(copy.deepcopy(stock)).to(device), torch.randn(shape)
    input = (
        input.to(device).movedim(1, -1).contiguous().movedim(-1, 1) if last else input.to(device)
    )
    with Calls() as calls:
        result = step(layer, input)
    assert calls.ours == []
    with dilconv.options.override(vendor=False):
        expected = step(layer, input)
    torch.testing.assert_close(result, expected)
    assert result[0].stride() == expected[0].stride()
    rows = dilconv.explain(step, layer, input)
    assert {row.algorithm for row in rows} == {"vendor"}


def test_scans_go_to_torch_too(vendor_first, device):
    input = torch.tensor([2.0, 0, 3], device=device, requires_grad=True)
    with Calls() as calls:
        functional.cumprod(input, 0, exclusive=True, reverse=True).sum().backward()
    assert (calls.ours, input.grad.tolist()) == ([], [0, 3, 1])


@pytest.mark.parametrize(
    ("compute", "algorithm"),
    [
        (lambda x: functional.conv1d(x, x[:, :, :3], padding="causal"), "vendor"),
        (lambda x: functional.conv_bias_activation(x, x[:, :, :3]), "vendor"),
        (lambda x: functional.max_pool1d(x, 3, 1, 2), "ours"),
        (lambda x: functional.avg_pool1d(x, 3, dilation=2), "ours"),
        (lambda x: functional.reduce_window(x, 0, "sum", [1, 1, 3]), "ours"),
    ],
)
def test_ours_run_where_torch_has_no_such_op(compute, algorithm, vendor_first, device):
    input = torch.randn(2, 2, 9, device=device)
    with dilconv.options.override(vendor=False):
        expected = compute(input)
    torch.testing.assert_close(compute(input), expected)
    (row,) = dilconv.explain(compute, input)
    assert (row.algorithm == "vendor") == (algorithm == "vendor")


def test_the_vendor_input_gradient_is_torchs_own(vendor_first):
    input = torch.randn(1, 4, 9, requires_grad=True)
    output = functional.conv1d(input, torch.randn(4, 1, 3), padding="causal", groups=4)
    with torch.profiler.profile() as profile:
        output.backward(torch.ones_like(output))
    names = [event.name for event in profile.events()]
    assert "aten::convolution_backward" in names
    assert "aten::convolution" not in names


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: functional.conv1d(x, x, dilation=3),
        lambda x: functional.conv1d(x, x, torch.ones(3)),
        lambda x: functional.conv1d(x, x.double()),
        lambda x: functional.conv1d(x, x, stride=0, padding="same"),
        lambda x: functional.conv1d(x, x[0]),
        lambda x: functional.max_pool1d(x, 20),
        lambda x: functional.avg_pool1d(x, 0),
        lambda x: functional.cumsum(x, 3),
    ],
)
def test_errors_do_not_depend_on_the_route(compute):
    errors = []
    for first in (False, True):
        with (
            dilconv.options._override_state(vendor=True, vendor_first=first),
            pytest.raises((RuntimeError, IndexError)) as caught,
        ):
            compute(torch.ones(2, 2, 9))
        errors.append((type(caught.value), str(caught.value)))
    assert errors[0] == errors[1]


@pytest.mark.parametrize("frozen", range(4))
@pytest.mark.parametrize(
    "layer",
    [
        dilconv.nn.Conv1d(2, 3, 2, 2, "causal", dtype=torch.float64),
        dilconv.nn.ConvTranspose1d(2, 3, 2, 2, 1, 1, dtype=torch.float64),
        dilconv.nn.ConvTranspose1d(2, 3, 2, 1, 1, 2, dilation=3, dtype=torch.float64),
    ],
    ids=str,
)
def test_a_layer_has_every_order_of_gradient(layer, frozen):
    def compute(input, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, input)

    tensors = torch.randn(2, 2, 5, dtype=torch.float64), layer.weight, layer.bias
    leaves = [t.detach().requires_grad_(i != frozen) for i, t in enumerate(tensors)]
    assert torch.autograd.gradcheck(compute, leaves, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(compute, leaves, check_batched_grad=True)


@pytest.mark.parametrize("text", ["", "explicit", "explicit 1 1 1", "explicit 1 9 x", "same 1 -1"])
def test_geometry_that_is_not_well_formed_is_refused(text):
    with pytest.raises(ValueError, match=r"not well formed|spatial axes"):
        torch.ops.dilconv.conv_forward(torch.ones(1, 1, 3), torch.ones(1, 1, 3), None, text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "conv 1,",
        "max_pool 2, 2, 0, 1,",
        "max_pool 2, 2, 0, 1, 0",
        "max_pool 2, x, 0, 1, False",
        "max_pool 2, 2, 0, 1, False 1",
        "avg_pool 2, 2, 0, 1, False True 99999999999999999999",
    ],
)
def test_a_window_call_that_is_not_well_formed_is_refused(text):
    with pytest.raises(ValueError, match="not well formed"):
        torch.ops.dilconv.window_call(torch.ones(1, 1, 3), None, text)
