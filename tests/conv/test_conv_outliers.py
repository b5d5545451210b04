"""No-data values stay in their windows, on every kernel and with no option."""

import pytest
import torch
from conv_cases import Case, as_reference, on_every_kernel, relative_error

import dilconv

LARGEST = torch.finfo(torch.float32).max
CASES = [
    Case(20, 17, (26, 30), batch=2),
    Case(140, 70, (13, 14), dilation=(1, 2)),
    Case(5, 6, (10, 14, 20), dilation=(1, 2, 1)),
    Case(4, 3, (14, 100), dilation=(2, 16), groups=2),
    Case(17, 16, (12, 22), padding=((2, 0), (1, 1))),
    Case(16, 18, (700,), kernel=11, dilation=2),
    Case(1, 1, (1500,), kernel=70, groups=3),
    Case(2, 19, (1200,), kernel=40),
    Case(1, 2, (1500,), kernel=100, padding=((99, 0),)),
    Case(1, 1, (70, 24), kernel=(9, 5), groups=2),
    Case(16, 16, (9, 9), padding=4),
]


def with_no_data(case, input, value, pattern):
    """The input, and which outputs have none of `value` in their window."""
    cells = torch.rand(input.shape[0], 1, *input.shape[2:])
    taps = torch.tensor(case.kernel).prod()
    if pattern == "most":  # all but an island
        holes = torch.ones_like(cells, dtype=torch.bool)
        spans = [(k - 1) * d + 3 for k, d in zip(case.kernel, case.dilation, strict=True)]
        holes[(..., *(slice(2, 2 + span) for span in spans))] = False
    else:
        holes = cells < 0.3 / taps
        holes.view(-1)[holes.numel() // 3] = True
    holes = holes.expand_as(input).clone()
    if pattern == "one channel":
        holes[:, :-1] = False
    ones = torch.ones(case.groups * case.outs, case.ins, *case.kernel)
    return input.masked_fill(holes, value), case.stock(holes.float(), ones) == 0


@pytest.mark.parametrize(
    ("value", "pattern"),
    [(-1000, "most"), (-9999, "few"), (-1e9, "one channel"), (LARGEST, "few")],
)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_no_data_stays_in_its_windows(case, value, pattern, device):
    layout = "last" if value < -1000 else "first"
    input, weight, grad = case.tensors(layout=layout)
    weight = weight / weight[0].numel()
    input, clean = with_no_data(case, input, value, pattern)
    grad = grad * clean
    expected = case.stock_passes(input, weight, grad)
    passes = case.passes(input.to(device), weight.to(device), grad.to(device))
    for _, label, output in on_every_kernel(passes["forward"], device, input.dtype):
        assert relative_error(output.cpu()[clean], expected["forward"][clean]) < 2e-5, label
        assert relative_error(output, expected["forward"]) < 2e-5, label
    for _, label, result in on_every_kernel(passes["weight_grad"], device, input.dtype):
        assert relative_error(result, expected["weight_grad"]) < 1e-4, label


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_non_finite_cells_stay_in_their_windows(case, value):
    input, weight, _ = case.tensors()
    input, clean = with_no_data(case, input, value, "one channel")
    expected = case.stock(as_reference(input), as_reference(weight))
    for _, label, output in on_every_kernel(lambda: case.ours(input, weight), "cpu", input.dtype):
        assert relative_error(output[clean], expected[clean]) < 1e-5, label
        torch.testing.assert_close(
            output[~clean], expected[~clean].float(), equal_nan=True, msg=label
        )


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_window_of_zeros_gives_zero(case):
    input, weight, _ = case.tensors()
    input[:, :, case.size[0] // 3 :] = 0
    empty = case.stock(input.abs(), torch.ones_like(weight)) == 0
    assert empty.any()
    for _, label, output in on_every_kernel(lambda: case.ours(input, weight), "cpu", input.dtype):
        assert not output[empty].any(), label


def test_the_epilogue_and_half_types_see_mended_sums():
    case = Case(24, 24, (20, 20))
    for dtype, bound in (torch.float32, 1e-5), (torch.bfloat16, 8e-3):
        input, weight, side = case.tensors(dtype=dtype)
        input, clean = with_no_data(case, input, -1e9, "few")
        bias = torch.randn(24, dtype=dtype)
        expected = (case.stock(*map(as_reference, (input, weight, bias))) + side).relu()

        def fused(input=input, weight=weight, bias=bias, side=side):
            return dilconv.functional.conv_bias_activation(
                input, weight, bias, padding=1, side_input=side
            )

        for _, label, output in on_every_kernel(fused, "cpu", dtype):
            assert relative_error(output[clean], expected[clean]) < bound, label


def test_default_options():
    case = Case(64, 64, (96, 96))
    input, weight, grad = case.tensors()
    input, clean = with_no_data(case, input, -9999, "few")
    expected = case.stock_passes(input, weight, grad * clean)
    with dilconv.options.override(vendor=True):
        assert dilconv.explain(case.ours, input, weight)[0].algorithm == "winograd"
        output = case.ours(input, weight.requires_grad_())
        (output * clean).backward(grad)
    assert relative_error(output[clean], expected["forward"][clean]) < 1e-5
    assert relative_error(weight.grad, expected["weight_grad"]) < 1e-5
