"""The window ops over PyTorch's own kernels, for devices and dtypes that the libraries lack."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dilconv._ops.window import composed
from dilconv._ops.window.composed import Element, shift, widen
from dilconv._ops.window.geometry import Sizes
from dilconv._ops.window.problems import FLOATS, Average, Reduction

FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
}


def divisors(average: Average, device: torch.device) -> Tensor:
    result = torch.full((), average.factor, device=device)
    for dim in range(-len(average.counted), 0):
        _, count = composed.reads(average.counted[dim], device)
        result = result * composed.along(count.clamp(min=1), dim)
    return result


def _pool_identity(problem: Reduction, operand: Tensor) -> Tensor:
    lowest = -math.inf if operand.is_floating_point() else torch.iinfo(operand.dtype).min
    return operand.new_full((), lowest if problem.reducer == "max" else 0)


def _locate(problem: Reduction, operand: Tensor, init: Tensor) -> Element:
    beats = torch.gt if problem.reducer == "max" else torch.lt

    def combine(a: Element, b: Element) -> Element:
        later = beats(b[0], a[0]) | b[0].isnan() | ((b[0] == a[0]) & (a[1] < 0))
        return torch.where(later, b[0], a[0]), torch.where(later, b[1], a[1])

    sizes = [axis.input for axis in problem.axes]
    cells = torch.arange(math.prod(sizes), device=operand.device).view(sizes).expand_as(operand)
    return composed.reduce((operand, cells), (init, cells.new_full((), -1)), problem.axes, combine)


def reduce(problem: Reduction, operand: Tensor, init: Tensor | None) -> Element:
    if init is None:
        init = _pool_identity(problem, operand)
    if problem.with_indices:
        return _locate(problem, operand, init)
    values, average = widen(operand), problem.average
    if average and average.side == "operand":
        values = values / divisors(average, values.device)
    values = composed.reduce_values(values, widen(init), problem.axes, FUNCTIONS[problem.reducer])
    if average and average.side == "result":
        values = values / divisors(average, values.device)
    return (values.to(operand.dtype),)


def stock_pool(
    problem: Reduction, input: Tensor, ceil_mode: bool, *divisor: Any
) -> Callable[[Tensor], Element] | None:
    """torch's own pool, where it takes the problem and means the same by it."""
    axes, rank = problem.axes, len(problem.axes)
    if input.dtype not in FLOATS or input.dim() - rank not in (1, 2) or input.numel() == 0:
        return None
    if any(a.dilation > 1 or 2 * a.pad > a.taps or a.input < a.taps for a in axes):
        return None
    window = [a.taps for a in axes], [a.stride for a in axes], [a.pad for a in axes]
    if problem.with_indices:
        pool = getattr(torch.nn.functional, f"max_pool{rank}d_with_indices")
        return lambda tensor: pool(tensor, *window, 1, ceil_mode)
    if not divisor:
        pool = getattr(torch.nn.functional, f"max_pool{rank}d")
        return lambda tensor: (pool(tensor, *window, 1, ceil_mode),)
    if divisor[1] is not None:
        return None
    pool = getattr(torch.nn.functional, f"avg_pool{rank}d")
    return lambda tensor: (pool(tensor, *window, ceil_mode, divisor[0]),)


def scatter(input_size: Sizes, values: Tensor, indices: Tensor) -> Tensor:
    leading, cells = values.shape[: values.dim() - len(input_size)], math.prod(input_size)
    targets = indices.reshape(*leading, -1)
    targets = targets.where((targets >= 0) & (targets < cells), cells)
    terms = widen(values).reshape(*leading, -1)
    sums = terms.new_zeros(*leading, cells + 1).scatter_add_(-1, targets, terms)
    return sums[..., :cells].reshape((*leading, *input_size)).to(values.dtype)


def scan(
    kind: str, dim: int, exclusive: bool, reverse: bool, terms: Tensor, factors: Tensor | None
) -> Tensor:
    totals = widen(terms.flip(dim) if reverse else terms)
    if factors is None:
        totals = (torch.cumsum if kind == "sum" else torch.cumprod)(totals, dim, dtype=totals.dtype)
    else:
        totals, scales, gap = totals.clone(), widen(factors.flip(dim) if reverse else factors), 1
        while terms.dim() > 0 and gap < terms.shape[dim]:
            totals = totals + scales * shift(totals, dim, 0, gap)
            scales, gap = scales * shift(scales, dim, 1, gap), 2 * gap
    if exclusive:
        totals = shift(totals, dim, int(kind == "prod"))
    return (totals.flip(dim) if reverse else totals).to(terms.dtype)
