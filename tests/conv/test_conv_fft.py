"""FFT tiles, and tiles along rows: every variant, and the promises that rounding may not touch."""

import random

import pytest
import torch
from conv_cases import Case, limit, offered_plans, on_every_kernel, relative_error, threads

import dilconv

LONG = [
    Case(19, 35, (300,), kernel=7, batch=2),
    Case(130, 70, (200,), kernel=11, dilation=3),
    Case(16, 16, (500,), kernel=41, groups=2),
    Case(33, 33, (450,), kernel=200),
    Case(17, 16, (6, 60), kernel=(3, 9), dilation=(2, 1)),
    Case(16, 16, (40, 3, 5), kernel=(7, 1, 3)),
    Case(1, 1, (36, 20), kernel=(13, 13), groups=18),
    Case(1, 1, (400,), kernel=31, groups=20, batch=3),
    Case(1, 1, (9000,), kernel=3001),
    Case(1, 1, (3, 300), kernel=(1, 65), dilation=(1, 2), groups=2),
    Case(1, 20, (700,), kernel=251),
    Case(3, 2, (900,), kernel=129, dilation=3, groups=2),
]
CAUSAL = [
    Case(1, 1, (3000,), kernel=1100, padding=((1099, 0),)),
    Case(2, 3, (700,), kernel=97, padding=0, batch=2),
    Case(1, 1, (256,), kernel=256, padding=255, groups=5),
    Case(1, 18, (900,), kernel=64, dilation=2, padding=((126, 0),)),
]


def check(case, dtype, layout, only="fft"):
    tensors = case.tensors(dtype=dtype, layout=layout)
    expected = case.stock_passes(*tensors)
    bound = 3e-6 if dtype == torch.float32 and len(case.size) == 1 else limit(dtype)
    for name, compute in case.passes(*tensors).items():
        for _, label, result in on_every_kernel(compute, "cpu", dtype, only=only):
            assert relative_error(result, expected[name]) <= bound, (name, label)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(torch.float32, "first"), (torch.float32, "last"), (torch.float16, "sliced")],
)
@pytest.mark.parametrize("case", LONG + CAUSAL, ids=str)
def test_every_pass(case, dtype, layout):
    check(case, dtype, layout)


@pytest.mark.parametrize("seed", range(12))
def test_random_filters(seed):
    rng = random.Random(seed)
    taps, dilation = rng.choice([48, 64, 100, 257, 600]), rng.choice([1, 1, 1, 2, 5])
    reach = (taps - 1) * dilation
    padding = rng.choice([(0, 0), (reach, 0), (reach // 2, reach // 2), (3, reach + 9)])
    size = max(rng.choice([1, 40, 700, 5000]), reach + rng.randint(1, 300) - sum(padding))
    channels = rng.choice([1, 1, 2, 5]), rng.choice([1, 1, 3, 17])
    case = Case(*channels, (size,), taps, dilation, 1, (padding,), rng.choice([1, 2, 19]), 2)
    with threads(rng.choice([1, 2, 5])):
        check(case, torch.float32, rng.choice(["first", "last"]))


@pytest.mark.parametrize("case", CAUSAL, ids=str)
def test_long_causal_filters_never_see_the_future(case):
    input, weight, grad = case.tensors()
    cut = case.output[0] // 2 + 5
    later = cut + (case.kernel[0] - 1) * case.dilation[0] - case.padding[0][0]
    other = input.clone()
    other[..., later:] = 1e4 * torch.randn_like(other[..., later:])
    grad[..., cut:] = 0
    both = [case.passes(x, weight, grad) for x in (input, other)]
    for name, part in ("forward", slice(cut)), ("weight_grad", slice(None)):
        runs = on_every_kernel(
            lambda n=name: [p[n]() for p in both], "cpu", input.dtype, only="fft"
        )
        for _, label, (first, second) in runs:
            assert torch.equal(first[..., part], second[..., part]), (name, label)
    for _, label, result in on_every_kernel(both[0]["input_grad"], "cpu", input.dtype, only="fft"):
        assert not result[..., later:].any(), label


def test_a_long_transposed_filter_is_causal_in_every_pass():
    input, weight = torch.randn(1, 1, 900), torch.randn(1, 2, 200, requires_grad=True)
    other = torch.cat([input[..., :400], 1e4 * input[..., 400:]], -1)
    results = []
    with dilconv.options.override(algorithm="fft"):
        for x in (input, other):
            past = dilconv.functional.conv_transpose1d(x, weight)[..., :400]
            results.append((past, *torch.autograd.grad(past.square().sum(), weight)))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("case", [LONG[2], LONG[8]], ids=str)
def test_integer_weights_count_exactly(case):
    tensors = case.tensors(fill=lambda shape: torch.randint(-2, 5, shape))
    expected = case.stock_passes(*tensors)
    with dilconv.options.override(algorithm="fft"):
        for name, compute in case.passes(*tensors).items():
            assert torch.equal(compute().double(), expected[name]), name


@pytest.mark.parametrize(
    "case",
    [Case(64, 64, (8192,), kernel=21), Case(1, 1, (48000,), kernel=4800, padding=0)],
    ids=str,
)
def test_it_is_the_default_for_long_kernels_and_follows_the_option(case):
    input, weight, _ = case.tensors()
    with dilconv.options.override(vendor=True):
        assert dilconv.explain(case.ours, input, weight)[0].algorithm == "fft"
        assert torch.equal(case.ours(input, weight), case.ours(input, weight))
        with dilconv.options.override(winograd=False):
            assert dilconv.explain(case.ours, input, weight)[0].algorithm != "fft"


def test_a_very_long_filter_takes_bounded_memory():
    case = Case(1, 1, (1 << 26,), kernel=1 << 20, padding=0)
    input, weight = torch.empty(1, 1, 1).expand(1, 1, 1 << 26), torch.empty(1, 1, 1 << 20)
    with threads(8):
        plans = [p for p in offered_plans(lambda: case.ours(input, weight)) if p.algorithm == "fft"]
    assert plans
    assert max(plan.workspace for plan in plans) < (128 << 20) + 3 * weight.nbytes


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    "case",
    [
        Case(15, 15, (9, 10, 40)),
        Case(5, 7, (12, 13, 70), dilation=(2, 1, 16), batch=2),
        Case(25, 25, (20, 100), dilation=(3, 32)),
        Case(3, 1, (17, 300), kernel=(7, 5), groups=19),
        Case(9, 4, (200,), kernel=5, dilation=48),
    ],
    ids=str,
)
def test_winograd_along_rows(case, layout):
    variants = [plan.variant for plan in offered_plans(case.passes(*case.tensors())["forward"])]
    assert any("along rows" in variant for variant in variants)
    with threads(3):
        check(case, torch.float32, layout, only="winograd")
