"""Max and average pools, one axis at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dilconv._ops.arguments import per_axis
from dilconv._stream import filters, through_torch
from dilconv._stream.builder import Frames, in_order
from dilconv._stream.call import Call, rule
from dilconv._stream.graph import replaced
from dilconv._stream.lengths import Length
from dilconv._stream.rules.channels import extreme_of, summed
from dilconv._stream.steps import OWN_ROW, Instruction, Kind, Operand, Step


class _Window(NamedTuple):
    taps: range
    stride: int
    padding: int

    def cells(self, output: int, first: int, end: int) -> list[int]:
        """Those of an output's window that lie in [first, end)."""
        start = output * self.stride - self.padding
        return [start + tap for tap in self.taps if first <= start + tap < end]


def _windows(call: Call) -> tuple[Frames, dict[int, _Window]]:
    """The input, and the window of each axis that the pool does not leave alone."""
    name = "self" if "self" in call.values else "input"
    digits = [int(letter) for letter in call.node.name if letter.isdigit()]
    rank = digits[0] if digits else len(call["kernel_size"])
    defaults = {"kernel_size": None, "stride": call["kernel_size"], "padding": 0, "dilation": 1}
    given = (per_axis(key, call[key] or default, rank) for key, default in defaults.items())
    geometry = zip(*given, strict=True)
    windows = {
        axis: _Window(range(0, size * dilation, dilation), stride, padding)
        for axis, (size, stride, padding, dilation) in enumerate(geometry, len(call.shape) - rank)
        if (size, stride, padding) != (1, 1, 0)
    }
    return call.signal(name) if call.axis in windows else call[name], windows


def _across(call: Call, x: Frames, axis: int, windows: Sequence[Sequence[int]]) -> Frames:
    """The maximum or sum of each list of cells, along an axis other than time."""
    builder, is_max, size = call.builder, "max" in call.node.name, x.cells.shape[axis]
    width = max(1, *map(len, windows))
    if any(len(cells) < width for cells in windows):
        x = builder.padded_across(x, axis, 0, 1, -math.inf if is_max else 0.0)
    places = torch.tensor([[*cells, *[size] * (width - len(cells))] for cells in windows])
    x, last = x.viewed(x.cells.movedim(axis, -1)[..., places].movedim(-2, axis)), [x.cells.dim()]
    y = extreme_of(builder, x, last, "max") if is_max else summed(builder, x, last)
    return y.viewed(y.cells.squeeze(-1))


def _divided(call: Call, x: Frames, axis: int, counts: Sequence[int]) -> Frames:
    shape = replaced([1] * len(call.shape), axis, -1)
    return call.builder.map("divide", x, torch.tensor(counts).clamp(min=1).double().view(shape))


def _extent(call: Call, x: Frames, window: _Window) -> tuple[Length, Length]:
    """Along time: how far into the padded input the last window may go, and the result's length."""
    taps, stride, padding = window
    reach = x.length.more(2 * padding)
    if call["ceil_mode"]:  # but the last window must start before the padding at the end
        reach = x.length.more(padding + min(padding + stride - 1, taps[-1]))
    return reach, call.builder.lengths.windows(reach, taps[-1] + 1, stride)


def _max_along_time(call: Call, x: Frames, window: _Window) -> Frames:
    builder, (reach, rows) = call.builder, _extent(call, x, window)
    layout = builder.layout_for([x], x.cells.shape)
    x, start = builder.arranged(x, layout)
    x = builder.padded(x, window.padding, reach, -math.inf)
    step = Step(Kind.MAP, rows, [builder.source(x, window.taps, window.stride)])
    first, *others = (Operand(tap, start) for tap in range(len(window.taps)))
    step.instructions = [
        Instruction("maximum", (OWN_ROW if i else first, other))
        for i, other in enumerate(others or [first])
    ]
    return builder.add(step, layout, x.axis)


def _mean_along_time(call: Call, x: Frames, window: _Window) -> Frames:
    """With `divisor_override`, the sum."""
    builder, (reach, rows), (taps, stride, padding) = call.builder, _extent(call, x, window), window

    def window_sums(x: Frames, before: int, weight: float) -> Frames:
        padded = builder.padded(x, before, reach, 0.0)
        return filters.filter_each(builder, padded, [dict.fromkeys(taps, weight)], rows, stride)

    counted = padding if call["count_include_pad"] else 0
    if call["divisor_override"] or (counted == padding and not call["ceil_mode"]):
        return window_sums(x, padding, 1 if call["divisor_override"] else 1 / len(taps))
    one = in_order([1] * x.cells.dim())
    ones = builder.padded(
        builder.constant(torch.ones(()), one, x.axis, x.length),
        counted,
        x.length.more(2 * counted),
        1.0,
    )
    counts = builder.map("maximum", window_sums(ones, padding - counted, 1), 1)
    return builder.map("divide", window_sums(x, padding, 1), counts)


def _refuse_indices(call: Call) -> None:
    if call.index > 0:
        raise call.refusal("returns indices, which count from the start of the signal")


@rule("max_pool", "max_pool_with_indices", "max_pool1d")
@rule("max_pool2d_with_indices", "max_pool3d_with_indices")
@rule("avg_pool", "avg_pool1d", "avg_pool2d", "avg_pool3d")
def pool(call: Call) -> Frames:
    _refuse_indices(call)
    (x, windows), is_max = _windows(call), "max" in call.node.name
    if not (is_max or call.dtype.is_floating_point):
        if x.axis in windows:
            raise call.refusal("averages integers over time")
        return through_torch.step(call)
    for axis, window in windows.items():
        if axis == x.axis:
            x = (_max_along_time if is_max else _mean_along_time)(call, x, window)
            continue
        size, outputs = x.cells.shape[axis], range(call.shape[axis])
        x = _across(call, x, axis, [window.cells(output, 0, size) for output in outputs])
        if not is_max and not call["divisor_override"]:
            counted = window.padding if call["count_include_pad"] else 0
            counts = [len(window.cells(output, -counted, size + counted)) for output in outputs]
            x = _divided(call, x, axis, counts)
    divisor = call["divisor_override"]
    return call.builder.map("divide", x, divisor) if divisor else x


@rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_pool(call: Call) -> Frames:
    _refuse_indices(call)
    x, before = call["self"], call.survey.twins(call.node.arguments["self"])
    if call.sizes != tuple(twin.shape[x.axis] for twin in before):
        raise call.refusal("spreads its windows over the whole length. Use a pool with a stride")
    for axis, (size, count) in enumerate(zip(x.cells.shape, call.shape, strict=True)):
        if axis != x.axis and size != count:
            windows = [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
            x = _across(call, x, axis, windows)
            if "avg" in call.node.name:
                x = _divided(call, x, axis, [*map(len, windows)])
    return x
