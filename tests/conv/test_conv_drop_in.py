"""The functions accept what `torch.nn.functional` accepts, and answer alike."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conv_cases import FLOATS, LAYOUTS, Case, as_reference, laid_out, limit, relative_error

import dilconv
from dilconv import functional
from dilconv._runtime import planning as _planning

NAMES = [f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)]


def compare(name, args, kwargs):
    """Checks the output and the gradient of each tensor in `args` against torch."""
    leaves = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    ours, stock = (getattr(module, name)(*args, **kwargs) for module in (functional, F))
    torch.testing.assert_close(ours, stock)
    if leaves:
        grad = torch.randn_like(stock)
        grads = [
            torch.autograd.grad(y, leaves, grad, materialize_grads=True) for y in (ours, stock)
        ]
        torch.testing.assert_close(*grads)


def opinfo(name):
    pytest.importorskip("expecttest")  # which torch's tables import
    from torch.testing._internal.common_methods_invocations import op_db

    return next(info for info in op_db if info.name == f"nn.functional.{name}")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", NAMES)
def test_opinfo_samples(name, device):
    samples = list(opinfo(name).sample_inputs(device, torch.float64, requires_grad=True))
    assert samples
    for sample in samples:
        for each in (sample, sample.noncontiguous()):
            compare(name, (each.input, *each.args), each.kwargs)


@pytest.mark.parametrize("name", NAMES[:3])
def test_opinfo_errors(name, device):
    errors = list(opinfo(name).error_inputs(device))
    assert errors
    for error in errors:
        sample = error.sample_input
        if "not supported for strided" in error.error_regex:  # "same" takes any stride here
            continue
        with pytest.raises(error.error_type):
            getattr(functional, name)(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize(
    "spell",
    [
        lambda n: [n, n],
        lambda n: (n,),
        lambda n: np.int64(n),
        lambda n: (np.int32(n), n),
        lambda n: torch.Size([n, n]),
        lambda n: torch.tensor(n),
    ],
)
def test_spellings_of_integers(spell, name):
    args = [torch.randn(shape, dtype=torch.float64) for shape in ((1, 2, 9, 9), (2, 1, 3, 3))]
    plain = {"stride": 2, "padding": 1, "dilation": 3}
    spelled = {key: spell(value) for key, value in plain.items()}
    ours = getattr(functional, name)(*args, groups=np.int64(2), **spelled)
    torch.testing.assert_close(ours, getattr(F, name)(*args, groups=2, **plain))


@pytest.mark.parametrize(
    ("padding", "pairs"),
    [
        ("VALID", ((0, 0), (0, 0))),
        ("Same", ((1, 2), (3, 3))),
        ("CAUSAL", ((4, 0), (3, 3))),
        ([1, 2], ((1, 1), (2, 2))),
        ([[0, 3], (2, 1)], ((0, 3), (2, 1))),
        ([1, (0, 2)], ((1, 1), (0, 2))),
        (np.array([[0, 3], [2, 1]]), ((0, 3), (2, 1))),
    ],
)
def test_padding_forms(padding, pairs, device):
    case = Case(2, 3, (10, 9), dilation=(2, 3), stride=(2, 1), padding=pairs)
    input, weight, _ = case.tensors(device, torch.float64)
    output = functional.conv2d(input, weight, None, case.stride, padding, case.dilation)
    torch.testing.assert_close(output, case.stock(input, weight))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_bias_in_both_directions(layout, dtype, device):
    case = Case(18, 18, (7, 9), dilation=2, batch=2)
    input, weight, _ = case.tensors(device, dtype, layout)
    bias = laid_out(torch.randn(18).to(device, dtype), "sliced")
    for name, stride in itertools.product(("conv2d", "conv_transpose2d"), (1, 2)):
        args = [tensor.detach().requires_grad_() for tensor in (input, weight, bias)]
        references = [as_reference(arg).requires_grad_() for arg in args]
        output = getattr(functional, name)(*args, stride, dilation=2)
        expected = getattr(F, name)(*references, stride, dilation=2)
        grad = torch.randn_like(output)
        results = output, *torch.autograd.grad(output, args, grad)
        expected = expected.detach(), *torch.autograd.grad(expected, references, as_reference(grad))
        for result, reference in zip(results, expected, strict=True):
            assert result.dtype == dtype
            assert relative_error(result, reference) <= limit(dtype), (name, stride)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("data", "weights"), [*itertools.product(LAYOUTS, LAYOUTS)])
def test_memory_format_of_the_output(data, weights, name, device):
    rank = int(name[-2])
    input = laid_out(torch.randn(2, 3, *[5] * rank, device=device), data)
    weight = laid_out(torch.randn(3, 3, *[2] * rank, device=device), weights)
    output = getattr(functional, name)(input, weight)
    last = weights == "last" or (data == "last" and rank > 1)
    assert (output.movedim(1, -1) if last else output).is_contiguous()


@pytest.mark.parametrize(
    ("name", "input", "weight"),
    [
        ("conv2d", (0, 2, 5, 5), (3, 2, 3, 3)),
        ("conv2d", (0, 2, 0, 5), (3, 2, 1, 3)),
        ("conv2d", (2, 0, 5, 5), (3, 0, 3, 3)),
        ("conv1d", (0, 5), (3, 0, 3)),
        ("conv_transpose2d", (0, 3, 5, 5), (3, 3, 3, 3)),
    ],
)
def test_empty_tensors(name, input, weight, device):
    args = [torch.randn(shape, device=device, requires_grad=True) for shape in (input, weight, 3)]
    compare(name, args, {"padding": 1})


@pytest.mark.parametrize("dtype", [torch.int64, torch.complex64], ids=str)
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_other_dtypes_need_vendor(name, dtype):
    args = [(3 * torch.randn(shape)).to(dtype) for shape in ((1, 2, 6, 6), (2, 2, 3, 3), 2)]
    with pytest.raises(RuntimeError, match=r"options\.vendor is False"):
        getattr(functional, name)(*args)
    with dilconv.options.override(vendor=True), _planning.recording() as choices:
        compare(name, args, {"dilation": 2, "padding": 1})
    assert [choice.algorithm for choice in choices] == ["vendor"]


def test_lazily_negated_tensors():
    input, weight = torch.randn(1, 2, 5, dtype=torch.complex128).conj().imag, torch.randn(2, 2, 2)
    compare("conv1d", (input, weight.double()), {})


@pytest.mark.parametrize("huge", [2**31, 2**48, 2**63 - 1])
def test_a_huge_stride_or_dilation_that_never_applies(huge, device):
    case = Case(2, 3, (5, 4), kernel=(3, 1), stride=(9, 1), padding=0)
    input, weight, grad = case.tensors(device, torch.float64)
    expected = case.stock_passes(input, weight, grad)
    args = input.requires_grad_(), weight.requires_grad_()
    output = functional.conv2d(*args, stride=(huge, 1), dilation=(1, huge))
    results = output, *torch.autograd.grad(output, args, grad)
    torch.testing.assert_close(results, tuple(expected.values()), check_device=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_huge_dilation_costs_nothing(layout, device):
    input, weight, grad = Case(16, 16, (5, 4)).tensors(device, torch.float64, layout)
    args = input.requires_grad_(), weight.requires_grad_()
    outputs = (
        functional.conv2d(*args, padding="same", dilation=2**45),
        F.conv2d(input, weight[..., 1:2, 1:2]),
    )
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y, args, grad)) for y in outputs])
