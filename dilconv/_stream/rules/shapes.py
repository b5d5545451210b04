"""Ops that move elements and compute nothing, and those that make a time axis of their own."""

import math

import torch
from torch import Tensor

from dilconv._stream.builder import TAP, Frames, in_order, shape_of
from dilconv._stream.call import Call, rule
from dilconv._stream.graph import replaced
from dilconv._stream.rules import ends, sequences
from dilconv._stream.steps import Kind, Step

_LONGEST_PATTERN = 64  # moments
_FEWEST_REPEATS = 8  # of a pattern in the longest traced run, to be taken for a rule


def _ramp(call: Call, start: float, slope: float) -> Frames:
    step = Step(Kind.RAMP, call.length(), [], details=(float(start), float(slope)))
    x = call.builder.add(step, in_order([1] * len(call.shape)), call.axis)
    return x.viewed(x.cells.expand(call.shape))


@rule("arange")
def arange(call: Call) -> Frames:
    return _ramp(call, call["start"] or 0, call["step"] or 1)


def _repeated(call: Call, pattern: Tensor) -> Frames:
    """`pattern` has its moments first."""
    builder, length, names = call.builder, call.length(), in_order(pattern.shape)
    rows = builder.lengths.over(length.more(len(pattern) - 1), len(pattern))
    whole = builder.constant(pattern, names, 0, rows)
    return builder.gather([builder.source(whole)], rows, names, call.axis).cropped(0, length)


@rule("constant")
def constant(call: Call) -> Frames:
    """A tensor that the model made to the input's length, without reading the input."""
    value = call.values["value"]
    first = value.narrow(call.axis, 0, 1)
    if bool((value == first).all()):
        return call.builder.constant(first, in_order(call.shape), call.axis, call.length())
    moments = value.unsqueeze(0).transpose(0, call.axis + 1)
    for period in range(2, min(len(moments) // _FEWEST_REPEATS, _LONGEST_PATTERN) + 1):
        if torch.equal(moments[period:], moments[:-period]):
            return _repeated(call, moments[:period])
    value = value.double().movedim(call.axis, -1)
    start, second = value.flatten()[:2].tolist()
    line = start + (second - start) * torch.arange(value.shape[-1], dtype=torch.float64)
    if not bool((value.to(call.dtype) == line.to(call.dtype)).all()):
        raise call.refusal("has a value for each moment, and no rule gives the next one")
    return _ramp(call, start, second - start)


@rule("complex")
def complex_output(call: Call) -> Frames:
    """It marks the pairs that stand for one."""
    return call["self"]


@rule("permute", "transpose", "t")
def permute(call: Call) -> Frames:
    x = call["self"]
    return x.viewed(call.node.op(**{**call.values, "self": x.cells}), call.axis)


@rule("expand", "repeat")
def expand(call: Call) -> Frames:
    x, shape = call["self"], call.shape
    if not isinstance(x, Frames):
        own = (1,) * (len(shape) - len(shape_of(x))) + tuple(shape_of(x))
        if own[call.axis] > 1:
            raise call.refusal("repeats a pattern along time")
        x = call.builder.constant(x, in_order(own), call.axis, call.length())
    x = x.with_rank(len(shape))
    shape = replaced(shape, x.axis, x.cells.shape[x.axis])
    return x.viewed(
        x.cells.repeat([to // size for to, size in zip(shape, x.cells.shape, strict=True)])
    )


@rule("reshape")
def reshape(call: Call) -> Frames:
    """Time may take in the axes after it, as in a pixel shuffle, or give some up to them."""
    x, builder, shape = call["self"], call.builder, call.shape
    outer = math.prod(x.cells.shape[: x.axis + 1])
    cells = x.cells.reshape(outer, -1)
    inner, new_inner = cells.shape[1], math.prod(shape[call.axis + 1 :])
    folded, rest = divmod(outer, math.prod(shape[: call.axis]))
    if rest or max(inner, new_inner) % min(inner, new_inner):
        raise call.refusal("deals the signal out over other axes by its length")
    shape = replaced(shape, call.axis, folded)
    if inner == new_inner:
        return x.viewed(cells.reshape(shape), call.axis)
    if inner > new_inner:
        names = cells.reshape(outer, -1, new_inner).transpose(0, 1).reshape(-1, *shape)
        return builder.gather([builder.source(x)], x.length, names, call.axis)
    count = new_inner // inner
    names = (cells[:, None] + TAP * torch.arange(count)[:, None]).reshape(1, *shape)
    rows = builder.lengths.over(x.length, count)
    if builder.lengths.times(rows, count) != x.length:
        builder.joins.setdefault((builder.lengths.times(rows, count), x.length), builder.layer)
    return builder.gather([builder.source(x, range(count), count)], rows, names, call.axis)


@rule("slice")
def slice_(call: Call) -> Frames:
    x, axis, builder = call["self"], call["dim"], call.builder
    if axis != x.axis:
        places = call["start"] + call["step"] * torch.arange(call.shape[axis])
        return x.viewed(x.cells.index_select(axis, places))
    x, start, step = call.signal("self"), call["start"], call["step"]
    length = call.length(builder.lengths.windows(x.length, start + 1, step))
    if step == 1:
        return x.cropped(start, length)
    return builder.gather([builder.source(x, [start], step)], length, x.cells[None], axis)


@rule("select", "flip", "roll", "index_select")
def pick(call: Call) -> Frames | None:
    x = call["self"]
    name = "dims" if call.node.name in ("flip", "roll") else "dim"
    if isinstance(x, Tensor) and call.node.name == "index_select":
        axis = call["dim"] % x.dim()
        y = sequences.look_up(call, x.movedim(axis, 0), call["index"])
        return y and y.viewed(y.cells.movedim(0, axis), axis)
    if not isinstance(x, Frames) or not isinstance(call["index"], int | Tensor | None):
        return None
    axes = call[name] if name == "dims" else [call[name]]
    if not axes or x.axis in [axis % x.cells.dim() for axis in axes]:
        raise call.refusal("reorders time")
    return x.viewed(
        call.node.op(**{k: x.cells if k == "self" else call[k] for k in call.values}), call.axis
    )


@rule("unfold")
def unfold(call: Call) -> Frames:
    x, size, step, builder = call["self"], call["size"], call["step"], call.builder
    if call["dimension"] % x.cells.dim() != x.axis:
        return x.viewed(x.cells.unfold(call["dimension"], size, step))
    names = call.signal("self").cells[None, ..., None] + TAP * torch.arange(size)
    rows = builder.lengths.windows(x.length, size, step)
    return builder.gather([builder.source(x, range(size), step)], rows, names, x.axis)


@rule("pad")
def pad(call: Call) -> Frames:
    x, axis, fill = call["self"], call["dim"], call["fill"]
    if not call.survey.is_fixed(call.node, "before"):
        raise call.refusal("puts a number of cells before the start that depends on the length")
    if axis != x.axis:
        after = call.shape[axis] - x.cells.shape[axis] - call["before"]
        return call.builder.padded_across(x, axis, call["before"], after, fill)
    if fill == "circular":
        raise call.refusal("is circular, so the start needs the end")
    return call.builder.padded(call.signal("self"), call["before"], call.length(x.length), fill)


@rule("cat", "stack")
def cat(call: Call) -> Frames:
    axis = call["dim"] % len(call.shape)
    if axis == call.axis:
        return ends.join(call)
    join = torch.cat if call.node.name == "cat" else torch.stack
    return call.builder.combined(call["tensors"], call.axis, lambda names: join(names, axis))


@rule("assignment")
def assignment(call: Call) -> Frames:
    """`whole`, after `new` was written in place to a view of it."""
    whole, part, new = call["self"], call["part"], call["new"]
    places = whole.cells.flatten().tolist()
    if not isinstance(part, Frames) or (part.signal, part.offset, part.length) != (
        whole.signal,
        whole.offset,
        whole.length,
    ):
        return ends.overwrite(call)
    if len(set(places)) < len(places):
        raise call.refusal("writes to elements that share their memory")
    position = {place: i for i, place in enumerate(places)}
    written = torch.tensor([position[place] for place in part.cells.flatten().tolist()])

    def overwrite(names: list[Tensor]) -> Tensor:
        return names[0].flatten().index_put((written,), names[1].flatten()).view(whole.cells.shape)

    return call.builder.combined([whole, new], call.axis, overwrite)
