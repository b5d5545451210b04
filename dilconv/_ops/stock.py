"""torch's own convolutions and pools, for the calls that mean the same to it.

Where the rules would pick `vendor` anyway, eager calls come straight here, so that they cost what
torch's do and have torch's own backward. Arguments are as the caller spelled them. Each function
returns None for a call that torch refuses or would answer differently. The op then takes it, and
raises if it is bad.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dilconv._ops.layout import format_of, is_channels_last
from dilconv._runtime import planning
from dilconv._runtime.options import options

_PLAIN = Tensor, torch.nn.Parameter
_REFUSALS = RuntimeError, TypeError, ValueError, IndexError


def _by_rank(module: Any, name: str) -> dict[int, Callable[..., Any]]:
    return {rank: getattr(module, name.format(rank)) for rank in (1, 2, 3)}


_CONVOLUTIONS, _TRANSPOSED = _by_rank(F, "conv{}d"), _by_rank(F, "conv_transpose{}d")
_MAXIMA, _INDEXED = _by_rank(torch, "max_pool{}d"), _by_rank(F, "max_pool{}d_with_indices")
_AVERAGES = _by_rank(F, "avg_pool{}d")


def comes_first(input: Any, *, raced: bool = False) -> bool:
    """`raced` ops follow the options `algorithm` and `autotune`.

    Graphs keep the op, since the options are read when a kernel runs, and so does `explain`.
    """
    if type(input) not in _PLAIN or (input.is_cpu and not options._vendor_first):
        return False
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or planning.recordings:
        return False
    if raced:
        tuned = options.autotune
        if options.algorithm or (torch.backends.cudnn.benchmark if tuned is None else tuned):
            return False
    return options.vendor and input.is_floating_point() and not input.is_meta


def convolve(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    output_padding: Any = None,
) -> Tensor | None:
    try:
        if output_padding is None:
            result = _CONVOLUTIONS[rank](input, weight, bias, stride, padding, dilation, groups)
        else:
            rest = output_padding, groups, dilation
            result = _TRANSPOSED[rank](input, weight, bias, stride, padding, *rest)
    except _REFUSALS:
        return None
    if input.dim() == rank + 1:
        return result
    if is_channels_last(weight):
        return result.movedim(1, -1).contiguous().movedim(-1, 1) if result.stride(1) > 1 else result
    return result.contiguous(memory_format=format_of(input))


def _widest(per_axis: Any) -> int:
    return per_axis if type(per_axis) is int else max(per_axis)


def max_pool(
    rank: int,
    input: Tensor,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    with_indices: bool,
) -> Any:
    try:
        # On an axis shorter than the dilation a window may hold nothing, and torch's index is wild.
        if dilation != 1 and _widest(dilation) > min(input.shape[-rank:]):
            return None
        pool = (_INDEXED if with_indices else _MAXIMA)[rank]
        result = pool(input, kernel, stride, padding, dilation, ceil_mode)
    except _REFUSALS:
        return None
    layout = format_of(input)
    if with_indices:
        return tuple(tensor.contiguous(memory_format=layout) for tensor in result)
    return result.contiguous(memory_format=layout)


def avg_pool(
    rank: int,
    input: Tensor,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor | None:
    more = () if divisor is None else (divisor,)
    try:
        if dilation != 1 and list(dilation) != [1] * rank:
            return None
        layout = format_of(input)
        # On CUDA, torch's channels-last gradient is wrong with padding (its issue 188344).
        if layout is not torch.contiguous_format and input.requires_grad and _widest(padding) > 0:
            input = input.contiguous()
        pool = _AVERAGES[rank]
        result = pool(input, kernel, stride, padding, ceil_mode, count_include_pad, *more)
    except _REFUSALS:
        return None
    return result.contiguous(memory_format=layout)
