"""A pool's shortest way to its kernel, as `conv/eager.py` is a convolution's."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dilconv._ops import dispatch
from dilconv._ops.arguments import SIZE_LIMIT, integer
from dilconv._ops.layout import format_of
from dilconv._ops.window import ops
from dilconv._ops.window.geometry import pool_axes, pool_window, window_arguments

_call = ops.window_call._op


class _Pool(NamedTuple):
    is_average: bool
    arguments: tuple  # the op's, after its tensor
    text: str
    training_text: str  # a maximum's gradient needs the indices


@functools.lru_cache(maxsize=1024)
def from_arguments(is_average: bool, *arguments: Any) -> _Pool | None:
    """From what `avg_pool` or `max_pool` takes after its tensor."""
    numbers = *sum(arguments[:4], ()), arguments[-1] or 0
    if max(map(abs, numbers)) >= SIZE_LIMIT:
        return None  # it might not fit the text's 64 bits
    pair = [ops.avg_pool] * 2 if is_average else [ops.max_pool, ops.max_pool_with_indices]
    return _Pool(is_average, arguments, *(ops.call_text(op, *arguments) for op in pair))


@functools.lru_cache(maxsize=1024, typed=True)
def from_attributes(ndims: int, *attributes: Any) -> _Pool | None:
    """From a layer's window and `ceil_mode`, and an average's way of counting."""
    window, (ceil_mode, *counting) = pool_window(ndims, *attributes[:4]), attributes[4:]
    if not counting:
        return from_arguments(False, *window, bool(ceil_mode))
    divisor = None if counting[1] is None else integer("divisor_override", counting[1])
    return from_arguments(True, *window, bool(ceil_mode), bool(counting[0]), divisor)


@functools.lru_cache(maxsize=1024)
def _gradient_call(pool: _Pool, size: tuple, channels_last: bool) -> tuple[dispatch.Op, tuple, str]:
    """The op, its arguments after its tensors, and both as text."""
    if pool.is_average:
        op, arguments = ops.avg_pool_backward, (size, channels_last, *pool.arguments)
    else:
        window = window_arguments(pool_axes(size, *pool.arguments))
        op, arguments = ops.window_scatter, (size, *window)
    return op, arguments, ops.call_text(op, *arguments)


class DilconvPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, pool: _Pool) -> Tensor:
        output, indices = _call(input, None, pool.training_text)
        if indices is not None:
            ctx.save_for_backward(indices)
        channels_last = pool.is_average and format_of(input) is not torch.contiguous_format
        ctx.gradient_call = _gradient_call(pool, input.shape[2:], channels_last)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        op, arguments, text = ctx.gradient_call
        saved = ctx.saved_tensors
        if dispatch.is_one_call(grad):
            return _call(grad, saved[0] if saved else None, text)
        return dispatch.call(op, grad, *saved, *arguments), None


_apply = dispatch.plain_apply(DilconvPool)


def pool(input: Any, parse: Callable[..., _Pool | None], given: tuple) -> Tensor | None:
    """With the window `parse(*given)`. None if the call must take the general way."""
    if not dispatch.is_plain(input):
        return None
    try:
        parsed = parse(*given)
    except TypeError:  # a list has no hash
        return None
    if parsed is None or input.dim() != len(parsed.arguments[0]) + 2 or input.numel() == 0:
        return None
    if input.requires_grad and torch.is_grad_enabled():
        return _apply(torch._C._functorch.unwrap_if_dead(input), parsed)
    return _call(input, None, parsed.text)[0]
