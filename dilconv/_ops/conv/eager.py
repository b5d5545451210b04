"""A layer's shortest way to its kernel, for plain CPU tensors when nothing is watching.

A tiny layer's time is all in Python frames and argument lists, so this has as few as it can.
Whatever it passes over goes through the functionals, to the same kernels.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from dilconv._ops import dispatch
from dilconv._ops.arguments import per_axis
from dilconv._ops.conv import derivatives, ops
from dilconv._ops.descriptor import parse_geometry
from dilconv._runtime.options import options

_OPERANDS = Tensor, torch.nn.Parameter, type(None)
_forward, _backward = ops.conv_forward._op, ops.conv_backward._op


class _Geometry(NamedTuple):
    text: str
    op: dispatch.Op
    arguments: tuple  # the op's, after its tensors


@functools.lru_cache(maxsize=1024)
def _parse(ndims: int, stride: Any, padding: Any, dilation: Any, groups: Any, extra: Any) -> Any:
    arguments: tuple = parse_geometry(ndims, stride, padding, dilation, groups)
    if extra is None:
        return _Geometry(ops.geometry_text(*arguments), ops.conv, arguments)
    arguments = *arguments, per_axis("output_padding", extra, ndims)
    if any(cells >= step for cells, step in zip(arguments[5], arguments[0], strict=True)):
        return None  # conv_backward cannot crop
    return _Geometry(ops.geometry_text(*arguments), ops.conv_transpose, arguments)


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
        wanted = ctx.needs_input_grad
        if weight is None or grad.numel() * weight.numel() > _TINY:
            wanted = dispatch.wanted_gradients(ctx)
        if derivatives.is_one_call(grad):
            mask = wanted[0] + 2 * wanted[1] + 4 * wanted[2]
            return _backward(grad, input, weight, None, text, mask, ctx.absent, "none", 0.0)
        return (*derivatives.pass_gradients(op, ctx, saved, wanted, grad), None, None)[:4]


# Asking the engine which gradients it wants can take longer than computing them all does, while
# the element counts of the gradient and the weight multiply to less than this.
_TINY = 1 << 18
# `Function.apply` only prepares for torch.func, which never gets here.
_apply = super(torch.autograd.Function, DilconvConv).apply  # type: ignore[misc]


def convolve(input: Any, weight: Any, bias: Any, spelling: tuple) -> Tensor | None:
    """None if the call must take the general way.

    `spelling` is the rank, stride, padding, dilation, groups and, unless None, output padding.
    """
    if (
        dispatch.is_watched()
        or type(input) is not Tensor
        or type(weight) not in _OPERANDS
        or type(bias) not in _OPERANDS
        or has_torch_function((input,))
        or not input.is_cpu
        or options._vendor_first
        or input.dim() != spelling[0] + 2
    ):
        return None
    try:
        geometry = _parse(*spelling)
    except TypeError:  # a list has no hash
        return None
    if geometry is None or weight is None:
        return None
    if dispatch.wants_gradient((input, weight, bias)):
        return _apply(torch._C._functorch.unwrap_if_dead(input), weight, bias, geometry)
    return _forward(input, weight, bias, geometry.text)
