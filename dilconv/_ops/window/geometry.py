"""Valid windows resolved against a shape, for derivatives and compositions of torch ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dilconv._ops.arguments import integer, is_sequence, per_axis, require_below_limit

Sizes = Sequence[int]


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


def bounded_integer(name: str, value: Any) -> int:
    """An integer that an op's schema can carry."""
    result: Any = value if isinstance(value, torch.SymInt) else integer(name, value)
    if not torch.compiler.is_compiling():
        require_below_limit(name, (abs(result),))
    return result


def result_shape(shape: Sizes, axes: Sequence[Axis]) -> tuple[int, ...]:
    """`axes` are the last ones of `shape`."""
    return (*shape[: len(shape) - len(axes)], *[axis.output for axis in axes])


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
    axes = []
    for a, size in enumerate(shape[len(shape) - rank :]):
        taps, stride, base = window_dimensions[a], window_strides[a], base_dilations[a]
        span, extent = (taps - 1) * window_dilations[a] + 1, _dilated(size, base)
        before, after = padding[2 * a], padding[2 * a + 1]
        if same and size > 0:
            total = max(0, (extent - 1) // stride * stride + span - extent)
            before, after = before + total // 2, after + total - total // 2
        room = before + extent + after - span
        output = room // stride + 1 if room >= 0 else 0
        axes.append(Axis(size, output, taps, stride, window_dilations[a], base, before))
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


def pool_window(
    ndims: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any
) -> list[tuple[int, ...]]:
    """A pool's first four arguments as users spell them, with one integer per axis."""
    if stride is None or (is_sequence(stride) and len(stride) == 0):
        stride = kernel_size
    given = {"kernel_size": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}
    window = []
    for name, value in given.items():
        window.append(per_axis(name, value, ndims))
        require_below_limit(name, window[-1])
    return window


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
    axes = []
    for a, size in enumerate(shape[len(shape) - rank :]):
        span = (kernel_size[a] - 1) * dilation[a] + 1
        margin = 2 * padding[a] - span
        if ceil_mode:  # a last, partial window counts if it starts before the input's end
            margin = max(margin, min(margin + stride[a], padding[a]) - 1)
        output = (size + margin) // stride[a] + 1
        axes.append(Axis(size, output, kernel_size[a], stride[a], dilation[a], 1, padding[a]))
    return axes
