"""Plain loops for window reductions, and seeded random windows."""

import itertools
import math
import operator

import torch

FOLDS = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": lambda a, b: b if b != b or b > a else a,
    "min": lambda a, b: b if b != b or b < a else a,
    "and": operator.and_,
    "or": operator.or_,
}


def windows(shape, taps, strides, bases, dilations, padding):
    """The output shape, and each window's real elements as row-major offsets."""
    per_axis = []
    for n, k, s, b, d, (lo, hi) in zip(
        shape, taps, strides, bases, dilations, padding, strict=True
    ):
        cells = {lo + i * b: i for i in range(n)}
        length = lo + (n and (n - 1) * b + 1) + hi
        starts = range(0, length - (k - 1) * d, s)
        per_axis.append([[cells[q] for q in range(p, p + k * d, d) if q in cells] for p in starts])
    pitches = [math.prod(shape[a + 1 :]) for a in range(len(shape))]
    offsets = [
        [sum(map(operator.mul, cell, pitches)) for cell in itertools.product(*window)]
        for window in itertools.product(*per_axis)
    ]
    return [len(outputs) for outputs in per_axis], offsets


def reduce_window(operand, init, fold, *window):
    shape, offsets = windows(operand.shape, *window)
    values, fold, results = operand.flatten().tolist(), FOLDS.get(fold, fold), []
    for members in offsets:
        total = init
        for offset in members:
            total = fold(total, values[offset])
        results.append(total)
    exact = torch.float64 if operand.is_floating_point() else torch.int64
    return torch.tensor(results, dtype=exact).view(shape).to(operand.device, operand.dtype)


def random_window(rng, rank=None):
    """A shape, then the lists that `reduce_window` takes."""
    rank = rng.randint(1, 4) if rank is None else rank
    longest = [1, 60, 20, 7, 4, 3][rank]
    axes = []
    for _ in range(rank):
        size = rng.randint(1, longest)
        taps, dilation = rng.randint(1, rng.choice([2, 3, min(size, 24)])), rng.choice([1, 1, 2, 3])
        reach = min((taps - 1) * dilation + 1, longest)
        padding = rng.randint(-1, reach), rng.randint(reach // 2 - 1, reach)
        axis = size, taps, rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2, 3]), dilation, padding
        axes.append(axis if rng.random() < 0.75 else (size, 1, 1, 1, 1, (0, 0)))
    return [[axis[field] for axis in axes] for field in range(6)]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
