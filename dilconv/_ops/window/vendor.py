"""The `vendor` algorithm: each window op, with its own arguments, on PyTorch's kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dilconv._ops import stock
from dilconv._ops.window import composed
from dilconv._ops.window.composed import Element, shift, widen
from dilconv._ops.window.geometry import Axis, Sizes, pool_axes, window_axes

_REDUCERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
}


def _reduce(operand: Tensor, init: Tensor, reducer: str, axes: Sequence[Axis]) -> Tensor:
    return composed.reduce_values(widen(operand), widen(init), axes, _REDUCERS[reducer])


def _locate(operand: Tensor, init: Tensor, reducer: str, axes: Sequence[Axis]) -> Element:
    beats = torch.gt if reducer == "max" else torch.lt

    def combine(a: Element, b: Element) -> Element:
        later = beats(b[0], a[0]) | b[0].isnan() | ((b[0] == a[0]) & (a[1] < 0))
        return torch.where(later, b[0], a[0]), torch.where(later, b[1], a[1])

    sizes = [axis.input for axis in axes]
    cells = torch.arange(math.prod(sizes), device=operand.device).view(sizes).expand_as(operand)
    return composed.reduce((operand, cells), (init, cells.new_full((), -1)), axes, combine)


def reduce_window(operand: Tensor, init: Tensor, reducer: str, *window: Any) -> Tensor:
    return _reduce(operand, init, reducer, window_axes(operand.shape, *window))


def reduce_window_with_indices(
    operand: Tensor, init: Tensor, reducer: str, *window: Any
) -> Element:
    return _locate(operand, init, reducer, window_axes(operand.shape, *window))


def _on_stock(pool: Callable[..., Any], input: Tensor, *args: Any) -> Any:
    return pool(input, *map(tuple, args[:4]), *args[4:]) if input.is_floating_point() else None


def _lowest(input: Tensor) -> Tensor:
    lowest = -math.inf if input.is_floating_point() else torch.iinfo(input.dtype).min
    return input.new_full((), lowest)


def max_pool(input: Tensor, *pool: Any) -> Tensor:
    result = _on_stock(stock.max_pool, input, *pool)
    if result is not None:
        return result
    return _reduce(input, _lowest(input), "max", pool_axes(input.shape, *pool))


def max_pool_with_indices(input: Tensor, *pool: Any) -> Element:
    result = _on_stock(stock.max_pool_with_indices, input, *pool)
    return result or _locate(input, _lowest(input), "max", pool_axes(input.shape, *pool))


def _divisors(
    axes: Sequence[Axis], include_pad: bool, override: int | None, device: torch.device
) -> Tensor:
    result = torch.full((), override or 1, device=device)
    for dim in range(-len(axes), 0) if override is None else ():
        axis = axes[dim]
        if include_pad:
            axis = axis._replace(input=axis.input + 2 * axis.pad, pad=0)
        result = result * composed.along(composed.reads(axis, device)[1].clamp(min=1), dim)
    return result


def avg_pool(input: Tensor, *args: Any) -> Tensor:
    result = _on_stock(stock.avg_pool, input, *args)
    if result is not None:
        return result
    *pool, include_pad, override = args
    axes = pool_axes(input.shape, *pool)
    sums = _reduce(input, input.new_zeros(()), "sum", axes)
    rounding = None if input.is_floating_point() else "trunc"
    return sums.div(_divisors(axes, include_pad, override, input.device), rounding_mode=rounding)


def avg_pool_backward(grad: Tensor, input_size: Sizes, channels_last: bool, *args: Any) -> Tensor:
    *pool, include_pad, override = args
    axes = pool_axes(input_size, *pool)
    shares = widen(grad) / _divisors(axes, include_pad, override, grad.device)
    return _reduce(shares, shares.new_zeros(()), "sum", [axis.transposed() for axis in axes])


def window_scatter(values: Tensor, indices: Tensor, input_size: Sizes, *window: Any) -> Tensor:
    leading, cells = values.shape[: values.dim() - len(input_size)], math.prod(input_size)
    targets = indices.reshape(*leading, -1)
    targets = targets.where((targets >= 0) & (targets < cells), cells)
    terms = widen(values).reshape(*leading, -1)
    sums = terms.new_zeros(*leading, cells + 1).scatter_add_(-1, targets, terms)
    return sums[..., :cells].reshape((*leading, *input_size))


def scan(input: Tensor, dim: int, reducer: str, exclusive: bool, reverse: bool) -> Tensor:
    terms = widen(input.flip(dim) if reverse else input)
    totals = (torch.cumsum if reducer == "sum" else torch.cumprod)(terms, dim, dtype=terms.dtype)
    if exclusive:
        totals = shift(totals, dim, int(reducer == "prod"))
    return (totals.flip(dim) if reverse else totals).to(input.dtype)


def linear_recurrence(factors: Tensor, terms: Tensor, dim: int, reverse: bool) -> Tensor:
    totals, scales = (widen(t.flip(dim) if reverse else t) for t in (terms.clone(), factors))
    gap = 1
    while terms.dim() > 0 and gap < terms.shape[dim]:
        totals = totals + scales * shift(totals, dim, 0, gap)
        scales, gap = scales * shift(scales, dim, 1, gap), 2 * gap
    return totals.flip(dim) if reverse else totals
