"""Ops that only move elements: views, joins, padding and look-ups."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from dilconv._engine import steps
from dilconv._engine.rules.arithmetic import as_dtype
from dilconv._engine.rules.table import Type, known, require_floats, rule
from dilconv._engine.steps import Size, Value, concatenate, narrow, permute, require, reshape


@rule("alias", "detach", "clone", "lift_fresh_copy", "lift_fresh", "contiguous")
def _identity(self: Value, **_: Any) -> Value:
    return self


@rule("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")
def _reshape(self: Value, result: Type, dtype: Any = None, **_: Any) -> Value:
    require(dtype is None, "it reinterprets bytes")
    return reshape(self, result.shape)


@rule("expand")
def _expand(self: Value, result: Type, **_: Any) -> Value:
    return steps.expand(self, result.shape)


@rule("permute")
def _permute(self: Value, dims: list[int], **_: Any) -> Value:
    return permute(self, dims)


@rule("transpose", "t")
def _transpose(self: Value, dim0: int = 0, dim1: int = -1, **_: Any) -> Value:
    axes = list(range(self.rank))
    if axes:
        axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return permute(self, axes)


def _position(index: Size, size: Size) -> Size:
    """Where Python's slices would start."""
    index = index or 0
    is_negative = index < 0 if isinstance(index, int) else index.is_negative
    if is_negative is None:  # min(max(index, -1), 0) is -1 just for a negative index
        return sympy.Min(sympy.Max(index - size * sympy.Min(sympy.Max(index, -1), 0), 0), size)
    found = sympy.Max(index + size, 0) if is_negative else sympy.Min(index, size)
    return int(found) if found.is_Integer else found


@rule("slice")
def _slice(self: Value, dim: int, start: Size, step: int, result: Type, **_: Any) -> Value:
    return narrow(self, dim, _position(start, self.shape[dim]), result.shape[dim], *known([step]))


@rule("select")
def _select(self: Value, dim: int, index: Size, result: Type) -> Value:
    return reshape(narrow(self, dim, _position(index, self.shape[dim]), 1), result.shape)


@rule("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def _split(self: Value, dim: int, result: list[Type], **_: Any) -> list[Value]:
    lengths = [part.shape[dim] for part in result]
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(self, dim, *part) for part in zip(starts, lengths, strict=False)]


@rule("unbind")
def _unbind(self: Value, dim: int, result: list[Type]) -> list[Value]:
    return [_select(self, dim, index, part) for index, part in enumerate(result)]


@rule("flip")
def _flip(self: Value, dims: list[int], **_: Any) -> Value:
    for axis in dims if self.rank else ():
        self = narrow(self, axis, self.shape[axis] - 1, self.shape[axis], -1)
    return self


@rule("roll")
def _roll(self: Value, shifts: list[Size], dims: list[int], **_: Any) -> Value:
    require(dims and 0 not in self.shape, "it rolls a flattened tensor")
    for shift, axis in zip(shifts, dims, strict=True):
        size = self.shape[axis]
        cut = -shift % size
        self = concatenate([narrow(self, axis, cut, size - cut), narrow(self, axis, 0, cut)], axis)
    return self


@rule("unfold")
def _unfold(self: Value, dimension: int, size: int, step: int, result: Type) -> Value:
    require(self.rank, "it unfolds a number")
    return Value(
        "unfold", result.shape, self.dtype, [self], known([dimension % self.rank, size, step])
    )


@rule("repeat")
def _repeat(self: Value, repeats: list[Size], result: Type) -> Value:
    shape = [1] * (len(repeats) - self.rank) + list(self.shape)
    pairs = [(n, size) if n != 1 else (size,) for n, size in zip(repeats, shape, strict=True)]
    spaced = reshape(self, [size for pair in pairs for size in (1, pair[-1])[-len(pair) :]])
    return reshape(steps.expand(spaced, sum(pairs, ())), result.shape)


def _rearranged(x: Value, parts: Sequence[Size], axes: Sequence[int], result: Type) -> Value:
    """The last three axes are cut into `parts`, which `axes` reorders."""
    leading = x.rank - 3
    split = reshape(x, [*x.shape[:leading], *parts])
    return reshape(permute(split, [*range(leading), *(leading + a for a in axes)]), result.shape)


@rule("pixel_shuffle")
def _pixel_shuffle(self: Value, upscale_factor: int, result: Type) -> Value:
    parts = result.shape[-3], upscale_factor, upscale_factor, *self.shape[-2:]
    return _rearranged(self, parts, (0, 3, 1, 4, 2), result)


@rule("pixel_unshuffle")
def _pixel_unshuffle(self: Value, downscale_factor: int, result: Type) -> Value:
    parts = self.shape[-3], result.shape[-2], downscale_factor, result.shape[-1], downscale_factor
    return _rearranged(self, parts, (0, 2, 4, 1, 3), result)


@rule("channel_shuffle")
def _channel_shuffle(self: Value, groups: int, result: Type) -> Value:
    split = reshape(self, [self.shape[0], groups, self.shape[1] // groups, *self.shape[2:]])
    return reshape(_transpose(split, 1, 2), result.shape)


def _promoted(x: Value, result: Type) -> Value:
    return x if result.dtype == torch.bool else steps.convert(x, result.dtype)


@rule("cat")
def _cat(tensors: list[Value], dim: int, result: Type) -> Value:
    return concatenate([_promoted(x, result) for x in tensors if x.rank == len(result.shape)], dim)


@rule("stack")
def _stack(tensors: list[Value], dim: int, result: Type) -> Value:
    return _cat([reshape(x, steps.with_size(result.shape, dim, 1)) for x in tensors], dim, result)


@rule("slice_scatter", "select_scatter")
def _scatter(self: Value, src: Value, dim: int, result: Type, **given: Any) -> Value:
    require(given.get("step", 1) == 1, "it writes to a slice with a step")
    length = 1 if "index" in given else src.shape[dim]
    start = _position(given.get("index", given.get("start")), self.shape[dim])
    src = reshape(as_dtype(src, result.dtype), steps.with_size(self.shape, dim, length))
    after = narrow(self, dim, start + length, self.shape[dim] - start - length)
    return concatenate([narrow(self, dim, 0, start), src, after], dim)


Border = Callable[[Value, int, Size, bool], Value]  # of a tensor, on an axis: so many cells, last?


def _padded(x: Value, pads: Sequence[Size], border: Border, may_crop: bool = False) -> Value:
    for number, pair in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        axis = x.rank - 1 - number
        lo, hi = (max(n, 0) if isinstance(n, int) else sympy.Max(n, 0) for n in pair)
        require(may_crop or not any(isinstance(n, int) and n < 0 for n in pair), "it crops")
        kept = narrow(x, axis, lo - pair[0], x.shape[axis] + pair[0] - lo + pair[1] - hi)
        x = concatenate([border(x, axis, lo, False), kept, border(x, axis, hi, True)], axis)
    return x


@rule("constant_pad_nd")
def _constant_pad(self: Value, pad: list[Size], value: Any, result: Type) -> Value:
    def border(x: Value, axis: int, cells: Size, _: bool) -> Value:
        return steps.filled(value, steps.with_size(x.shape, axis, cells), result.dtype)

    return _padded(self, pad, border, may_crop=True)


@rule(*(f"reflection_pad{rank}d" for rank in (1, 2, 3)))
def _reflection_pad(self: Value, padding: list[Size], **_: Any) -> Value:
    def border(x: Value, axis: int, cells: Size, is_last: bool) -> Value:
        return narrow(x, axis, x.shape[axis] - 2 if is_last else cells, cells, -1)

    return _padded(self, padding, border)


@rule(*(f"replication_pad{rank}d" for rank in (1, 2, 3)))
def _replication_pad(self: Value, padding: list[Size], **_: Any) -> Value:
    def border(x: Value, axis: int, cells: Size, is_last: bool) -> Value:
        end = narrow(x, axis, x.shape[axis] - 1 if is_last else 0, 1)
        return steps.expand(end, steps.with_size(x.shape, axis, cells))

    return _padded(self, padding, border)


@rule("embedding")
def _embedding(weight: Value, indices: Value, *, wraps: bool = False, **_: Any) -> Value:
    require_floats(weight)
    shape, indices = (*indices.shape, *weight.shape[1:]), steps.convert(indices, torch.int64)
    return Value("lookup", shape, weight.dtype, [weight, indices], [int(wraps)])


@rule("index")
def _index(self: Value, indices: list[Value | None], **_: Any) -> Value:
    """With one tensor of integers, which count from the end if they are negative."""
    *earlier, index = indices
    is_plain = index and index.dtype in (torch.int32, torch.int64) and not any(earlier)
    require(is_plain, "it indexes by a mask, or along several axes")
    assert index is not None
    axis = len(earlier)
    table = permute(self, [axis, *range(axis), *range(axis + 1, self.rank)])
    rows = _embedding(table, index, wraps=True)
    last = index.rank + axis
    return permute(rows, [*range(index.rank, last), *range(index.rank), *range(last, rows.rank)])


@rule("index_select")
def _index_select(self: Value, dim: int, index: Value, **_: Any) -> Value:
    require(self.rank and index.rank == 1, "it indexes with a number")
    return _transpose(_embedding(_transpose(self, 0, dim), index), 0, dim)
