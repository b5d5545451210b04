"""The values and errors of reduce_window."""

import math
import operator
import random

import numpy as np
import pytest
import torch
import window_reference as reference
from window_reference import assert_equal, channels_last, random_window

import dilconv
from dilconv._runtime import planning as _planning
from dilconv.functional import cumprod, cumsum, reduce_window

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
REDUCTIONS = [
    *[(reducer, dtype) for reducer in ("sum", "prod", "max", "min") for dtype in FLOATS + INTEGERS],
    *[(reducer, dtype) for reducer in ("and", "or") for dtype in INTEGERS],
    *[(reducer, torch.bool) for reducer in ("max", "min", "and", "or")],
]


def random_operand(shape, reducer, dtype, device):
    """Values whose reduction is exact in any order."""
    values = torch.randint(-4, 5, shape)
    if reducer == "prod":
        values = values.sign() if dtype.is_signed else values.sign().abs()
    if dtype.is_floating_point:
        special = torch.tensor([math.nan, math.inf, -math.inf])[torch.randint(3, shape)]
        values = values.where(torch.rand(shape) > 0.02, special)
    return (values > 0 if dtype == torch.bool else values).to(device, dtype)


def check_random_windows(reducer, dtype, device, seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        shape, *window = random_window(rng)
        operand = random_operand(shape, reducer, dtype, device)
        if len(shape) == 4 and rng.random() < 0.5:
            operand = channels_last(operand)
        init = rng.randint(0, 1 if dtype == torch.bool else 3)
        expected = reference.reduce_window(operand, init, reducer, *window)
        assert_equal(reduce_window(operand, init, reducer, *window), expected)


@pytest.mark.parametrize(("reducer", "dtype"), REDUCTIONS, ids=str)
def test_matches_plain_loops(reducer, dtype, device, isa):
    check_random_windows(reducer, dtype, device, f"{reducer}{dtype}{isa}", 4)


@pytest.mark.parametrize("reducer", reference.FOLDS)
def test_vendor_matches_plain_loops(reducer, device, without_libraries):
    dtype = torch.int32 if reducer in ("and", "or") else torch.bfloat16
    check_random_windows(reducer, dtype, device, reducer, 8)


@pytest.mark.parametrize("seed", range(30))
def test_callables_fold_in_row_major_order(seed, device):
    # The first element that is not zero: associative, but not commutative.
    shape, *window = random_window(random.Random(seed))
    operand = torch.randint(1, 1000, shape, device=device) * (torch.rand(shape) < 0.4).to(device)
    actual = reduce_window(operand, 0, lambda a, b: torch.where(a != 0, a, b), *window)
    assert_equal(actual, reference.reduce_window(operand, 0, lambda a, b: a or b, *window))


@pytest.mark.parametrize("padding", [(0, 0), (30, 7)])
def test_long_callable_windows_take_few_calls(padding, device):
    calls = []
    operand = torch.randint(-9, 9, (300,), device=device)
    window = [111], [2], [1], [2], [padding]
    actual = reduce_window(operand, 5, lambda a, b: calls.append(1) or a + b, *window)
    assert_equal(actual, reference.reduce_window(operand, 5, "sum", *window))
    assert len(calls) <= 14


@pytest.mark.parametrize(
    ("function", "name", "dtype"),
    [
        (torch.add, "sum", torch.int32),
        (operator.mul, "prod", torch.int32),
        (torch.maximum, "max", torch.float32),
        (torch.minimum, "MIN", torch.float32),
        (torch.bitwise_and, "and", torch.int32),
        (torch.logical_or, "or", torch.bool),
    ],
)
def test_torch_functions_run_natively(function, name, dtype, device):
    operand = torch.randint(4, (9,), device=device).to(dtype)
    with _planning.recording() as choices:
        actual = reduce_window(operand, 1, function, [3])
    assert [choice.algorithm for choice in choices] in (["separable"], ["direct"])
    assert_equal(actual, reduce_window(operand, 1, name, [3]))


def test_logical_and_of_integers_is_not_bitwise(device):
    operand = torch.tensor([1, 2, 0], device=device)
    assert reduce_window(operand, 1, torch.logical_and, [2]).tolist() == [1, 0]


def test_recorded_tensorflow_results(tensorflow_cases, device, isa):
    def tensor(entry):
        return torch.tensor(entry["values"], dtype=torch.float32, device=device).view(
            entry["shape"]
        )

    seen = set()
    for case in tensorflow_cases:
        keywords = {k: v for k, v in case.items() if k not in ("op", "operand", "input", "output")}
        if case["op"] == "reduce_window":
            actual = reduce_window(tensor(case["operand"]), **keywords)
        elif case["op"] in ("cumsum", "cumprod"):
            actual = (cumsum if case["op"] == "cumsum" else cumprod)(
                tensor(case["input"]), **keywords
            )
        else:
            continue
        assert_equal(actual, tensor(case["output"]))
        seen.add(case["op"])
    assert len(seen) == 3


def test_known_results(device):
    one = torch.ones(1, device=device)
    assert reduce_window(one, 0, "sum", [3], window_dilations=[3], padding="same").tolist() == [1]
    assert reduce_window(one, 0, "sum", [3], window_dilations=[3], padding="VALID").shape == (0,)

    grid = torch.rand(64, 128, device=device)
    holed = reduce_window(grid, -5, "max", (2, 1), (2, 1), (1, 2))
    assert holed.shape == (32, 255)
    assert (holed[:, 1::2] == -5).all()
    assert_equal(holed[:, ::2], torch.maximum(grid[::2], grid[1::2]))

    rows = torch.arange(32, device=device).view(8, 4)
    assert_equal(reduce_window(rows, 0, "sum", (1, 1), padding=[(-1, 0), (0, 0)]), rows[1:])

    padded = reduce_window(
        torch.tensor([1, 2, 3], device=device), 100, "sum", [2], padding=[(2, 1)]
    )
    assert padded.tolist() == [100, 101, 103, 105, 103]


def test_same_padding_counts_holes_and_puts_the_odd_cell_last(device):
    operand = torch.randn(5, 6, device=device)
    window = [4, 3], [2, 1], [2, 1], [1, 2]
    expected = reduce_window(operand, 0, "max", *window, [(1, 2), (2, 2)])
    assert_equal(reduce_window(operand, 0, "max", *window, "Same"), expected)


@pytest.mark.parametrize("reducer", ["sum", "max", lambda a, b: a + b])
def test_empty_and_scalar_operands(reducer, device):
    empty = torch.empty(0, 3, device=device)
    assert reduce_window(empty, 7, reducer, [1, 2]).shape == (0, 2)
    assert reduce_window(empty, 7, reducer, [2, 2], padding="same").shape == (0, 3)
    filled = reduce_window(empty, 7, reducer, [2, 3], None, [3, 1], None, [(2, 1), (0, 0)])
    assert filled.tolist() == [[7], [7]]
    assert reduce_window(
        torch.ones(3, device=device), 0, reducer, [1], padding=[(-2, -5)]
    ).shape == (0,)
    assert reduce_window(torch.tensor(2.0, device=device), 0, reducer, []).tolist() == 2


def test_high_rank(device):
    operand = torch.randn([2] * 12, device=device, requires_grad=True)
    result = reduce_window(operand, -math.inf, "max", [2] * 12)
    assert_equal(result.squeeze(), operand.max())
    assert_equal(*[torch.autograd.grad(y.sum(), operand)[0] for y in (result, operand.max())])


def test_holes_and_padding_take_no_memory(device):
    far, operand = 2**30, torch.tensor([1.0, 2.0, 3.0], device=device, requires_grad=True)
    for reducer in ("sum", lambda a, b: a + b):
        result = reduce_window(operand, 0, reducer, [2], [far], [far], [far], [(far, far)])
        assert result.tolist() == [1, 3, 5, 3]
        assert torch.autograd.grad(result.sum(), operand)[0].tolist() == [2, 2, 2]
    assert reduce_window(operand, 0, "sum", [2**40], padding="same").tolist() == [6, 6, 6]


def test_long_windows_keep_small_terms_and_local_infinities(device, isa):
    operand = torch.ones(3, 2000, device=device)
    operand[:, 5], operand[:, 300] = 1e30, math.inf
    result = reduce_window(operand, 0, "sum", [1, 100])
    assert (result[:, 6:201] == 100).all()
    assert result[:, 201:301].isinf().all()
    assert (result[:, 301:] == 100).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_accumulate_in_float32(dtype, device, isa):
    ones = torch.ones(3000, 4, dtype=dtype, device=device)
    assert reduce_window(ones, 0, "sum", [2560, 4]).unique().tolist() == [10240]


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("reducer", ["max", "sum"])
def test_many_tiles_and_threads(layout, reducer, device, isa):
    operand = torch.randint(-99, 99, (1, 20, 150, 131), device=device).float()
    actual = reduce_window(
        layout(operand), 0, reducer, [1, 1, 15, 3], None, None, [1, 1, 2, 3], "same"
    )
    windows = torch.nn.functional.pad(operand, (3, 3, 14, 14)).unfold(2, 29, 1)[..., ::2]
    rows = windows.sum(-1) if reducer == "sum" else windows.amax(-1).clamp(min=0)
    windows = rows.unfold(3, 7, 1)[..., ::3]
    assert_equal(actual, windows.sum(-1) if reducer == "sum" else windows.amax(-1))
    assert actual.stride() == layout(operand).stride()


def test_channels_last_runs_without_a_copy(device):
    operand = channels_last(torch.randn(2, 3, 8, 8, device=device))
    with _planning.recording() as choices:
        for needs_grad in (False, True):
            reduce_window(operand.requires_grad_(needs_grad), 0, "max", [1, 1, 3, 3])
        reduce_window(operand[:, :, ::2], 0, "max", [1, 1, 3, 3])
    assert [choice.copied for choice in choices] == [[], [], ["operand"]]


def test_any_spelling_and_strides(device):
    base = torch.randn(6, 14, device=device)
    for operand in (base.t(), base[1:, ::2], base[:1].expand(5, 14)):
        expected = reduce_window(operand.contiguous(), 1, "max", [2, 3], padding=[(1, 1), (2, 2)])
        window = np.array([2, 3]), [], (np.int32(1), 1), None, [1, range(2, 3)[0]]
        assert_equal(reduce_window(operand, np.float32(1), "Max", *window), expected)
        assert_equal(reduce_window(operand, torch.tensor(1), "max", *window), expected)


def test_complex_goes_to_vendor(device):
    operand = torch.randn(5, dtype=torch.complex64, device=device)
    with pytest.raises(RuntimeError, match=r"options\.vendor is False"):
        reduce_window(operand, 1j, "prod", [2])
    with dilconv.options.override(vendor=True):
        actual = reduce_window(operand, 1j, "prod", [2])
    torch.testing.assert_close(actual, 1j * operand[1:] * operand[:-1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window_dimensions": [2]}, "window_dimensions has 1 entries, but the operand has 2"),
        ({"window_strides": [1, 1, 1]}, "window_strides has 3 entries, but the operand has 2"),
        ({"base_dilations": [1]}, "base_dilations has 1 entries"),
        ({"padding": [(0, 0)]}, "padding has 1 entries"),
        ({"padding": [(0, 0), (1, 2, 3)]}, "padding needs 2 values per axis, got 3"),
        ({"padding": "full"}, "padding must be .* got 'full'"),
        ({"window_dimensions": [0, 1]}, "window_dimensions must be at least 1, got 0"),
        ({"window_dilations": [1, -2]}, "window_dilations must be at least 1, got -2"),
        ({"reducer": "mean"}, "reducer must be one of sum, .* got 'mean'"),
        ({"reducer": "and", "dtype": torch.float32}, "reducer 'and' does not take float32"),
        ({"reducer": "sum", "dtype": torch.bool}, "reducer 'sum' does not take bool"),
        ({"init": 128}, "init is 128, which int8 cannot hold.* -128 to 127"),
        ({"init": torch.tensor(300)}, "init is 300, which int8 cannot hold"),
        ({"init": 0.5}, "init is 0.5, which int8 cannot hold"),
        ({"init": -math.inf}, "init is -inf, which int8 cannot hold"),
        ({"init": math.nan}, "init is nan, which int8 cannot hold"),
        ({"init": 2, "dtype": torch.bool}, "init is 2, which bool cannot hold"),
        ({"init": 1e5, "dtype": torch.float16}, "init is 100000.0, which float16 .* 65504"),
        ({"init": torch.zeros(2)}, "init must have 0 axes, got 1"),
        (
            {"padding": [(0, 2**40)] * 2},
            r"padding and base_dilations give would overflow: \d+ .* \d+",
        ),
        ({"padding": [(0, 2**70)] * 2}, "padding would overflow"),
        ({"base_dilations": [2**31, 1]}, "base_dilations would overflow: 2147483648"),
        ({"window_dimensions": [2**40, 1], "window_dilations": [2**40, 1]}, "span .* overflow"),
    ],
)
@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_bad_arguments(changes, message, place):
    keywords = {"init": 0, "reducer": "max", "window_dimensions": [2, 2], **changes}
    operand = torch.ones(4, 4, dtype=keywords.pop("dtype", torch.int8), device=place)
    with pytest.raises(ValueError, match=message):
        reduce_window(operand, **keywords)


@pytest.mark.parametrize(
    "args", [(None, "max", [2]), (0, 3, [2]), (0, "max", 2), (0, "max", [1.5])], ids=str
)
def test_bad_types(args):
    with pytest.raises(TypeError, match=r"init|reducer|window_dimensions"):
        reduce_window(torch.ones(4), *args)


def test_raw_ops_validate(device):
    ops, x = torch.ops.dilconv, torch.ones(4, device=device)
    window, zero, indices = ([2], [1], [1], [1], [0, 0]), x[0], x[:3].long()
    for message, op, args in [
        ("init must have", ops.reduce_window, (x, zero.double(), "sum", *window, False)),
        ("operand has 0 axes", ops.reduce_window, (zero, zero, "sum", *window, False)),
        ("padding needs 2", ops.reduce_window, (x, zero, "sum", *window[:4], [0], False)),
        ("one of max, min", ops.reduce_window_with_indices, (x, zero, "sum", *window, False)),
        ("indices must have", ops.window_scatter, (x[:3], indices.int(), [4], *window)),
        ("input_size", ops.window_scatter, (x[:3], indices, [9], *window)),
        (
            "input_size",
            ops.avg_pool_backward,
            (x, [9], False, [2], [1], [0], [1], False, True, None),
        ),
        ("factors must have", ops.linear_recurrence, (x[:2], x, 0, False)),
    ]:
        with pytest.raises(RuntimeError, match=message):
            op(*args)
    wild = torch.tensor([2**62, -(2**63), 2], device=device)
    assert ops.window_scatter(x[:3], wild, [4], *window).tolist() == [0, 0, 1, 0]
