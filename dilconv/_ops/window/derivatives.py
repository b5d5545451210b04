"""Derivatives of the window and pool ops, in terms of each other.

The gradient of a sum is the sum over the transposed windows. Those of max and min scatter by the
winners' indices. A product is differentiated through its composition from torch ops, which never
divides, and so is right at zeros.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dilconv._ops.dispatch import call, register_derivatives, validate, wants_gradient
from dilconv._ops.layout import format_of
from dilconv._ops.window import composed, ops
from dilconv._ops.window.composed import Element, widen
from dilconv._ops.window.geometry import Axis, pool_axes, window_arguments, window_axes

Gradients = Sequence[Tensor | None]


def _save(ctx: Any, *tensors: Tensor) -> None:
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def _gather(source: Tensor, indices: Tensor, rank: int, otherwise: Tensor | None = None) -> Tensor:
    """The transpose of `window_scatter`. An index of -1 gives `otherwise`, or zero."""
    if source.numel() > 0 and indices.numel() > 0:
        leading = source.shape[: source.dim() - rank]
        cells = indices.clamp(min=0).reshape(*leading, -1)
        found = source.reshape(*leading, -1).gather(-1, cells).reshape(indices.shape)
    else:
        found = source.new_zeros(indices.shape)
    return torch.where(indices >= 0, found, 0 if otherwise is None else otherwise)


def _extreme_backward(
    axes: Sequence[Axis], indices: Tensor, wanted: Sequence[bool], grad: Tensor
) -> Gradients:
    """For the operand and, where the op has one, for `init`."""
    size, window = [axis.input for axis in axes], window_arguments(axes)
    return (
        call(ops.window_scatter, grad, indices, size, *window) if wanted[0] else None,
        torch.where(indices < 0, grad, 0).sum() if wanted[1] else None,
    )


def _extreme_tangent(rank: int, indices: Tensor, operand: Tensor | None, init: Any) -> Tensor:
    if operand is None:
        return torch.where(indices < 0, init, 0)
    return _gather(operand, indices, rank, init)


def _register_with_indices(op: Any, find_axes: Callable[..., list[Axis]]) -> None:
    def save(ctx: Any, output: Element, operand: Tensor, *args: Any) -> None:
        ctx.axes = find_axes(operand.shape, *args)
        ctx.mark_non_differentiable(output[1])
        _save(ctx, output[1])

    def backward(ctx: Any, saved: Element, wanted: Any, grad: Tensor, _: None) -> Gradients:
        return _extreme_backward(ctx.axes, saved[0], wanted, grad)

    def tangent(ctx: Any, saved: Element, operand: Any, init: Any, *_: None) -> Any:
        return _extreme_tangent(len(ctx.axes), saved[0], operand, init), None

    register_derivatives(op, save, backward, tangent)


_register_with_indices(ops.max_pool_with_indices, pool_axes)
_register_with_indices(
    ops.reduce_window_with_indices,
    lambda shape, init, reducer, *window: window_axes(shape, *window),
)


def _windowed(axes: list[Axis], ndim: int) -> list[Axis]:
    """Drops the leading axes that indices need not count. Channels-last suits all of space."""
    first = 0
    while first < len(axes) and axes[first].is_identity and len(axes) - first > max(ndim - 2, 1):
        first += 1
    return axes[first:]


def _locate(operand: Tensor, init: Tensor, reducer: str, axes: list[Axis]) -> Element:
    window = window_arguments(axes)
    return ops.reduce_window_with_indices(operand, init, reducer, *window, False)


def _sum(operand: Tensor, axes: Sequence[Axis]) -> Tensor:
    zero = torch.zeros((), dtype=operand.dtype, device=operand.device)
    return call(ops.reduce_window, operand, zero, "sum", *window_arguments(axes), False)


def _reduce_around(apply: Any, operand: Tensor, init: Tensor, reducer: str, *window: Any) -> Tensor:
    """For reverse mode, every reducer but the sum runs in a form that saves what backward needs."""
    if reducer not in ("max", "min", "prod") or not wants_gradient((operand, init)):
        return apply(operand, init, reducer, *window)
    validate(ops.reduce_window, operand, init, reducer, *window)
    axes = _windowed(window_axes(operand.shape, *window), operand.dim())
    if reducer != "prod":
        return _locate(operand, init, reducer, axes)[0]
    product = composed.reduce_values(widen(operand), widen(init), axes, torch.mul)
    return product.to(operand.dtype).contiguous(memory_format=format_of(operand))


def _reduce_save(
    ctx: Any, output: Tensor, operand: Tensor, init: Tensor, reducer: str, *window: Any
) -> None:
    ctx.reducer, ctx.shape = reducer, output.shape
    ctx.axes = _windowed(window_axes(operand.shape, *window), operand.dim())
    if reducer != "sum":
        _save(ctx, operand, init)


def _reduce_backward(ctx: Any, saved: Element, wanted: Sequence[bool], grad: Tensor) -> Gradients:
    """Only sums get here."""
    transposed = [axis.transposed() for axis in ctx.axes]
    return _sum(grad, transposed) if wanted[0] else None, grad.sum() if wanted[1] else None


def _multiply_duals(a: Element, b: Element) -> Element:
    return a[0] * b[0], a[0] * b[1] + a[1] * b[0]


def _reduce_tangent(ctx: Any, saved: Element, operand: Any, init: Any, *_: None) -> Tensor:
    if ctx.reducer == "sum":
        if operand is None:
            return init.expand(ctx.shape).contiguous()
        return _sum(operand, ctx.axes) if init is None else _sum(operand, ctx.axes) + init
    if ctx.reducer == "prod":
        duals = [
            (widen(value), widen(torch.zeros_like(value) if tangent is None else tangent))
            for value, tangent in zip(saved, (operand, init), strict=True)
        ]
        return composed.reduce(duals[0], duals[1], ctx.axes, _multiply_duals)[1].to(saved[0].dtype)
    _values, indices = _locate(saved[0].detach(), saved[1].detach(), ctx.reducer, ctx.axes)
    return _extreme_tangent(len(ctx.axes), indices, operand, init)


register_derivatives(
    ops.reduce_window, _reduce_save, _reduce_backward, _reduce_tangent, around=_reduce_around
)


def _max_pool_around(apply: Any, input: Tensor, *pool: Any) -> Tensor:
    if wants_gradient((input,)):
        return call(ops.max_pool_with_indices, input, *pool)[0]
    return apply(input, *pool)


def _max_pool_save(ctx: Any, output: Tensor, input: Tensor, *pool: Any) -> None:
    ctx.pool = pool
    _save(ctx, input)


def _max_pool_tangent(ctx: Any, saved: Element, input: Tensor, *_: None) -> Tensor:
    _values, indices = ops.max_pool_with_indices(saved[0].detach(), *ctx.pool)
    return _gather(input, indices, len(ctx.pool[0]))


# Reverse mode goes through the op with indices, so this one has no gradients to give.
register_derivatives(
    ops.max_pool, _max_pool_save, lambda *_: (), _max_pool_tangent, around=_max_pool_around
)


def _scatter_save(ctx: Any, output: Tensor, values: Tensor, indices: Tensor, *rest: Any) -> None:
    ctx.rest = rest
    _save(ctx, indices)


register_derivatives(
    ops.window_scatter,
    _scatter_save,
    lambda ctx, saved, wanted, grad: [_gather(grad, saved[0], len(ctx.rest[0]))],
    lambda ctx, saved, values, *_: ops.window_scatter(values, saved[0], *ctx.rest),
)


def _average_save(ctx: Any, output: Tensor, input: Tensor, *pool: Any) -> None:
    ctx.pool = pool
    channels_last = format_of(input) != torch.contiguous_format
    ctx.input = input.shape[input.dim() - len(pool[0]) :], channels_last


def _average_backward_save(ctx: Any, output: Tensor, grad: Tensor, *args: Any) -> None:
    ctx.input, ctx.pool = args[:2], args[2:]


def _average(ctx: Any, tensor: Tensor) -> Tensor:
    return call(ops.avg_pool, tensor, *ctx.pool)


def _spread(ctx: Any, tensor: Tensor) -> Tensor:
    return call(ops.avg_pool_backward, tensor, *ctx.input, *ctx.pool)


register_derivatives(
    ops.avg_pool,
    _average_save,
    lambda ctx, saved, wanted, grad: [_spread(ctx, grad)],
    lambda ctx, saved, input, *_: _average(ctx, input),
)
register_derivatives(
    ops.avg_pool_backward,
    _average_backward_save,
    lambda ctx, saved, wanted, grad: [_average(ctx, grad)],
    lambda ctx, saved, grad, *_: _spread(ctx, grad),
)
