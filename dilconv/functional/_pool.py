"""Pools with the signatures of `torch.nn.functional`, dilation, and no limit on padding."""

from typing import Any

import torch
from torch import Tensor

from dilconv._ops.arguments import ArgumentError, integer, require_tensor
from dilconv._ops.descriptor import PerAxis
from dilconv._ops.dispatch import call, overridable
from dilconv._ops.window import eager, ops
from dilconv._ops.window.composed import widen
from dilconv._ops.window.geometry import pool_window


def _arguments(ndims: int, input: Tensor, *window: Any) -> list[tuple[int, ...]]:
    require_tensor("input", input)
    if input.dim() - ndims not in (1, 2):
        raise ArgumentError(
            f"input must have {ndims + 1} or {ndims + 2} axes for a {ndims}D pool, "
            f"got shape {tuple(input.shape)}"
        )
    if not torch.jit.is_tracing() and input.shape[-1 - ndims] == 0:
        raise ArgumentError(f"input must have at least 1 channel, got shape {tuple(input.shape)}")
    return pool_window(ndims, *window)


def _autocast(ndims: int, input: Tensor) -> Tensor:
    """Of torch's pools, autocast touches only the 3D ones on CPU, which it runs in float32."""
    if ndims == 3 and input.device.type == "cpu" and torch.is_autocast_enabled("cpu"):
        return widen(input)
    return input


def _max_pool(
    ndims: int, input: Tensor, window: tuple[Any, ...], ceil_mode: bool, return_indices: bool
) -> Any:
    pool: Any = *_arguments(ndims, input, *window), bool(ceil_mode)
    input = input if return_indices else _autocast(ndims, input)
    name = "max_pool_with_indices" if return_indices else "max_pool"
    result = eager.pool(input, eager.from_arguments, (name, *pool))
    return call(getattr(ops, name), input, *pool) if result is None else result


def _avg_pool(
    ndims: int,
    input: Tensor,
    window: tuple[Any, ...],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    pool: Any = *_arguments(ndims, input, *window), bool(ceil_mode), bool(count_include_pad)
    if divisor_override is not None:
        divisor_override = integer("divisor_override", divisor_override)
    input = _autocast(ndims, input)
    result = eager.pool(input, eager.from_arguments, ("avg_pool", *pool, divisor_override))
    return call(ops.avg_pool, input, *pool, divisor_override) if result is None else result


@overridable
def max_pool1d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool1d`, whose padding may exceed half the kernel."""
    return _max_pool(1, input, (kernel_size, stride, padding, dilation), ceil_mode, return_indices)


@overridable
def max_pool2d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool2d`, whose padding may exceed half the kernel."""
    return _max_pool(2, input, (kernel_size, stride, padding, dilation), ceil_mode, return_indices)


@overridable
def max_pool3d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool3d`, whose padding may exceed half the kernel."""
    return _max_pool(3, input, (kernel_size, stride, padding, dilation), ceil_mode, return_indices)


@overridable
def avg_pool1d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    dilation: PerAxis = 1,
) -> Tensor:
    """`torch.nn.functional.avg_pool1d`, with dilation and any padding."""
    window = kernel_size, stride, padding, dilation
    return _avg_pool(1, input, window, ceil_mode, count_include_pad, None)


@overridable
def avg_pool2d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: PerAxis = 1,
) -> Tensor:
    """`torch.nn.functional.avg_pool2d`, with dilation and any padding."""
    window = kernel_size, stride, padding, dilation
    return _avg_pool(2, input, window, ceil_mode, count_include_pad, divisor_override)


@overridable
def avg_pool3d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: PerAxis = 1,
) -> Tensor:
    """`torch.nn.functional.avg_pool3d`, with dilation and any padding."""
    window = kernel_size, stride, padding, dilation
    return _avg_pool(3, input, window, ceil_mode, count_include_pad, divisor_override)
