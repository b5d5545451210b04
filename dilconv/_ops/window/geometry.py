"""Validates windows and resolves them against a shape. Sizes may be symbolic."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dilconv._ops.arguments import SIZE_LIMIT, ArgumentError, integer

Sizes = Sequence[int]

# Native kernels multiply two strides, or count a pool's taps in 32 bits.
_FACTOR_LIMIT = 1 << 31


class Axis(NamedTuple):
    """Tap t of output o looks at `o*stride + t*dilation - pad`. Input i lies at `i*base`."""

    input: int
    output: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    base: int = 1
    pad: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_identity(self) -> bool:
        return bool(self.taps == self.stride == self.base == 1 and self.pad == 0) and bool(
            self.input == self.output
        )

    def transposed(self) -> "Axis":
        """The axis whose windows list the outputs of this one that read each input."""
        pad = self.span - 1 - self.pad
        return Axis(self.output, self.input, self.taps, self.base, self.dilation, self.stride, pad)


def _dilated(size: int, base: int) -> int:
    return (size - 1) * base + 1 if size > 0 else 0


def _require_range(name: str, values: Sizes, least: int, limit: int) -> None:
    for value in values:
        if value < least:
            raise ArgumentError(f"{name} must be at least {least}, got {value} in {list(values)}")
        _require_below(name, value, limit)


def _require_below(what: str, value: int, limit: int = SIZE_LIMIT) -> None:
    # Comparing a symbolic size would add a guard; the real kernel checks it later.
    if isinstance(value, int) and value >= limit:
        raise ArgumentError(f"{what} would overflow: {value} is not below the limit of {limit}")


def bounded_integer(name: str, value: Any) -> int:
    """An integer that an op's schema can carry."""
    result: Any = value if isinstance(value, torch.SymInt) else integer(name, value)
    if not torch.compiler.is_compiling():
        _require_below(name, abs(result))
    return result


def _require_length(name: str, values: Sizes, length: int) -> None:
    if len(values) != length:
        raise ArgumentError(f"{name} needs {length} entries, got {len(values)}: {list(values)}")


def result_shape(shape: Sizes, axes: Sequence[Axis]) -> tuple[int, ...]:
    """`axes` are the last ones of `shape`."""
    return (*shape[: len(shape) - len(axes)], *[axis.output for axis in axes])


def _require_room(cause: str, shape: Sizes, axes: Sequence[Axis]) -> None:
    sizes = [size or 1 for size in result_shape(shape, axes) if isinstance(size, int)]
    _require_below(f"the output size that {cause} give", math.prod(sizes))


def window_axes(
    shape: Sizes,
    window_dimensions: Sizes,
    window_strides: Sizes,
    base_dilations: Sizes,
    window_dilations: Sizes,
    padding: Sizes,
    same: bool = False,
) -> list[Axis]:
    """The last axes of `shape`, one per window entry. `same` adds to the (lo, hi, ...) padding."""
    rank = len(window_dimensions)
    if rank > len(shape):
        raise ArgumentError(
            f"window_dimensions has {rank} entries, but the operand has {len(shape)} axes"
        )
    for name, values, limit in (
        ("window_dimensions", window_dimensions, SIZE_LIMIT),
        ("window_strides", window_strides, _FACTOR_LIMIT),
        ("base_dilations", base_dilations, _FACTOR_LIMIT),
        ("window_dilations", window_dilations, SIZE_LIMIT),
    ):
        _require_length(name, values, rank)
        _require_range(name, values, 1, limit)
    _require_length("padding", padding, 2 * rank)
    for amount in padding:
        _require_below("padding", abs(amount))

    axes = []
    for a, size in enumerate(shape[len(shape) - rank :]):
        taps, stride, base = window_dimensions[a], window_strides[a], base_dilations[a]
        span, extent = (taps - 1) * window_dilations[a] + 1, _dilated(size, base)
        _require_below("the span of window_dimensions and window_dilations", span)
        _require_below("the size that base_dilations give", extent)
        before, after = padding[2 * a], padding[2 * a + 1]
        if same and size > 0:
            total = max(0, (extent - 1) // stride * stride + span - extent)
            before, after = before + total // 2, after + total - total // 2
        room = before + extent + after - span
        output = room // stride + 1 if room >= 0 else 0
        axes.append(Axis(size, output, taps, stride, window_dilations[a], base, before))
    _require_room("padding and base_dilations", shape, axes)
    return axes


def window_arguments(axes: Sequence[Axis]) -> tuple[list[int], ...]:
    """The lists from which `window_axes` gives these axes back."""
    padding = []
    for axis in axes:
        padded = (axis.output - 1) * axis.stride + axis.span
        padding += [axis.pad, padded - axis.pad - _dilated(axis.input, axis.base)]
    return (
        [axis.taps for axis in axes],
        [axis.stride for axis in axes],
        [axis.base for axis in axes],
        [axis.dilation for axis in axes],
        padding,
    )


def pool_axes(
    shape: Sizes,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[Axis]:
    """The last axes of `shape`, by torch's rules for pools."""
    rank = len(kernel_size)
    if not 1 <= rank <= 3 or rank > len(shape):
        raise ArgumentError(
            f"kernel_size needs 1 to 3 entries, and the input as many axes: "
            f"got {list(kernel_size)} and shape {tuple(shape)}"
        )
    for name, values, least in (
        ("kernel_size", kernel_size, 1),
        ("stride", stride, 1),
        ("padding", padding, 0),
        ("dilation", dilation, 1),
    ):
        _require_length(name, values, rank)
        _require_range(name, values, least, _FACTOR_LIMIT)

    axes = []
    for a, size in enumerate(shape[len(shape) - rank :]):
        span = (kernel_size[a] - 1) * dilation[a] + 1
        _require_below("the span of kernel_size and dilation", span)
        margin = 2 * padding[a] - span
        if ceil_mode:  # a last, partial window counts if it starts before the input's end
            margin = max(margin, min(margin + stride[a], padding[a]) - 1)
        output = (size + margin) // stride[a] + 1
        if size == 0:
            raise ArgumentError(f"a pooled axis cannot be empty, got input shape {tuple(shape)}")
        if output < 1:
            raise ArgumentError(
                f"output size is too small: kernel_size {list(kernel_size)} with dilation "
                f"{list(dilation)} spans {span} cells of an axis padded to "
                f"{size + 2 * padding[a]}"
            )
        axes.append(Axis(size, output, kernel_size[a], stride[a], dilation[a], 1, padding[a]))
    _require_room("padding and stride", shape, axes)
    return axes
