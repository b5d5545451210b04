"""What each window op computes. Real and fake kernels share these, and so their errors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dilconv._ops.arguments import ArgumentError
from dilconv._ops.layout import channels_last_order, dense_strides, is_channels_last
from dilconv._ops.window.geometry import Axis, Sizes, pool_axes, result_shape, window_axes

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
COMPLEX = (torch.complex64, torch.complex128)

DTYPES = {
    "sum": (*FLOATS, *INTEGERS, *COMPLEX),
    "prod": (*FLOATS, *INTEGERS, *COMPLEX),
    "max": (*FLOATS, *INTEGERS, torch.bool),
    "min": (*FLOATS, *INTEGERS, torch.bool),
    "and": (*INTEGERS, torch.bool),
    "or": (*INTEGERS, torch.bool),
}


class Average(NamedTuple):
    """A cell's divisor is `factor` times the number of real elements in its window of `counted`."""

    side: str  # "result", or "operand" for the gradient
    factor: int
    counted: list[Axis]


class Reduction(NamedTuple):
    reducer: str
    axes: list[Axis]  # the operand's last ones
    channels_last: bool
    with_indices: bool = False
    average: Average | None = None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require_dtype(what: str, dtype: torch.dtype, allowed: tuple[torch.dtype, ...]) -> None:
    if dtype not in allowed:
        names = ", ".join([dtype_name(choice) for choice in allowed])
        raise ArgumentError(f"{what} does not take {dtype_name(dtype)}, only {names}")


def require_reducer(reducer: str, dtype: torch.dtype, known: tuple[str, ...] = (*DTYPES,)) -> None:
    if reducer not in known:
        raise ArgumentError(f"reducer must be one of {', '.join(known)}, got {reducer!r}")
    require_dtype(f"reducer {reducer!r}", dtype, DTYPES[reducer])


def require_alike(
    name: str, tensor: Tensor, shape: Sizes, dtype: torch.dtype, peer: Tensor
) -> None:
    if tensor.shape != tuple(shape) or tensor.dtype != dtype or tensor.device != peer.device:
        raise ArgumentError(
            f"{name} must have shape {tuple(shape)} and be {dtype} on {peer.device}, "
            f"got {tuple(tensor.shape)}, {tensor.dtype} and {tensor.device}"
        )


def prefers_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() in (4, 5) and is_channels_last(tensor)


def memory_order(ndim: int, channels_last: bool) -> tuple[int, ...]:
    return channels_last_order(ndim) if channels_last else tuple(range(ndim))


def memory_format(ndim: int, channels_last: bool) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last if ndim == 4 else torch.channels_last_3d


def result_strides(shape: Sizes, channels_last: bool) -> tuple[int, ...]:
    return dense_strides(shape, memory_order(len(shape), channels_last))


def reduce_window(operand: Tensor, reducer: str, *window: Any) -> Reduction:
    require_reducer(reducer, operand.dtype)
    return Reduction(reducer, window_axes(operand.shape, *window), prefers_channels_last(operand))


def reduce_window_with_indices(operand: Tensor, reducer: str, *window: Any) -> Reduction:
    require_reducer(reducer, operand.dtype, ("max", "min"))
    return reduce_window(operand, reducer, *window)._replace(with_indices=True)


def max_pool(input: Tensor, *pool: Any) -> Reduction:
    """`pool` is the arguments of `pool_axes`, here and below."""
    require_dtype("max_pool", input.dtype, (*FLOATS, *INTEGERS))
    return Reduction("max", pool_axes(input.shape, *pool), prefers_channels_last(input))


def max_pool_with_indices(input: Tensor, *pool: Any) -> Reduction:
    return max_pool(input, *pool)._replace(with_indices=True)


def _average(side: str, axes: list[Axis], include_pad: bool, override: int | None) -> Average:
    if override == 0:
        raise ArgumentError("divisor_override must not be 0")
    if override is not None:
        return Average(side, override, [Axis(axis.output, axis.output) for axis in axes])
    if include_pad:
        axes = [axis._replace(input=axis.input + 2 * axis.pad, pad=0) for axis in axes]
    return Average(side, 1, axes)


def avg_pool(input: Tensor, *pool_and_divisor: Any) -> Reduction:
    *pool, include_pad, override = pool_and_divisor
    require_dtype("avg_pool", input.dtype, (*FLOATS, torch.int64))
    axes = pool_axes(input.shape, *pool)
    average = _average("result", axes, include_pad, override)
    return Reduction("sum", axes, prefers_channels_last(input), average=average)


def avg_pool_backward(
    grad: Tensor, input_size: Sizes, channels_last: bool, *pool_and_divisor: Any
) -> Reduction:
    *pool, include_pad, override = pool_and_divisor
    require_dtype("avg_pool_backward", grad.dtype, FLOATS)
    axes = pool_axes(input_size, *pool)
    _require_outputs("grad", grad, input_size, axes)
    return Reduction(
        "sum",
        [axis.transposed() for axis in axes],
        channels_last and grad.dim() in (4, 5),
        average=_average("operand", axes, include_pad, override),
    )


def _require_outputs(name: str, tensor: Tensor, input_size: Sizes, axes: list[Axis]) -> None:
    outputs = result_shape(input_size, axes)
    if len(input_size) != len(axes) or tensor.shape[tensor.dim() - len(axes) :] != outputs:
        raise ArgumentError(
            f"input_size {list(input_size)} needs one entry for each of {len(axes)} windowed axes, "
            f"and {name} a shape that ends in {outputs}, got {tuple(tensor.shape)}"
        )
    if any(size < 0 for size in input_size):
        raise ArgumentError(f"input_size must be at least 0, got {list(input_size)}")


def window_scatter(values: Tensor, indices: Tensor, input_size: Sizes, *window: Any) -> list[Axis]:
    require_dtype("window_scatter", values.dtype, FLOATS)
    require_alike("indices", indices, values.shape, torch.int64, values)
    axes = window_axes(input_size, *window)
    _require_outputs("values", values, input_size, axes)
    return axes
