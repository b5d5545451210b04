"""Window reductions composed from torch ops, for any associative function, dtype and device.

Elements are tuples of tensors, so that a value can travel with its index or its tangent.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dilconv._ops.window.geometry import Axis, result_shape

Element = tuple[Tensor, ...]
Combine = Callable[[Element, Element], Element]

# Longer windows are pieced together from reductions of 1, 2, 4, ... elements.
_MOST_SINGLE_TAPS = 8


def _ceil_div(value: Tensor, divisor: int) -> Tensor:
    return -(-value // divisor)


def reads(axis: Axis, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each output, the first real element of its window and how many there are."""
    common = math.gcd(axis.dilation, axis.base)
    period, step = axis.base // common, axis.dilation // common
    origin = torch.arange(axis.output, device=device) * axis.stride - axis.pad
    # The first tap to meet an element; every period-th one after it does too.
    tap = -(origin // common) % period * pow(step, -1, period) % period
    tap = torch.where(origin % common == 0, tap, axis.taps).clamp(max=axis.taps)
    first = (origin + tap * axis.dilation) // axis.base
    begin = _ceil_div(-first, step).clamp(min=0)
    end = torch.minimum(_ceil_div(axis.taps - tap, period), _ceil_div(axis.input - first, step))
    return first + begin * step, (end - begin).clamp(min=0)


def along(values: Tensor, dim: int) -> Tensor:
    """Shapes a vector to broadcast along `dim`, which is negative."""
    return values.reshape(-1, *[1] * (-1 - dim))


def _choose(mask: Tensor, chosen: Element, other: Element) -> Element:
    return tuple([torch.where(mask, a, b) for a, b in zip(chosen, other, strict=True)])


def _slice(data: Element, dim: int, start: int, count: int, stride: int = 1) -> Element:
    index: Any = (
        ...,
        slice(start, start + (count - 1) * stride + 1, stride),
        *[slice(None)] * (-1 - dim),
    )
    return tuple([tensor[index] for tensor in data])


def _select(tensor: Tensor, dim: int, positions: Tensor) -> Tensor:
    """By whichever op has a deterministic gradient on the device."""
    if tensor.device.type == "cpu":
        return tensor.index_select(dim, positions)
    return tensor.movedim(dim, 0)[positions].movedim(0, dim)


def _pieces(data: Element, dim: int, most: int, step: int, combine: Combine) -> list[Element]:
    """Entry j holds, at each position, the reduction of the 2^j elements from there on."""
    pieces = [data]
    while most > _MOST_SINGLE_TAPS and 1 << len(pieces) <= most:
        last, gap = pieces[-1], step << (len(pieces) - 1)
        count = last[0].shape[dim] - gap
        pieces.append(combine(_slice(last, dim, 0, count), _slice(last, dim, gap, count)))
    return pieces


def _reduce_inside(data: Element, dim: int, axis: Axis, combine: Combine) -> Element:
    """For windows that hold neither holes nor padding: views alone."""
    pieces = _pieces(data, dim, axis.taps, axis.dilation, combine)
    total: Element = ()
    done = 0
    while done < axis.taps:
        level = min((axis.taps - done).bit_length(), len(pieces)) - 1
        start = done * axis.dilation - axis.pad
        piece = _slice(pieces[level], dim, start, axis.output, axis.stride)
        total = combine(total, piece) if total else piece
        done += 1 << level
    return total


def _reduce_ragged(data: Element, dim: int, axis: Axis, combine: Combine) -> tuple[Element, Tensor]:
    """Also says which outputs have any element. The others hold an arbitrary one."""
    common = math.gcd(axis.dilation, axis.base)
    step = axis.dilation // common
    most = min(-(-axis.taps // (axis.base // common)), -(-axis.input // step))
    first, count = reads(axis, data[0].device)
    pieces = _pieces(data, dim, most, step, combine)

    def take(piece: Element, live: Tensor, position: Tensor) -> Element:
        position = torch.where(live, position, first).clamp(0, piece[0].shape[dim] - 1)
        return tuple([_select(tensor, dim, position) for tensor in piece])

    # The first element starts the total, which spares the reducer an identity.
    total, done = take(data, count > 0, first), torch.ones_like(count)
    for level in [0] * (most - 1) if len(pieces) == 1 else reversed(range(len(pieces))):
        live = count - done >= 1 << level
        piece = take(pieces[level], live, first + done * step)
        total = _choose(along(live, dim), combine(total, piece), total)
        done = done + live * (1 << level)
    return total, along(count > 0, dim)


def reduce(data: Element, init: Element, axes: Sequence[Axis], combine: Combine) -> Element:
    """Folds each window into `init` in row-major order, so `combine` need not commute."""
    shape = result_shape(data[0].shape, axes)
    start = tuple([tensor.expand(shape) for tensor in init])
    if data[0].numel() == 0 or start[0].numel() == 0:
        # Adding an empty sum keeps the operand in the autograd graph.
        nothing = [tensor.flatten()[:0].sum(dtype=tensor.dtype) for tensor in data]
        return tuple([(a + b).contiguous() for a, b in zip(start, nothing, strict=True)])
    occupied = None
    for dim in range(-1, -1 - len(axes), -1):
        axis = axes[dim]
        last = (axis.output - 1) * axis.stride + axis.span - 1 - axis.pad
        if axis.base == 1 and axis.pad <= 0 and last < axis.input:
            data = _reduce_inside(data, dim, axis, combine)
        else:
            data, live = _reduce_ragged(data, dim, axis, combine)
            occupied = live if occupied is None else occupied & live
    result = combine(start, data)
    return result if occupied is None else _choose(occupied, result, start)


def reduce_values(
    operand: Tensor, init: Tensor, axes: Sequence[Axis], reducer: Callable[..., Tensor]
) -> Tensor:
    def combine(a: Element, b: Element) -> Element:
        return (reducer(a[0], b[0]).to(operand.dtype),)

    return reduce((operand,), (init,), axes, combine)[0]


def widen(tensor: Tensor) -> Tensor:
    """Half types as float32, in which they accumulate."""
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def shift(tensor: Tensor, dim: int, fill: int, by: int = 1) -> Tensor:
    """Moves the elements `by` places along `dim`, either way, with `fill` coming in behind."""
    if tensor.dim() == 0 or tensor.numel() == 0:
        return torch.full_like(tensor, fill)
    later_axes = tensor.dim() - 1 - dim % tensor.dim()
    return torch.constant_pad_nd(tensor, [0, 0] * later_axes + [by, -by], fill)
