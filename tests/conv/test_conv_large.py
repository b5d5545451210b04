"""Tensors past 2^31 elements, and the bound on working memory."""

import pytest
import torch
import torch.nn.functional as F
from conv_cases import (
    LAYOUTS,
    Case,
    limit,
    offered_plans,
    on_every_kernel,
    relative_error,
    small_integers,
)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "case",
    [
        Case(16, 16, (192, 192, 192), dilation=8),
        Case(64, 64, (1167, 1167), kernel=5, dilation=2),
        Case(1, 1, (2048, 2048), kernel=7, dilation=3, groups=32),
        Case(5, 5, (256, 256, 256), dilation=4),
        Case(32, 32, (2**22,), kernel=11, dilation=5),
    ],
    ids=str,
)
def test_workspace_is_bounded(case, layout):
    """Only plans, so the tensors' pages are never touched."""
    tensors = [
        torch.empty_strided(t.shape, t.stride())
        for t in case.tensors("meta", layout=layout, fill=meta)
    ]
    plans = [
        min(offered_plans(compute), key=lambda plan: plan.cost)
        for compute in case.passes(*tensors).values()
    ]
    assert max(plan.workspace for plan in plans) <= 2**27 + 8 * tensors[1].nbytes


def meta(shape):
    return torch.empty(shape, device="meta")


@pytest.mark.slow
def test_an_input_whose_unfolding_would_pass_2_to_the_31(device):
    case = Case(64, 64, (1167, 1167), kernel=5, dilation=2, padding=0)
    input, weight, _ = case.tensors(device)
    output = case.ours(input, weight)
    for row in (0, 580, 1158):
        expected = F.conv2d(input[:, :, row : row + 9].double(), weight.double(), dilation=2)
        assert relative_error(output[:, :, row : row + 1], expected.cpu()) <= limit(torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_offsets_past_2_to_the_31(layout, device):
    """Values sit in the last rows, where offsets are largest; one tensor serves as two operands."""
    dtype, shape = torch.bfloat16, (1, 2, 2**15 + 64, 2**15)
    memory_format = torch.channels_last if layout == "last" else torch.contiguous_format
    big = torch.empty(shape, dtype=dtype, device=device, memory_format=memory_format).zero_()
    corner = (..., slice(-12, None), slice(-12, None))
    big[..., -8:, -8:] = small_integers((1, 2, 8, 8))
    weight = small_integers((2, 2, 3, 3)).to(device, dtype)
    expected = Case(2, 2, (12, 12), dilation=2).stock_passes(big[corner], weight, big[corner])
    for name, compute in Case(2, 2, shape[2:], dilation=2).passes(big, weight, big).items():
        result = compute()[corner].clone()
        assert relative_error(result, expected[name]) <= limit(dtype), name


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [Case(16, 16, (6, 6), batch=2), Case(1, 1, (6, 6), groups=4, batch=2)], ids=str
)
def test_strides_past_2_to_the_32_on_every_kernel(case, device):
    input, weight, grad = case.tensors(device, torch.bfloat16)
    far = torch.empty_strided(
        input.shape, (2**32, *input.stride()[1:]), dtype=input.dtype, device=device
    )
    far.copy_(input)
    expected = case.stock_passes(input, weight, grad)
    for name, compute in case.passes(far, weight, grad).items():
        for _, label, result in on_every_kernel(compute, device, input.dtype):
            assert relative_error(result, expected[name]) <= limit(input.dtype), (name, label)
