"""The three passes on every algorithm, variant and instruction set."""

import dataclasses

import pytest
import torch
from conv_cases import (
    FLOATS,
    LAYOUTS,
    TILED,
    Case,
    laid_out,
    limit,
    on_every_kernel,
    random_case,
    relative_error,
    small_integers,
    threads,
)
from conv_reference import three_passes

import dilconv
from dilconv._runtime import planning as _planning

FAMILIES = [
    Case(19, 35, (11, 13), dilation=2, batch=2),
    Case(16, 16, (9, 9), dilation=6),
    Case(17, 18, (5, 6, 7), dilation=2),
    Case(18, 20, (41,), kernel=7, dilation=3),
    Case(3, 5, (5, 6, 21), dilation=2),
    Case(1, 1, (13, 19), kernel=5, dilation=2, groups=19, batch=2),
    Case(1, 2, (7, 18), dilation=2, stride=2, groups=5),
    Case(8, 12, (10, 11), dilation=(2, 1), stride=(1, 3), groups=2),
    Case(33, 17, (6, 7), kernel=1, batch=2),
    Case(16, 17, (3, 8, 9), kernel=(1, 3, 3), dilation=(1, 2, 3), padding=0),
]
EDGES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 15, 16, 17, 23, 24, 25, 31, 32, 33, 47, 48, 49]
EDGES += [63, 64, 65, 127, 128, 129]


def check_exact(case, device, dtype, tensors):
    """Sums of small integers are exact in float32, so only the last rounding remains."""
    expected = three_passes(case, *tensors)
    for name, compute in case.passes(*tensors).items():
        rounded = expected[name].to(dtype)
        for algorithm, label, result in on_every_kernel(compute, device, dtype):
            if algorithm in TILED:
                assert relative_error(result, expected[name]) <= limit(dtype), (case, name, label)
            else:
                assert torch.equal(result.cpu(), rounded), (case, name, label)


def check_accurate(case, device, dtype, tensors, only=None):
    expected = case.stock_passes(*tensors)
    for name, compute in case.passes(*tensors).items():
        for algorithm, label, result in on_every_kernel(compute, device, dtype, only=only):
            assert relative_error(result, expected[name]) <= limit(dtype, algorithm), (name, label)


@pytest.mark.parametrize("seed", range(12))
def test_the_reference_agrees_with_torch(seed):
    case = random_case(seed)
    tensors = case.tensors(fill=small_integers)
    torch.testing.assert_close(
        three_passes(case, *tensors), case.stock_passes(*tensors), rtol=0, atol=0
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("case", FAMILIES, ids=str)
def test_exact_on_small_integers(case, dtype, layout, device):
    check_exact(case, device, dtype, case.tensors(device, dtype, layout, small_integers))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("case", FAMILIES, ids=str)
def test_within_the_accuracy_limits(case, dtype, device):
    check_accurate(case, device, dtype, case.tensors(device, dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda n: Case(n, 17, (4, 5), dilation=2), id="in_channels"),
        pytest.param(lambda n: Case(9, n, (4, 5), dilation=2), id="out_channels"),
        pytest.param(lambda n: Case(1, 1, (4, 5), dilation=2, groups=n), id="groups"),
        pytest.param(lambda n: Case(16, 16, (n,), dilation=2), id="wide_width"),
        pytest.param(lambda n: Case(2, 3, (2, n), dilation=2), id="narrow_width"),
        pytest.param(lambda n: Case(1, 1, (3, n), dilation=2, groups=3), id="depthwise_width"),
        pytest.param(lambda n: Case(1, 1, (n, 3), dilation=2, groups=3), id="depthwise_height"),
    ],
)
def test_sizes_around_tile_edges(make, layout, device):
    for case in map(make, EDGES):
        tensors = case.tensors(device, torch.float32, layout, small_integers)
        check_exact(case, device, torch.float32, tensors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        Case(32, 48, (9, 11), kernel=1, batch=2),
        Case(272, 80, (5, 7), kernel=1),
        Case(16, 32, (50,), kernel=1, groups=3, batch=2),
        Case(32, 16, (8, 9), padding=0),
        Case(1, 1, (7, 20), dilation=2, groups=275, batch=2),
        Case(1, 1, (9, 21), kernel=7, dilation=3, groups=24),
        Case(1, 1, (9, 21), kernel=4, dilation=(2, 1), groups=17, batch=3),
        Case(1, 1, (5, 6, 19), stride=2, groups=32),
        Case(1, 1, (70, 80), dilation=(3, 25), groups=16),
    ],
    ids=str,
)
def test_channels_last_tensors_used_in_place(case, dtype, device):
    check_exact(case, device, dtype, case.tensors(device, dtype, "last", small_integers))


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(
    "case",
    [
        # Results that end within a vector, in tiles of three vectors and of very few rows.
        Case(9, 20, (5, 7), kernel=1, groups=3),
        Case(7, 41, (3, 5), dilation=2),
        Case(70, 45, (2,), kernel=1),
        # Single frames, whose weight is read a few rows at a time.
        Case(1, 75, (99,), kernel=99, padding=0, stride=20),
        Case(3, 33, (41,), kernel=40, padding=0, batch=2),
        # Groups that are regrouped as they are copied, and depthwise tiles of several vectors.
        Case(4, 8, (5, 6), stride=2, groups=16),
        Case(1, 1, (7, 9), stride=2, groups=96),
        # Residues that take every second or third tap of their window, or none.
        Case(2, 3, (13, 17), stride=2, dilation=3, groups=8),
        Case(5, 4, (31,), kernel=4, stride=4, dilation=6),
        Case(5, 4, (11, 23), stride=(2, 3), dilation=(2, 2)),
        # Narrow Winograd tiles of neighbouring sub-grids, which are transformed together.
        Case(8, 8, (7, 9, 23), dilation=(1, 2, 5)),
    ],
    ids=str,
)
def test_the_edges_of_special_forms(case, layout, device):
    check_exact(
        case, device, torch.float32, case.tensors(device, torch.float32, layout, small_integers)
    )
    check_accurate(case, device, torch.float32, case.tensors(device, torch.float32, layout))


@pytest.mark.parametrize("seed", range(96))
def test_random_problems_in_mixed_layouts(seed, device):
    case, dtype = random_case(seed), FLOATS[seed % 4]
    layouts = [("first", "last", "sliced", "reversed")[i] for i in torch.randperm(4)]
    layouts = layouts if seed % 3 == 0 else [LAYOUTS[seed % 3 - 1]] * 3
    tensors = map(laid_out, case.tensors(device, dtype, fill=small_integers), layouts)
    with threads(1 + seed % 5):
        check_exact(case, device, dtype, list(tensors))


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("case", [FAMILIES[0], FAMILIES[5]], ids=str)
def test_expanded_operands(case, axis, device):
    tensors = case.tensors(device, fill=small_integers)
    check_exact(case, device, torch.float32, [t.narrow(axis, 0, 1).expand_as(t) for t in tensors])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("ins", "outs", "groups"), [(16, 16, 1), (2, 3, 1), (1, 1, 4)])
@pytest.mark.parametrize(("dilation", "stride"), [(2**44, 1), (1, 2**44), (2**44, 2**43)])
def test_geometry_far_larger_than_the_tensors(dilation, stride, ins, outs, groups, layout, device):
    case = Case(ins, outs, (5, 6), 3, dilation, stride, 2**44, groups)
    check_exact(
        case, device, torch.float32, case.tensors(device, torch.float32, layout, small_integers)
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", FAMILIES, ids=str)
def test_repeated_runs_give_the_same_bits(case, layout, device):
    case = dataclasses.replace(case, batch=3)
    for name, compute in case.passes(*case.tensors(device, layout=layout)).items():
        with threads(3):
            twice = on_every_kernel(lambda run=compute: (run(), run()), device, torch.float32)
            for _, label, (first, second) in twice:
                assert torch.equal(first, second), (name, label)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", FAMILIES[:7], ids=str)
def test_non_finite_values_stay_local(case, layout, value, device):
    input, weight, grad = case.tensors(device, layout=layout)
    for tensor in (input, grad):
        tensor[(0, -1, *(n // 2 for n in tensor.shape[2:]))] = value
    expected = three_passes(case, input, weight, grad)
    for name, compute in case.passes(input, weight, grad).items():
        finite = expected[name].isfinite()
        if name == "weight_grad":  # a tap in padding may or may not multiply its zero
            finite[-1] = False
        for _, label, result in on_every_kernel(compute, device, torch.float32):
            result = result.cpu()
            assert not result[~expected[name].isfinite()].isfinite().any(), (name, label)
            error = relative_error(result[finite], expected[name][finite])
            assert error <= limit(torch.float32), (name, label)


@pytest.mark.parametrize("positive", [False, True], ids=["normal", "after_relu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        Case(2048, 16, (12, 12), dilation=2),
        Case(16, 2048, (8, 8)),
        Case(32, 32, (8, 8, 12), dilation=(1, 1, 2)),
        Case(32, 32, (96,), kernel=11, dilation=3),
    ],
    ids=str,
)
def test_accuracy_where_rounding_is_worst(case, dtype, positive, device):
    input, weight, grad = case.tensors(device, dtype, "last")
    check_accurate(case, device, dtype, (input.relu() if positive else input, weight, grad))


def test_a_long_weight_gradient_sum_stays_accurate(device):
    for case in (Case(2, 3, (500, 500), dilation=2), Case(1, 1, (500, 500), dilation=2, groups=2)):
        check_accurate(case, device, torch.float32, case.tensors(device))


@pytest.mark.parametrize(
    ("algorithm", "case"),
    [("winograd", FAMILIES[0]), ("narrow", FAMILIES[4]), ("depthwise", FAMILIES[5])],
)
def test_each_cpu_algorithm_takes_its_own_family(algorithm, case):
    check_accurate(case, "cpu", torch.float32, case.tensors(), only=algorithm)


def test_winograd_off_means_exact(device):
    case = Case(64, 64, (24, 24), dilation=2)
    tensors = case.tensors(device, fill=small_integers)
    expected = case.stock_passes(*tensors)
    with dilconv.options.override(winograd=False), _planning.recording() as choices:
        for name, compute in case.passes(*tensors).items():
            assert torch.equal(compute().cpu().double(), expected[name])
    assert len(choices) == 3
    assert all(choice.algorithm != "winograd" for choice in choices)


@pytest.mark.parametrize("seed", range(40))
def test_vendor_takes_every_geometry(seed, device):
    case, dtype = random_case(seed), FLOATS[seed % 2]
    tensors = case.tensors(device, dtype, LAYOUTS[seed // 2 % 2], small_integers)
    expected = three_passes(case, *tensors)
    for name, compute in case.passes(*tensors).items():
        with dilconv.options.override(vendor=True, algorithm="vendor"):
            result = compute()
        assert relative_error(result, expected[name]) <= limit(dtype), name
        assert result.stride() == compute().stride()
