"""Recognises a scale and shift per channel, whichever class wrote it, and composes them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from dilconv._passes import nodes
from dilconv._passes.nodes import aten


class Step(NamedTuple):
    op: Any  # mul, div, add or sub
    operand: Any  # a number, or a node with one value per channel or one for all


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _is_per_channel(operand: Any, tensor: Tensor) -> bool:
    if not isinstance(operand, fx.Node):
        return isinstance(operand, int | float)
    values = nodes.value(operand)
    if not isinstance(values, Tensor) or values.device != tensor.device:
        return False
    channel_axis = values.dim() - tensor.dim() + 1
    return all(nodes.static(n) == 1 for axis, n in enumerate(values.shape) if axis != channel_axis)


def steps(node: fx.Node, source: fx.Node, dtype: torch.dtype) -> list[Step] | None:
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
        step.operand is not source and _is_per_channel(step.operand, after) for step in found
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
        return isinstance(values, Tensor) and nodes.static(values.numel()) != 1
    return isinstance(divisor, int | float) and abs(math.frexp(divisor)[0]) == 0.5


class Affine:
    """`scale * x + shift` for a tensor like `like`. Each is a node, or None to do nothing."""

    def __init__(self, build: nodes.Builder, like: Tensor, scale: Any, shift: Any) -> None:
        self._build, self._like = build, like
        self.scale, self.shift = (None if v is None else self.vector(v) for v in (scale, shift))

    def vector(self, operand: Any) -> fx.Node:
        """One value per channel, in the type that the kernels compute in."""
        build, like = self._build, self._like
        size, dtype = [nodes.static(like.shape[1])], accumulator(like.dtype)
        if not isinstance(operand, fx.Node):
            return build(aten.full.default, size, operand, dtype=dtype, device=like.device)
        if nodes.value(operand).dim() != 1:
            operand = build(aten.reshape.default, operand, [-1])
        if [nodes.static(nodes.value(operand).shape[0])] != size:
            spread = build(aten.expand.default, operand, size)
            operand = build(aten.clone.default, spread, memory_format=torch.contiguous_format)
        return build.cast(operand, dtype)

    def apply(self, step: Step) -> None:
        operand = self.vector(step.operand)

        def applied(current: Any, neutral: int) -> fx.Node:
            if current is None and step.op in (aten.mul, aten.add):
                return operand
            return self._build(step.op.Tensor, current or self.vector(neutral), operand)

        scales = step.op in (aten.mul, aten.div)
        if scales:
            self.scale = applied(self.scale, 1)
        if self.shift is not None or not scales:
            self.shift = applied(self.shift, 0)
