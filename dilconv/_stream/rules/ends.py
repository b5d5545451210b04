"""Models that treat the first or last few samples by hand: home-made padding and pre-emphasis."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from dilconv._stream.builder import Builder, Frames, Stretch, in_order
from dilconv._stream.call import Call
from dilconv._stream.graph import FIXED_STRETCH, replaced


def stretch(call: Call) -> Stretch | None:
    """The result of a call that has no time axis, if it is a few moments of a signal."""
    x, name, shape = call.values.get("self"), call.node.name, call.node.shapes[call.index]
    if isinstance(x, Frames) and name in ("slice", "select") and x.cells.shape[x.axis] == 1:
        if call["dim"] % x.cells.dim() != x.axis:
            return None
        if name == "select":
            return Stretch(x, [call["index"]], call.refusal(FIXED_STRETCH))
        starts = call.survey.numbers(call.node, "start")
        sizes = [twin.shape[x.axis] for twin in call.survey.twins(call.node.arguments["self"])]
        for choices in set(starts), {a - b for a, b in zip(starts, sizes, strict=True)}:
            if len(choices) == 1:
                start = choices.pop()
                moments = [start + call["step"] * i for i in range(shape[x.axis])]
                return Stretch(x, moments, call.survey.stretch_refusal(call.node, len(moments)))
    if not isinstance(x, Stretch):
        return None
    axis, moments = x.of.axis, x.moments
    if len(shape) != x.of.cells.dim() or replaced(shape, axis, 1) != x.of.cells.shape:
        return None
    if name in ("reshape", "expand", "repeat"):
        return Stretch(x.of, moments * (shape[axis] // len(moments)), x.refusal)
    if name == "flip" and [dim % len(shape) for dim in call["dims"]] == [axis]:
        return Stretch(x.of, moments[::-1], x.refusal)
    return None


def _same(first: Frames, second: Frames) -> bool:
    """Whether they agree from their start on, for as long as both last."""
    places = [(x.signal, x.offset, x.border, x.axis) for x in (first, second)]
    return places[0] == places[1] and torch.equal(first.cells, second.cells)


def _padding_mode(end: Stretch, x: Frames, outward: Sequence[int]) -> str | None:
    """`outward` gives each moment's distance from the edge of `x`, starting at that edge."""
    if not _same(end.of, x) or end.of.length != x.length:
        return None
    if not any(outward):
        return "replicate"
    return "reflect" if list(outward) == list(range(1, len(outward) + 1)) else None


def _spliced(builder: Builder, head: Frames, count: int, rest: Frames) -> Frames:
    """The first `count` moments of `head`, and then `rest`."""
    length, one = rest.length.more(count), in_order([1] * rest.cells.dim())
    later = builder.constant(torch.zeros(()), one, rest.axis, rest.length)
    early = builder.padded(later, count, length, 1.0)
    start = builder.map("select", early, builder.padded(head, 0, length, 0.0), 0)
    return builder.map("add", start, builder.padded(rest, count, length, 0.0))


def join(call: Call) -> Frames:
    """A concatenation along time."""
    builder, pieces = call.builder, list(call["tensors"])
    head = pieces.pop(0) if isinstance(pieces[0], Stretch) else None
    tail = pieces.pop() if isinstance(pieces[-1], Stretch) else None
    x = y = pieces[0]
    if len(pieces) > 1 or not isinstance(x, Frames) or x.cells.shape[x.axis] > 1:
        raise call.refusal("joins signals end to end")
    before = len(head.moments) if head else 0
    length = x.length.more(before + (len(tail.moments) if tail else 0))
    first = head and _padding_mode(head, x, head.moments[::-1])
    last = tail and _padding_mode(tail, x, [-1 - moment for moment in tail.moments])
    if first and first == last:
        return builder.padded(x, before, length, first)
    if first:
        y = builder.padded(x, before, x.length.more(before), first)
    elif head:
        rates = {builder.lengths.band(each.length).rate for each in (head.of, x)}
        if head.moments != list(range(before)) or len(rates) > 1:
            raise call.refusal("puts samples in front of a signal that are not its padding")
        y = _spliced(builder, head.of, before, x)
    if tail and not last:
        raise call.refusal("puts samples after a signal that are not its padding")
    return builder.padded(y, 0, length, last) if last else y


def _number(builder: Builder, x: object) -> float | None:
    """The one value of a constant."""
    if isinstance(x, Frames) and x.border is None:
        x = builder.signals[x.signal].value
    if isinstance(x, Tensor) and bool((x == x.flatten()[0]).all()):
        return float(x.flatten()[0])
    return None


def overwrite(call: Call) -> Frames:
    """`self`, after `new` was written in place to `part`, a range of its moments."""
    builder, whole, part, new = call.builder, call.signal("self"), call["part"], call["new"]
    if isinstance(part, Stretch) and _same(part.of, whole):
        count, fill = len(part.moments), _number(builder, new)
        if fill is not None and part.moments == list(range(count)):
            rest = whole.cropped(count, whole.length.more(-count))
            return builder.padded(rest, count, whole.length, fill)
    if isinstance(part, Frames) and isinstance(new, Frames):
        start = part.offset - whole.offset
        if _same(dataclasses.replace(part, offset=whole.offset), whole):
            if (fill := _number(builder, whole)) is not None:
                return builder.padded(new, start, whole.length, fill)
            if part.length.more(start) == whole.length:
                return _spliced(builder, whole, start, new)
    raise call.refusal("overwrites a stretch of time")
