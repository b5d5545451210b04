"""torch's own convolutions and pools, for the calls that mean the same to it.

Where the rules would pick `vendor` anyway, the functionals come straight here, so that a call costs
what torch's does and has torch's own backward. Each function returns None for a call that torch
refuses or would answer differently. The op then takes it, and raises if it is bad.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dilconv._ops.descriptor import resolve_pads
from dilconv._ops.layout import Sizes, format_of, is_channels_last
from dilconv._runtime import planning
from dilconv._runtime.options import options

_PLAIN = Tensor, torch.nn.Parameter
# By the number of pooled axes.
_MAX_POOLS: dict[int, Callable[..., Any]] = {
    1: torch.max_pool1d,
    2: torch.max_pool2d,
    3: torch.max_pool3d,
}
_AVERAGE_POOLS: dict[int, Callable[..., Any]] = {1: F.avg_pool1d, 2: F.avg_pool2d, 3: F.avg_pool3d}


def comes_first(input: Tensor, *, raced: bool = False) -> bool:
    """`raced` ops follow the options `algorithm` and `autotune`.

    Graphs keep the op, since the options are read when a kernel runs, and so does `explain`.
    """
    if input.is_cpu and not options._vendor_first:
        return False
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or planning.recordings:
        return False
    if raced:
        tuned = options.autotune
        if options.algorithm or (torch.backends.cudnn.benchmark if tuned is None else tuned):
            return False
    return options.vendor and type(input) in _PLAIN and not input.is_meta


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    rule: str,
    output_padding: Sizes | None = None,
) -> Tensor | None:
    ndim, transposed = len(stride) + 2, output_padding is not None
    if not input.dim() == weight.dim() == ndim or not input.is_floating_point():
        return None
    if rule != "explicit":
        if transposed or min(stride) < 1:
            return None
        pads = resolve_pads(
            (stride, padding, dilation, groups, rule), input.shape[2:], weight.shape[2:]
        )
        padding = [cells for pair in pads for cells in pair]
    lows, weight_is_last = padding[::2], is_channels_last(weight)
    if lows != padding[1::2] or (weight_is_last and ndim == 3):
        return None
    try:
        result = torch.convolution(
            input, weight, bias, stride, lows, dilation, transposed, output_padding or (0,), groups
        )
    except RuntimeError:
        return None
    return result.contiguous(memory_format=format_of(weight if weight_is_last else input))


def _is_pooled_by_torch(input: Tensor, rank: int) -> bool:
    return input.dim() - rank in (1, 2) and input.is_floating_point()


def max_pool(
    input: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    with_indices: bool,
) -> Any:
    rank = len(kernel)
    # On an axis shorter than its dilation a window may hold no element, and torch's index is wild.
    if not _is_pooled_by_torch(input, rank) or max(dilation) > min(input.shape[-rank:]):
        return None
    pool = getattr(F, f"max_pool{rank}d_with_indices") if with_indices else _MAX_POOLS[rank]
    try:
        result = pool(input, kernel, stride, padding, dilation, ceil_mode)
    except RuntimeError:
        return None
    layout = format_of(input)
    if with_indices:
        return tuple(tensor.contiguous(memory_format=layout) for tensor in result)
    return result.contiguous(memory_format=layout)


def avg_pool(
    input: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor | None:
    rank = len(kernel)
    if not _is_pooled_by_torch(input, rank) or dilation.count(1) != rank:
        return None
    layout = format_of(input)
    # On CUDA, torch's channels-last gradient can be wrong: pytorch/pytorch issue 188344.
    if input.requires_grad and any(padding):
        input = input.contiguous()
    more = () if divisor is None else (divisor,)
    try:
        result = _AVERAGE_POOLS[rank](
            input, kernel, stride, padding, ceil_mode, count_include_pad, *more
        )
    except (RuntimeError, TypeError):  # in 1D it takes no divisor
        return None
    return result.contiguous(memory_format=layout)
