"""A convolution's short ways to its kernel, for the calls that `route.py` lets take one.

A tiny layer's time is all in Python frames and argument lists, so this has as few as it can.
Whatever it passes over goes through `dispatch.call`, to the same kernels.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dilconv._ops import bound, dispatch, route, stock
from dilconv._ops.arguments import per_axis
from dilconv._ops.conv import ops
from dilconv._ops.conv.gradients import gradients, overhang
from dilconv._ops.descriptor import parse_geometry
from dilconv._runtime.private import unwrap_if_dead


class _Geometry(NamedTuple):
    name: str  # the op's
    arguments: tuple  # the op's, after its tensors
    handle: bound.Handle | None


@functools.lru_cache(maxsize=1024)
def from_arguments(*arguments: Any) -> _Geometry:
    """From what `conv` or `conv_transpose` takes after its tensors."""
    name = "conv_transpose" if len(arguments) > 5 else "conv"
    if name == "conv_transpose" and (min(arguments[0]) < 1 or any(overhang(arguments))):
        return _Geometry(name, arguments, None)
    return _Geometry(
        name, arguments, bound.bind(bound.Step(getattr(ops, name), arguments, [0, 1, 2]))
    )


@functools.lru_cache(maxsize=1024, typed=True)
def from_attributes(
    ndims: int, stride: Any, padding: Any, dilation: Any, groups: Any, *output_padding: Any
) -> _Geometry:
    """From a layer's attributes."""
    extra = [per_axis("output_padding", cells, ndims) for cells in output_padding]
    return from_arguments(*parse_geometry(ndims, stride, padding, dilation, groups), *extra)


# Under `autograd.grad`, each leaf that the engine wants takes 30 microseconds to ask about. So a
# tiny layer computes all its gradients, and a small one those of its weight and bias together.
# The limits are on the gradient's element count times the weight's, and on the multiplications.
_TINY, _SMALL = 1 << 18, 1 << 23


def _wanted_gradients(ctx: Any, grad: Tensor) -> tuple[bool, ...]:
    needed = ctx.needs_input_grad
    if not needed[1] or torch.compiler.is_compiling():
        return dispatch.wanted_gradients(ctx)
    pairs = grad.numel() * ctx.layouts[2].numel()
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
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, geometry: Any) -> Tensor:
        output = bound.run(input, weight, bias, geometry.handle.number)
        keeps_weight, keeps_input, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(input if keeps_input else None, weight if keeps_weight else None)
        ctx.layouts = input.shape, input.stride(), weight.shape, weight.stride()
        ctx.op_name, ctx.rest, _ = geometry
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        input, weight = ctx.saved_tensors
        return gradients(ctx, _wanted_gradients(ctx, grad), grad, input, weight)


_apply = bound.apply_of(DilconvConv)


def convolve(
    input: Any, weight: Any, bias: Any, parse: Callable[..., _Geometry], given: tuple
) -> Tensor | None:
    """With the geometry `parse(*given)`. None if the call must go through the op."""
    way = route.of(input, True)
    if way is route.OP:
        return None
    try:
        name, arguments, handle = geometry = parse(*given)
    except TypeError:  # a list has no hash
        return None
    if input.dim() != len(arguments[0]) + 2:
        return None
    if way is route.STOCK and isinstance(weight, Tensor):
        return stock.call(name, (input, weight, bias), arguments)
    if handle is None or type(weight) not in route.PLAIN:
        return None
    if bias is not None and type(bias) not in route.PLAIN:
        return None
    if dispatch.wants_gradient((input, weight, bias)):
        return _apply(unwrap_if_dead(input), weight, bias, geometry)
    return bound.run(input, weight, bias, handle.number)
