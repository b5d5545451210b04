"""Linear layers and other products, across the axes other than time."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from dilconv._stream import filters
from dilconv._stream.builder import Frames, Value, shape_of
from dilconv._stream.call import Call, rule
from dilconv._stream.rules.channels import summed
from dilconv._stream.steps import LIMITS

# A name for each axis. Axes that broadcast are numbered from the end.
Labels = Sequence[Hashable]


def _arranged(x: Tensor, labels: Labels, wanted: Labels) -> Tensor:
    """With its axes in the wanted order, and one of size 1 for each label that it lacks."""
    present = [labels.index(label) for label in wanted if label in labels]
    return x.permute(present)[tuple(slice(None) if label in labels else None for label in wanted)]


def _contract(
    call: Call, operands: Sequence[tuple[Value, Labels]], result: Labels
) -> Frames | None:
    """The product of two values, summed over the labels that the result lacks."""
    (x, own), (y, other) = sorted(operands, key=lambda each: not isinstance(each[0], Frames))
    assert isinstance(x, Frames)
    builder, time = call.builder, own[x.axis]
    if not call.dtype.is_floating_point or any(len({*n}) < len(n) for n in (own, other)):
        return None
    if time != result[call.axis] or (isinstance(y, Frames) and other[y.axis] != time):
        return None
    sums = [label for label in dict.fromkeys([*own, *other]) if label not in result]
    order = [*result, *sums]
    cells = _arranged(x.cells, own, order)
    if isinstance(y, Tensor) and all(
        x.cells.shape[own.index(n)] == y.shape[other.index(n)] if n in own and n in other else False
        for n in sums
    ):
        weight = _arranged(y, other, order)
        shape = torch.broadcast_shapes(cells.shape, weight.shape)[: len(result)]
        # Result axes are places where only the signal has them, columns where only the weight does,
        # and groups where both do.
        kinds = [(weight.shape[i] > 1) * (1 + (cells.shape[i] == 1)) for i in range(len(result))]
        axes = sorted(range(len(result)), key=kinds.__getitem__)
        places, groups, columns = (
            math.prod(n for n, kind in zip(shape, kinds, strict=True) if kind == k)
            for k in range(3)
        )
        axes_then_sums = *axes, *range(len(result), len(order))
        flat = x.viewed(cells.permute(axes_then_sums).reshape(places, -1))
        weight = weight.permute(axes_then_sums).reshape(1, groups, columns, -1).mT
        z = filters.convolve(builder, flat, [{0: weight}], None, x.length)
        cells = z.cells.view([shape[axis] for axis in axes]).movedim(tuple(range(len(axes))), axes)
        return z.viewed(cells, call.axis)
    if isinstance(y, Frames):
        y = y.viewed(_arranged(y.cells, other, order), call.axis)
    else:
        y = builder.derive(_arranged, y, other, order)
    if math.prod(torch.broadcast_shapes(cells.shape, shape_of(y))) > LIMITS["values"] >> 4:
        return None
    z = builder.map("multiply", x.viewed(cells, call.axis), y)
    z = summed(builder, z, range(len(result), len(order))) if sums else z
    return z.viewed(z.cells.reshape(z.cells.shape[: len(result)]))


@rule("linear")
def linear(call: Call) -> Frames | None:
    x, weight, bias = call["input"], call["weight"], call["bias"]
    if len(shape_of(weight)) != 2 or not isinstance(x, Frames):
        return None
    if isinstance(weight, Tensor) and (
        bias is None or (isinstance(bias, Tensor) and bias.shape == weight.shape[:1])
    ):
        return filters.mix(call.builder, x, -1, weight.t(), bias)
    batch = list(range(x.cells.dim() - 1))
    y = _contract(call, [(x, [*batch, "in"]), (weight, ["out", "in"])], [*batch, "out"])
    return y if y is None or bias is None else call.builder.map("add", y, bias)


@rule("matmul", "mm", "bmm")
def matmul(call: Call) -> Frames | None:
    left, right = call["self"], call["other" if call.node.name == "matmul" else "mat2"]
    ranks = len(shape_of(left)), len(shape_of(right))
    own = [*range(2 - ranks[0], 0), "row", "depth"][-ranks[0] :]
    other = [*range(2 - ranks[1], 0), "depth", *["column"] * (ranks[1] > 1)]
    result = [*range(2 - max(ranks), 0), *(n for n in ("row", "column") if n in [*own, *other])]
    return _contract(call, [(left, own), (right, other)], result)


def _labels(term: str, rank: int) -> list[Hashable]:
    head, _, tail = term.partition("...")
    return [*head, *range(len(head) + len(tail) - rank, 0), *tail]


@rule("einsum")
def einsum(call: Call) -> Frames | None:
    terms, arrow, result = call["equation"].replace(" ", "").partition("->")
    if not arrow or len(call["tensors"]) != 2:
        return None
    pairs = zip(call["tensors"], terms.split(","), strict=True)
    operands = [(x, _labels(term, len(shape_of(x)))) for x, term in pairs]
    return _contract(call, operands, _labels(result, len(call.shape)))
