"""Memory layouts as dim orders: a tensor's axes from outermost to innermost."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Sizes = Sequence[int]
Answer = TypeVar("Answer")


def channels_last_order(ndim: int) -> tuple[int, ...]:
    return (0, *range(2, ndim), 1)


def _by_layout(function: Callable[[Sizes, Sizes], Answer]) -> Callable[[Tensor], Answer]:
    """A function of a shape and strides, as a function of a tensor that remembers its answers."""
    remembered = functools.lru_cache(maxsize=1024)(function)

    @functools.wraps(function)
    def of_tensor(tensor: Tensor) -> Answer:
        shape, strides = tensor.shape, tensor.stride()
        try:
            return remembered(shape, strides)
        except TypeError:  # symbolic sizes have no hash
            return function(shape, strides)

    return of_tensor


@_by_layout
def is_channels_last(shape: Sizes, strides: Sizes) -> bool:
    """Whether torch would suggest channels-last. Sliced tensors count; ambiguous ones do not."""
    if strides[1] == 0:
        return False
    extent = 0
    for axis in reversed(channels_last_order(len(shape))):
        if shape[axis] == 0 or strides[axis] < extent or (axis == 0 and extent == strides[1]):
            return False
        extent = strides[axis] * shape[axis]
    return True


def dim_order_of(shape: Sizes, strides: Sizes) -> tuple[int, ...]:
    """The order that reproduces a dense tensor's strides, those of size-1 axes included."""
    axes = range(len(shape))
    if any(stride == 0 for stride in strides):
        return tuple(axes)
    # An axis of size 1 has the stride of the axis just outside it.
    return tuple(sorted(axes, key=lambda axis: (-strides[axis], bool(shape[axis] == 1))))


dim_order = _by_layout(dim_order_of)


def format_of(tensor: Tensor) -> torch.memory_format:
    """The memory format that torch would suggest."""
    ndim = tensor.dim()
    if ndim not in (4, 5) or not is_channels_last(tensor):
        return torch.contiguous_format
    return torch.channels_last if ndim == 4 else torch.channels_last_3d


def per_channel(values: Tensor, ndim: int, axis: int = 1) -> Tensor:
    """Shapes one value per channel to broadcast along `axis` of a tensor with `ndim` axes."""
    return values.reshape(values.shape + (1,) * (ndim - axis - 1)) if values.dim() else values


def pack_quads(tensor: Tensor) -> Tensor:
    """[N, C, ...] as a view [N, C/4, ..., 4]."""
    return tensor.unflatten(1, (tensor.shape[1] // 4, 4)).movedim(2, -1)


def unpack_quads(tensor: Tensor) -> Tensor:
    """[N, C/4, ..., 4] as [N, C, ...]."""
    return tensor.movedim(-1, 2).flatten(1, 2)
