"""Linear layers, sums and norms across the axes other than time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dilconv._stream import filters, through_torch
from dilconv._stream.builder import Builder, Frames
from dilconv._stream.call import Call, rule
from dilconv._stream.steps import Function as F


@rule("linear")
def linear(call: Call) -> Frames | None:
    x, weight, bias = call["input"], call["weight"], call["bias"]
    if not isinstance(weight, Tensor) or not isinstance(bias, Tensor | None) or weight.dim() != 2:
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    return filters.mix(call.builder, x, -1, weight.t(), bias)


@rule("matmul", "mm")
def matmul(call: Call) -> Frames | None:
    left, right = call["self"], call["mat2" if call.node.name == "mm" else "other"]
    if call.dtype.is_floating_point and isinstance(right, Tensor) and right.dim() == 2:
        return filters.mix(call.builder, left, -1, right)
    if call.dtype.is_floating_point and isinstance(left, Tensor) and left.dim() == 2:
        return filters.mix(call.builder, right, -2, left.t())
    return None


def _sum(builder: Builder, x: Frames, axes: Sequence[int], divisor: float = 1) -> Frames:
    """Keeps the axes, at size 1."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.cells.shape)]
    cells = x.cells.movedim(tuple(axes), tuple(range(-len(axes), 0))).reshape(math.prod(shape), -1)
    ones = torch.ones(cells.shape[1], 1, dtype=torch.float64)
    y = filters.mix(builder, x.viewed(cells), -1, ones / divisor)
    return y.viewed(y.cells.view(shape), x.axis)


def _count(x: Frames, axes: Sequence[int]) -> int:
    return math.prod(x.cells.shape[axis] for axis in axes)


def _centred(builder: Builder, x: Frames, axes: Sequence[int]) -> Frames:
    return builder.map(F.SUBTRACT, x, _sum(builder, x, axes, _count(x, axes)))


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
        x = builder.map(F.SQUARE, x)
    y = _sum(builder, x, axes, max(divisor, 0))
    if name in ("std", "linalg_vector_norm"):
        y = builder.map(F.SQRT, y)
    shape = list(call.shape)
    shape[call.axis] = x.cells.shape[x.axis]
    return y.viewed(y.cells.view(shape), call.axis)


@rule("layer_norm", "rms_norm")
def layer_norm(call: Call) -> Frames:
    x, builder = call["input"], call.builder
    axes = range(x.cells.dim() - len(call.values["normalized_shape"]), x.cells.dim())
    if x.axis in axes:
        raise call.refusal("normalises over time")
    if call.node.name == "layer_norm":
        x = _centred(builder, x, axes)
    eps = torch.finfo(call.dtype).eps if call["eps"] is None else call["eps"]
    variance = _sum(builder, builder.map(F.SQUARE, x), axes, _count(x, axes))
    y = builder.map(F.DIVIDE, x, builder.map(F.SQRT, builder.map(F.ADD, variance, eps)))
    for function, operand in (F.MULTIPLY, call["weight"]), (F.ADD, call["bias"]):
        y = y if operand is None else builder.map(function, y, operand)
    return y


@rule("batch_norm", "instance_norm", "group_norm")
def channel_norm(call: Call) -> Frames:
    x, builder = call["input"], call.builder
    if call["running_var"] is None or call["training"] or call["use_input_stats"]:
        if x.axis > 0 or call.node.name == "batch_norm":
            raise call.refusal("normalises over time")
        return through_torch.step(call)
    shape, eps = (-1, *[1] * (x.cells.dim() - 2)), call["eps"]

    def scale_of(variance: Tensor, weight: Tensor | None) -> Tensor:
        return ((1 if weight is None else weight) * (variance.double() + eps).rsqrt()).view(shape)

    y = builder.map(F.SUBTRACT, x, builder.derive(torch.reshape, call["running_mean"], shape))
    y = builder.map(F.MULTIPLY, y, builder.derive(scale_of, call["running_var"], call["weight"]))
    if call["bias"] is None:
        return y
    return builder.map(F.ADD, y, builder.derive(torch.reshape, call["bias"], shape))
