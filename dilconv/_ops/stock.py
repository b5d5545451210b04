"""torch's own convolutions and pools, for the calls that mean the same to it.

Where the rules would pick `vendor` anyway, eager calls come straight here, so that they cost what
torch's do and have torch's own backward. Each function takes a valid call of its op, on floats
and with tuples for lists. It returns None, having run nothing, if torch would refuse the call or
answer differently.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dilconv._ops.layout import Sizes
from dilconv._runtime.library import native
from dilconv._runtime.private import is_any_autocast_enabled

# Torch multiplies a window's arguments in 32 bits.
_LARGEST_ARGUMENT = 1 << 15


def _by_rank(module: Any, name: str) -> dict[int, Callable[..., Any]]:
    return {rank: getattr(module, name.format(rank)) for rank in (1, 2, 3)}


_CONVOLUTIONS, _TRANSPOSED = _by_rank(F, "conv{}d"), _by_rank(F, "conv_transpose{}d")
_MAXIMA, _INDEXED = _by_rank(torch, "max_pool{}d"), _by_rank(F, "max_pool{}d_with_indices")
_AVERAGES = _by_rank(F, "avg_pool{}d")


def _convolve(input: Tensor, weight: Tensor, bias: Any, *geometry: Any) -> Tensor | None:
    stride, flat, dilation, groups, rule, *extra = geometry
    padding = flat[::2] if rule == "explicit" else 0 if rule == "applied" else rule
    if rule == "causal" or (rule == "same" and max(stride) > 1):
        return None
    if rule == "explicit" and padding != flat[1::2]:
        return None
    if input.numel() == 0 or weight.numel() == 0 or max(stride + dilation) > _LARGEST_ARGUMENT:
        return None
    if extra:
        transposed = _TRANSPOSED[len(stride)]
        return transposed(input, weight, bias, stride, padding, *extra, groups, dilation)
    return _CONVOLUTIONS[len(stride)](input, weight, bias, stride, padding, dilation, groups)


@functools.lru_cache(maxsize=1024)
def _pools(shape: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> bool:
    rank = len(kernel)
    return (
        len(shape) - rank in (1, 2)
        and min(shape) > 0
        and max(*kernel, *stride, *dilation) <= _LARGEST_ARGUMENT
        and all(2 * pad <= taps for taps, pad in zip(kernel, padding, strict=True))
        # On an axis shorter than the dilation a window may hold nothing, and torch's index is wild.
        and max(dilation) <= min(shape[-rank:])
    )


def max_pool(input: Tensor, *pool: Any) -> Tensor | None:
    return _MAXIMA[len(pool[0])](input, *pool) if _pools(input.shape, *pool[:4]) else None


def max_pool_with_indices(input: Tensor, *pool: Any) -> tuple[Tensor, Tensor] | None:
    return _INDEXED[len(pool[0])](input, *pool) if _pools(input.shape, *pool[:4]) else None


def avg_pool(input: Tensor, *pool: Any) -> Tensor | None:
    kernel, stride, padding, dilation, ceil_mode, count_include_pad, divisor = pool
    rank, more = len(kernel), () if divisor is None else (divisor,)
    if max(dilation) > 1 or (rank == 1 and more) or not _pools(input.shape, *pool[:4]):
        return None
    if rank == 3:
        is_short = any(size < taps for size, taps in zip(input.shape[-3:], kernel, strict=True))
        if is_short or (input.is_cpu and input.itemsize < 4):
            return None
    # On CUDA, torch's channels-last gradient is wrong with padding (its issue 188344).
    if input.requires_grad and max(padding) > 0:
        input = input.contiguous()
    return _AVERAGES[rank](input, kernel, stride, padding, ceil_mode, count_include_pad, *more)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "conv": _convolve,
    "conv_transpose": _convolve,
    "max_pool": max_pool,
    "max_pool_with_indices": max_pool_with_indices,
    "avg_pool": avg_pool,
}


class _Form(NamedTuple):
    """What validation reads of a tensor. Torch checks the devices."""

    shape: Sizes
    strides: Sizes
    dtype: torch.dtype
    device: str = "cpu"
    layout: str = "strided"

    def stride(self) -> Sizes:
        return self.strides


@functools.lru_cache(maxsize=1024)
def _validated_order(name: str, arguments: tuple, *forms: Any) -> Sizes:
    """Raises as the op would, or gives its result's dim order."""
    tensors = [form and _Form(*form) for form in forms]
    return native.describe(name, "", (*tensors, *arguments), None)[0][2]


def _laid_out(result: Tensor, order: Sizes) -> Tensor:
    if order[1] == 1:
        return result.contiguous()
    return result if result.stride(1) == 1 else result.movedim(1, -1).contiguous().movedim(-1, 1)


def call(name: str, tensors: Sequence[Any], arguments: tuple) -> Any:
    """The op of this name, with its errors and its layout, or None as above."""
    cast = tensors[0].dtype if is_any_autocast_enabled() else None
    forms = []
    for each in tensors:
        forms.append(None if each is None else (each.shape, each.stride(), cast or each.dtype))
    order = _validated_order(name, arguments, *forms)
    result = _FUNCTIONS[name](*tensors, *arguments)
    if type(result) is tuple:
        return _laid_out(result[0], order), _laid_out(result[1], order)
    return None if result is None else _laid_out(result, order)
