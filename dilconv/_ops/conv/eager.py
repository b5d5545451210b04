"""A convolution's shortest way to its kernel, for plain CPU tensors when nothing is watching.

A tiny layer's time is all in Python frames and argument lists, so this has as few as it can.
Whatever it passes over goes through `dispatch.call`, to the same kernels.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dilconv._ops import dispatch
from dilconv._ops.arguments import SIZE_LIMIT, per_axis
from dilconv._ops.conv import derivatives, ops
from dilconv._ops.descriptor import parse_geometry

_OPERANDS = Tensor, torch.nn.Parameter, type(None)
_forward, _backward = ops.conv_forward._op, ops.conv_backward._op


class _Geometry(NamedTuple):
    text: str
    op: dispatch.Op
    arguments: tuple  # the op's, after its tensors


@functools.lru_cache(maxsize=1024)
def from_arguments(*arguments: Any) -> _Geometry | None:
    """From what `conv` or `conv_transpose` takes after its tensors."""
    stride, padding, dilation, groups, _, *transposed = arguments
    if transposed and any(extra >= s for extra, s in zip(transposed[0], stride, strict=True)):
        return None  # conv_backward cannot crop
    if max(map(abs, (*stride, *padding, *dilation, groups, *sum(transposed, ())))) >= SIZE_LIMIT:
        return None  # it might not fit the text's 64 bits
    op = ops.conv_transpose if transposed else ops.conv
    return _Geometry(ops.geometry_text(*arguments), op, arguments)


@functools.lru_cache(maxsize=1024, typed=True)
def from_attributes(
    ndims: int, stride: Any, padding: Any, dilation: Any, groups: Any, *output_padding: Any
) -> _Geometry | None:
    """From a layer's attributes."""
    extra = [per_axis("output_padding", cells, ndims) for cells in output_padding]
    return from_arguments(*parse_geometry(ndims, stride, padding, dilation, groups), *extra)


# Under `autograd.grad`, each leaf that the engine wants takes 30 microseconds to ask about. So a
# tiny layer computes all its gradients, and a small one those of its weight and bias together.
# The limits are on the gradient's element count times the weight's, and on the multiplications.
_TINY, _SMALL = 1 << 18, 1 << 23


def _wanted_gradients(ctx: Any, grad: Tensor, weight: Tensor | None) -> Sequence[bool]:
    needed = ctx.needs_input_grad
    if not needed[1] or torch.compiler.is_compiling():
        return dispatch.wanted_gradients(ctx)
    pairs = grad.numel() * math.prod(ctx.absent[: grad.dim()] if weight is None else weight.shape)
    if pairs <= _TINY:
        return needed
    if pairs > _SMALL * grad.shape[1]:
        return dispatch.wanted_gradients(ctx)
    nodes = ctx.next_functions
    # The engine wants at least one gradient.
    if not needed[0] or not dispatch.is_awaited(nodes[0][0]):
        return False, *needed[1:]
    if dispatch.is_awaited(nodes[1][0]):
        return needed
    return True, False, needed[2] and dispatch.is_awaited(nodes[2][0]), False


class DilconvConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, geometry: _Geometry) -> Tensor:
        keeps_weight, keeps_input, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(input if keeps_input else None, weight if keeps_weight else None)
        ctx.geometry = geometry
        ctx.absent = derivatives.absent_layout(input, weight, keeps_input, keeps_weight)
        return _forward(input, weight, bias, geometry.text)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        input, weight = saved = ctx.saved_tensors
        text, op, ctx.rest = ctx.geometry
        wanted = _wanted_gradients(ctx, grad, weight)
        if dispatch.is_one_call(grad):
            mask = wanted[0] + 2 * wanted[1] + 4 * wanted[2]
            return _backward(grad, input, weight, None, text, mask, ctx.absent, "none", 0.0)
        return (*derivatives.pass_gradients(op, ctx, saved, wanted, grad), None, None)[:4]


_apply = dispatch.plain_apply(DilconvConv)


def convolve(
    input: Any, weight: Any, bias: Any, parse: Callable[..., _Geometry | None], given: tuple
) -> Tensor | None:
    """With the geometry `parse(*given)`. None if the call must take the general way."""
    if not dispatch.is_plain(input) or type(weight) not in _OPERANDS or type(bias) not in _OPERANDS:
        return None
    try:
        geometry = parse(*given)
    except TypeError:  # a list has no hash
        return None
    if geometry is None or weight is None or input.dim() != len(geometry.arguments[0]) + 2:
        return None
    if dispatch.wants_gradient((input, weight, bias)):
        return _apply(torch._C._functorch.unwrap_if_dead(input), weight, bias, geometry)
    return _forward(input, weight, bias, geometry.text)
