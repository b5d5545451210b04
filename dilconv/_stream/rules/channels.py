"""Sums, extremes and norms across the axes other than time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dilconv._stream import filters
from dilconv._stream.builder import Builder, Frames, in_order
from dilconv._stream.call import Call, rule
from dilconv._stream.steps import EXTREMES, Kind, Step

_OVER_TIME = "normalises over time. A norm over channels, or with stored statistics, would stream"


def _last(cells: Tensor, axes: Sequence[int]) -> Tensor:
    return cells.movedim(tuple(axes), tuple(range(-len(axes), 0)))


def summed(builder: Builder, x: Frames, axes: Sequence[int], divisor: float = 1) -> Frames:
    """Keeps the axes, at size 1."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.cells.shape)]
    cells = _last(x.cells, axes).reshape(math.prod(shape), -1)
    ones = torch.ones(cells.shape[1], 1, dtype=torch.float64)
    y = filters.mix(builder, x.viewed(cells), -1, ones / divisor)
    return y.viewed(y.cells.view(shape), x.axis)


def _count(x: Frames, axes: Sequence[int]) -> int:
    return math.prod(x.cells.shape[axis] for axis in axes)


def _centred(builder: Builder, x: Frames, axes: Sequence[int]) -> Frames:
    return builder.map("subtract", x, summed(builder, x, axes, _count(x, axes)))


@rule("sum", "mean", "var", "std", "linalg_vector_norm")
def reduce(call: Call) -> Frames | None:
    x, builder, name = call["self"], call.builder, call.node.name
    axes = sorted({axis % x.cells.dim() for axis in call["dim"] or ()})
    if not axes or not call.dtype.is_floating_point or call["ord"] not in (None, 2):
        return None
    divisor: float = 1 if name in ("sum", "linalg_vector_norm") else _count(x, axes)
    if name in ("var", "std"):
        x = _centred(builder, x, axes)
        divisor -= 1 if call["correction"] is None else call["correction"]
    if name not in ("sum", "mean"):
        x = builder.map("square", x)
    y = summed(builder, x, axes, max(divisor, 0))
    if name in ("std", "linalg_vector_norm"):
        y = builder.map("sqrt", y)
    return _as_result(call, y)


def _as_result(call: Call, y: Frames) -> Frames:
    """Drops the axes of size 1 that the call does."""
    shape = list(call.shape)
    shape[call.axis] = y.cells.shape[y.axis]
    return y.viewed(y.cells.reshape(shape), call.axis)


def extreme_of(builder: Builder, x: Frames, axes: Sequence[int], kind: str) -> Frames:
    """Keeps the axes, at size 1."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.cells.shape)]
    source, operand = builder.dense(x.viewed(_last(x.cells, axes)))
    step = Step(Kind.EXTREME, x.length, [source])
    step.details = EXTREMES.index(kind), _count(x, axes), operand
    return builder.add(step, in_order(shape), x.axis)


@rule("amax", "amin", "max", "min", "argmax", "argmin")
def extreme(call: Call) -> Frames | None:
    x, dim, name = call["self"], call["dim"], call.node.name
    if dim is None or dim == []:
        return None
    axes = sorted({axis % x.cells.dim() for axis in ([dim] if isinstance(dim, int) else dim)})
    kind = "arg" * (name.startswith("arg") or call.index > 0) + name[-3:]
    return _as_result(call, extreme_of(call.builder, x, axes, kind))


@rule("_softmax", "_log_softmax")
def softmax(call: Call) -> Frames | None:
    x, builder = call["self"], call.builder
    axes = [call["dim"] % x.cells.dim()]
    if axes == [x.axis]:
        return None
    shifted = builder.map("subtract", x, extreme_of(builder, x, axes, "max"))
    grown = builder.map("exp", shifted)
    total = summed(builder, grown, axes)
    if call.node.name == "_log_softmax":
        return builder.map("subtract", shifted, builder.map("log", total))
    return builder.map("divide", grown, total)


@rule("layer_norm", "rms_norm")
def layer_norm(call: Call) -> Frames:
    x = call["input"]
    axes = range(x.cells.dim() - len(call.values["normalized_shape"]), x.cells.dim())
    if x.axis in axes:
        raise call.refusal(_OVER_TIME)
    return _affine(call, _normalised(call, x, axes), call.values["normalized_shape"])


def _normalised(call: Call, x: Frames, axes: Sequence[int]) -> Frames:
    builder = call.builder
    if call.node.name != "rms_norm":
        x = _centred(builder, x, axes)
    eps = torch.finfo(call.dtype).eps if call["eps"] is None else call["eps"]
    variance = summed(builder, builder.map("square", x), axes, _count(x, axes))
    return builder.map("divide", x, builder.map("sqrt", builder.map("add", variance, eps)))


def _affine(call: Call, y: Frames, shape: Sequence[int]) -> Frames:
    builder = call.builder
    for function, operand in ("multiply", call["weight"]), ("add", call["bias"]):
        if isinstance(operand, Frames):
            raise call.refusal(_OVER_TIME)
        if operand is not None:
            y = builder.map(function, y, builder.derive(torch.reshape, operand, tuple(shape)))
    return y


@rule("batch_norm", "instance_norm", "group_norm")
def channel_norm(call: Call) -> Frames:
    x, builder = call["input"], call.builder
    shape, eps = (-1, *[1] * (x.cells.dim() - 2)), call["eps"]
    if call["running_var"] is None or call["training"] or call["use_input_stats"]:
        if x.axis > 0 or call.node.name == "batch_norm":
            raise call.refusal(_OVER_TIME)
        groups = x.cells.reshape(len(x.cells), call["num_groups"] or x.cells.shape[1], -1)
        y = _normalised(call, x.viewed(groups), [2])
        return _affine(call, y.viewed(y.cells.reshape(x.cells.shape)), shape)

    def scale_of(variance: Tensor, weight: Tensor | None) -> Tensor:
        return ((1 if weight is None else weight) * (variance.double() + eps).rsqrt()).view(shape)

    y = builder.map("subtract", x, builder.derive(torch.reshape, call["running_mean"], shape))
    y = builder.map("multiply", y, builder.derive(scale_of, call["running_var"], call["weight"]))
    if call["bias"] is None:
        return y
    return builder.map("add", y, builder.derive(torch.reshape, call["bias"], shape))
