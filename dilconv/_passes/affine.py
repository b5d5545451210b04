"""Recognises a scale and shift per channel, whichever class wrote it, and composes them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from dilconv._passes import nodes
from dilconv._passes.nodes import aten


class Step(NamedTuple):
    op: Any  # mul, div, add or sub
    operand: Any  # a number, or a node with one value for each channel, and perhaps each sample

    @property
    def scales(self) -> bool:
        return self.op in (aten.mul, aten.div)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def is_per_channel(operand: Any, tensor: Tensor, per_sample: bool = False) -> bool:
    if not isinstance(operand, fx.Node):
        return isinstance(operand, int | float)
    values = nodes.value(operand)
    if not isinstance(values, Tensor) or values.device != tensor.device:
        return False
    first = tensor.dim() - values.dim()
    free = (0, 1) if per_sample else (1,)
    return all(
        nodes.static(n) == 1 for axis, n in enumerate(values.shape, first) if axis not in free
    )


def steps(
    node: fx.Node, source: fx.Node, dtype: torch.dtype, *, per_sample: bool = False
) -> list[Step] | None:
    """What `node` does to `source`, on the way from one tensor of `dtype` to another.

    A half type may pass through float32. None if the node is anything but a scale and shift.
    """
    before, after = nodes.value(source), nodes.value(node)
    if not all(
        isinstance(t, Tensor) and t.dtype in (dtype, accumulator(dtype)) for t in (before, after)
    ):
        return None
    if not nodes.same_shape(before, after) or nodes.static(after.shape[1]) is None:
        return None
    if nodes.is_cast(node):
        return []
    found = _spelled(node, source)
    fits = found is not None and all(
        step.operand is not source and is_per_channel(step.operand, after, per_sample)
        for step in found
    )
    return found if fits else None


def _spelled(node: fx.Node, source: fx.Node) -> list[Step] | None:
    name, operands = nodes.name(node), node.args
    if node.kwargs or source not in operands:
        return None
    negate = Step(aten.mul, -1)
    if name == "neg":
        return [negate]
    if name == "addcmul" and operands[1] is source:
        return [Step(aten.mul, operands[2]), Step(aten.add, operands[0])]
    if len(operands) != 2:
        return None
    leads = operands[0] is source
    other = operands[1 if leads else 0]
    if name == "div" and not _may_invert(other):
        return None
    if name in ("mul", "add") or (name in ("div", "sub") and leads):
        return [Step(getattr(aten, name), other)]
    if name == "sub" or (name == "rsub" and leads):
        return [negate, Step(aten.add, other)]
    return None


def _may_invert(divisor: Any) -> bool:
    """A count over its total must come to exactly 1, which a product with 1/41 does not."""
    if isinstance(divisor, fx.Node):
        values = nodes.value(divisor)
        is_tensor = isinstance(values, Tensor)
        return is_tensor and (nodes.static(values.numel()) != 1 or _is_never_zero(divisor))
    return isinstance(divisor, int | float) and abs(math.frexp(divisor)[0]) == 0.5


_LARGEST_EPSILON = 0.01
_KEEP_SIGN = ("sqrt", "clone", "_to_copy", "convert_element_type")


def _is_never_zero(operand: Any) -> bool:
    """A small number that a model adds to a divisor is there to keep it from zero."""
    if not isinstance(operand, fx.Node):
        return operand != 0
    name = nodes.name(operand)
    if name in _KEEP_SIGN or nodes.is_view(operand) or (name == "pow" and operand.args[1] == 0.5):
        return _is_never_zero(operand.args[0])
    least = operand.args[1] if len(operand.args) > 1 else None
    is_small = isinstance(least, float) and 0 < least <= _LARGEST_EPSILON
    return is_small and name in ("add", "clamp", "clamp_min")


def _is_finite(operand: Any, depth: int = 12) -> bool:
    """If the graph's inputs are, and nothing overflows."""
    if not isinstance(operand, fx.Node):
        return not isinstance(operand, float) or math.isfinite(operand)
    name = nodes.name(operand)
    divides = name in ("div", "reciprocal", "rsqrt", "log")
    if name == "pow" and not (isinstance(operand.args[1], int | float) and operand.args[1] >= 0):
        divides = True
    if depth == 0 or (divides and not _is_never_zero(operand.args[name == "div"])):
        return False
    return all(_is_finite(source, depth - 1) for source in operand.args)


def distributes(step: Step) -> bool:
    """Whether the step may be applied to each term of a sum: two infinities could cancel."""
    if step.op is aten.div:
        return _is_never_zero(step.operand)
    return not step.scales or _is_finite(step.operand)


class Vectors:
    """Builds the operands that the kernels take for a tensor like the node `like`."""

    def __init__(self, build: nodes.Builder, like: fx.Node, operands: Sequence[Any] = ()) -> None:
        """They have a row for each sample if any of `operands` has."""
        self._build, self._like = build, nodes.value(like)
        self._shape = [nodes.static(self._like.shape[1])]
        if not all(is_per_channel(operand, self._like) for operand in operands):
            self._shape.insert(0, build.size(like, 0))

    def __call__(self, operand: Any) -> fx.Node:
        build, like, dtype = self._build, self._like, accumulator(self._like.dtype)
        if not isinstance(operand, fx.Node):
            return build(aten.full.default, self._shape, operand, dtype=dtype, device=like.device)
        if len(self._shape) == 2 and not is_per_channel(operand, like):
            operand = build(aten.reshape.default, operand, [self._shape[0], -1])
        elif nodes.value(operand).dim() != 1:
            operand = build(aten.reshape.default, operand, [-1])
        if list(map(nodes.static, nodes.value(operand).shape)) != list(
            map(nodes.static, self._shape)
        ):
            spread = build(aten.expand.default, operand, self._shape)
            operand = build(aten.clone.default, spread, memory_format=torch.contiguous_format)
        return build.cast(operand, dtype)

    def applied(self, step: Step, current: fx.Node | None) -> fx.Node:
        """None stands for 1 before a product, and for 0 before a sum."""
        if current is None and step.op in (aten.mul, aten.add):
            return self(step.operand)
        return self._build(step.op.Tensor, current or self(int(step.scales)), self(step.operand))
