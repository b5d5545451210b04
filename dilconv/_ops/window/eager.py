"""A pool's short ways to its kernel, as `conv/eager.py` has a convolution's."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dilconv._ops import bound, dispatch, route, stock
from dilconv._ops.arguments import integer
from dilconv._ops.bound import RESULT, Step
from dilconv._ops.layout import format_of
from dilconv._ops.window import ops
from dilconv._ops.window.geometry import pool_axes, pool_window, window_arguments
from dilconv._runtime.private import unwrap_if_dead


class _Pool(NamedTuple):
    name: str  # the op's
    arguments: tuple  # the op's, after its tensor
    handle: Any  # None where `bound.bind` gives none


@functools.lru_cache(maxsize=1024)
def from_arguments(name: str, *arguments: Any) -> _Pool:
    """From what the op of this name takes after its tensor."""
    writes = (RESULT, RESULT + 1) if name == "max_pool_with_indices" else (RESULT,)
    return _Pool(name, arguments, bound.bind(Step(getattr(ops, name), arguments, [0], writes)))


@functools.lru_cache(maxsize=1024, typed=True)
def from_attributes(name: str, ndims: int, *attributes: Any) -> _Pool:
    """From a layer's window and `ceil_mode`, and an average's way of counting."""
    window, (ceil_mode, *counting) = pool_window(ndims, *attributes[:4]), attributes[4:]
    if not counting:
        return from_arguments(name, *window, bool(ceil_mode))
    divisor = None if counting[1] is None else integer("divisor_override", counting[1])
    return from_arguments(name, *window, bool(ceil_mode), bool(counting[0]), divisor)


@functools.lru_cache(maxsize=1024)
def _gradient(pool: _Pool, size: tuple, channels_last: bool) -> tuple[Step, bound.Handle | None]:
    if pool.name == "avg_pool":
        step = Step(ops.avg_pool_backward, (size, channels_last, *pool.arguments), [0])
    else:
        window = window_arguments(pool_axes(size, *pool.arguments))
        step = Step(ops.window_scatter, (size, *window), [0, 1])
    return step, bound.bind(step)


class DilconvPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, pool: _Pool) -> Tensor:
        channels_last = False
        if pool.name == "avg_pool":
            output = bound.run(input, None, None, pool.handle.number)
            channels_last = format_of(input) is not torch.contiguous_format
        else:  # a maximum's gradient needs the indices
            handle = from_arguments("max_pool_with_indices", *pool.arguments).handle
            output, indices, _, _ = bound.run_tuple(input, None, None, None, handle.number)
            ctx.save_for_backward(indices)
        ctx.step, ctx.handle = _gradient(pool, input.shape[2:], channels_last)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        saved = ctx.saved_tensors
        if route.binds_gradients(grad):
            return bound.run(grad, saved[0] if saved else None, None, ctx.handle.number), None
        return dispatch.call(ctx.step.op, grad, *saved, *ctx.step.arguments), None


_apply = bound.apply_of(DilconvPool)


def pool(input: Any, parse: Callable[..., _Pool], given: tuple) -> Any:
    """With the window `parse(*given)`. None if the call must go through the op."""
    way = route.of(input, False)
    if way is route.OP:
        return None
    try:
        name, arguments, handle = parsed = parse(*given)
    except TypeError:  # a list has no hash
        return None
    leading_axes = input.dim() - len(arguments[0])
    if leading_axes not in (1, 2) or input.numel() == 0:
        return None
    if way is route.STOCK:
        return stock.call(name, (input,), arguments)
    if handle is None or leading_axes == 1 or name == "max_pool_with_indices":
        return None
    if input.requires_grad and torch.is_grad_enabled():
        return _apply(unwrap_if_dead(input), parsed)
    return bound.run(input, None, None, handle.number)
