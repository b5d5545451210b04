"""Memory layouts as dim orders: a tensor's axes from outermost to innermost."""

import functools
from collections.abc import Sequence

from torch import Tensor


def channels_last_order(ndim: int) -> tuple[int, ...]:
    return (0, *range(2, ndim), 1)


def is_channels_last(tensor: Tensor) -> bool:
    """Whether torch would suggest channels-last. Sliced tensors count; ambiguous ones do not."""
    shape, strides = tensor.shape, tensor.stride()
    if strides[1] == 0:
        return False
    extent = 0
    for axis in reversed(channels_last_order(len(shape))):
        if shape[axis] == 0 or strides[axis] < extent or (axis == 0 and extent == strides[1]):
            return False
        extent = strides[axis] * shape[axis]
    return True


def _order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    axes = range(len(shape))
    if any(stride == 0 for stride in strides):
        return tuple(axes)
    # An axis of size 1 has the stride of the axis just outside it.
    return tuple(sorted(axes, key=lambda axis: (-strides[axis], bool(shape[axis] == 1))))


_cached_order = functools.lru_cache(maxsize=1024)(_order)


def dim_order(tensor: Tensor) -> tuple[int, ...]:
    """The order that reproduces a dense tensor's strides, those of size-1 axes included."""
    shape, strides = tensor.shape, tensor.stride()
    try:
        return _cached_order(shape, strides)
    except TypeError:  # symbolic sizes have no hash
        return _order(shape, strides)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides = [0] * len(shape)
    extent = 1
    for axis in reversed(order):
        strides[axis] = extent
        extent *= max(shape[axis], 1)
    return tuple(strides)


def per_channel(values: Tensor, ndim: int, axis: int = 1) -> Tensor:
    """Shapes one value per channel to broadcast along `axis` of a tensor with `ndim` axes."""
    return values.reshape(values.shape + (1,) * (ndim - axis - 1)) if values.dim() else values


def pack_quads(tensor: Tensor) -> Tensor:
    """[N, C, ...] as a view [N, C/4, ..., 4]."""
    return tensor.unflatten(1, (tensor.shape[1] // 4, 4)).movedim(2, -1)


def unpack_quads(tensor: Tensor) -> Tensor:
    """[N, C/4, ..., 4] as [N, C, ...]."""
    return tensor.movedim(-1, 2).flatten(1, 2)
