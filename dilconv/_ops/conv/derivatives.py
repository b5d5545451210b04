"""Gradients and tangents of the convolution ops.

The three passes are bilinear and each one's derivatives are the other two, so these rules give
every order.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dilconv._ops import dispatch
from dilconv._ops.conv import activations, ops
from dilconv._ops.dispatch import call
from dilconv._ops.layout import dim_order, per_channel

Tensors = Sequence[Any]  # each a Tensor or None
_INPUT, _WEIGHT, _OUTPUT = range(3)
# What each op's first two arguments and its result are to a forward convolution.
_ROLES = {
    ops.conv: (_INPUT, _WEIGHT, _OUTPUT),
    ops.conv_transpose: (_OUTPUT, _WEIGHT, _INPUT),
    ops.conv_input_grad: (_OUTPUT, _WEIGHT, _INPUT),
    ops.conv_weight_grad: (_INPUT, _OUTPUT, _WEIGHT),
}


def _accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _total(*terms: Tensor | None) -> Any:
    present = [term for term in terms if term is not None]
    return functools.reduce(torch.add, present) if present else None


def _channel_sum(grad: Tensor) -> Tensor:
    return call(ops.epilogue_grad, grad, None, "none", 0.0, True)[1]


def _layout_of(tensor: Tensor) -> tuple:
    """The last two arguments of a gradient op, for a result laid out like `tensor`."""
    return tensor.shape, dim_order(tensor)


def absent_layout(input: Tensor, weight: Tensor, keeps_input: bool, keeps_weight: bool) -> Any:
    """The shape and then the dim order of the operand that is not saved, if just one is."""
    if keeps_input == keeps_weight:
        return None
    absent = weight if keeps_input else input
    return *absent.shape, *dim_order(absent)


def _layout_for(ctx: Any, operand: Tensor | None) -> tuple:
    if operand is not None:
        return _layout_of(operand)
    return ctx.absent[: len(ctx.absent) // 2], ctx.absent[len(ctx.absent) // 2 :]


def _pass(written: int, operands: dict[int, Tensor], geometry: Sequence, layout: tuple) -> Tensor:
    if written == _OUTPUT:
        return call(ops.conv, operands[_INPUT], operands[_WEIGHT], None, *geometry)
    if written == _INPUT:
        return call(ops.conv_input_grad, operands[_OUTPUT], operands[_WEIGHT], *geometry, *layout)
    return call(ops.conv_weight_grad, operands[_INPUT], operands[_OUTPUT], *geometry, *layout)


def _product_tangent(op: dispatch.Op, pair: Tensors, tangents: Tensors, rest: Sequence) -> Any:
    return _total(
        None if tangents[0] is None else op(tangents[0], pair[1], *rest),
        None if tangents[1] is None else op(pair[0], tangents[1], *rest),
    )


def _spread(tangent: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A sum of broadcastable terms as a tensor of the result's shape that owns its memory."""
    if shape[1] == 0:  # no channels to match a bias's
        return tangent.new_zeros(shape, dtype=dtype)
    return tangent.to(dtype).expand(shape).clone()


def pass_gradients(
    op: dispatch.Op, ctx: Any, saved: Tensors, wanted: Sequence[bool], grad: Tensor
) -> Tensors:
    """`ctx` has the op's arguments after its tensors as `rest`, and `absent_layout` as `absent`."""
    *roles, written = _ROLES[op]
    geometry, biased = ctx.rest[:5], op in (ops.conv, ops.conv_transpose)
    # Output padding of a whole stride or more makes room for cells that the input never had.
    overhang = [0]
    if op is ops.conv_transpose:
        overhang = [extra // s for extra, s in zip(ctx.rest[5], geometry[0], strict=True)]
    if biased and not any(overhang) and dispatch.is_one_call(grad):
        mask = wanted[0] + 2 * wanted[1] + 4 * wanted[2]
        rest = ops.geometry_text(*ctx.rest), mask, ctx.absent, "none", 0.0
        return ops.conv_backward(grad, *saved, None, *rest)[:3]
    grads: list[Tensor | None] = [None, None]
    for this, other in ((0, 1), (1, 0)):
        if not wanted[this]:
            continue
        operand = saved[other].conj()
        if any(overhang) and other == 0:
            operand = F.pad(operand, [n for cells in overhang[::-1] for n in (0, cells)])
        layout = _layout_for(ctx, saved[this])
        result = _pass(roles[this], {roles[other]: operand, written: grad}, geometry, layout)
        grads[this] = result[tuple(map(slice, layout[0]))] if any(overhang) and not this else result
    if biased and wanted[2] and grad.shape[1] != 0:
        grads.append(_channel_sum(grad))
    return grads


def _register_pass(op: dispatch.Op) -> None:
    biased = op in (ops.conv, ops.conv_transpose)

    def save(ctx: Any, output: Tensor, first: Tensor, second: Tensor, *rest: Any) -> None:
        needs = ctx.needs_input_grad
        ctx.save_for_backward(first if needs[1] else None, second if needs[0] else None)
        ctx.save_for_forward(first, second)
        ctx.rest, ctx.shape = rest[1:] if biased else rest, output.shape
        ctx.absent = absent_layout(first, second, needs[1], needs[0])

    def tangent(ctx: Any, saved: Tensors, *tangents: Any) -> Tensor:
        result = _product_tangent(op, saved, tangents, (None, *ctx.rest) if biased else ctx.rest)
        if not biased or tangents[2] is None:
            return result
        shape = ctx.shape
        return _spread(_total(result, per_channel(tangents[2], len(shape))), shape, saved[0].dtype)

    dispatch.register_derivatives(op, save, functools.partial(pass_gradients, op), tangent)


for _op in _ROLES:
    _register_pass(_op)


def _scaled(tensor: Tensor, scales: Tensor | None, number: float, axis: int = 1) -> Tensor:
    if scales is None:
        return tensor if number == 1 else tensor * number
    return (tensor * per_channel(scales, tensor.dim(), axis)).to(tensor.dtype)


def _refuse_int8(input: Tensor) -> None:
    if input.dtype == torch.int8:
        raise RuntimeError(
            "int8 conv_bias_activation has no gradients, but its bias or a scale asks for one: "
            "detach it or use torch.no_grad()"
        )


def _keep_what_backward_needs(apply: Callable[..., Any], *args: Any) -> Any:
    if not dispatch.wants_gradient(args):
        return apply(*args)
    _refuse_int8(args[0])
    *leading, activation, slope, _, _, _, keep = args
    if keep or not activations.needs_argument(activation, slope):
        return apply(*args)
    output, _ = apply(*args[:-1], True)
    return output, leading[0].new_empty(0)


def _save_fused(ctx: Any, outputs: Tensors, *args: Any) -> None:
    input, weight, bias, side, conv_scales, side_scales, *rest = args
    *ctx.geometry, ctx.activation, ctx.slope, ctx.conv_scale, ctx.side_scale, _, ctx.kept = rest
    ctx.shape = outputs[0].shape
    activated = None
    if activations.needs_argument(ctx.activation, ctx.slope):
        activated = outputs[1] if ctx.kept else None
    elif ctx.activation != "none":
        activated = outputs[0]
    needs = ctx.needs_input_grad
    keeps_input, keeps_weight = needs[1] or needs[4], needs[0] or needs[4]
    ctx.absent = absent_layout(input, weight, keeps_input, keeps_weight)
    ctx.save_for_backward(
        activated,
        input if keeps_input else None,
        weight if keeps_weight else None,
        side if needs[5] else None,
        conv_scales,
        side_scales,
    )
    ctx.save_for_forward(activated, input, weight, bias, side, conv_scales, side_scales)


def _fused_backward(
    ctx: Any, saved: Tensors, wanted: Sequence[bool], grad: Any, kept_grad: Tensor | None
) -> Tensors:
    activated, input, weight, side, conv_scales, side_scales = saved
    grads: list[Any] = [None] * 6
    kept_grad = kept_grad if ctx.kept else None
    unscaled = conv_scales is None and side_scales is None and ctx.conv_scale == 1
    if unscaled and kept_grad is None and grad is not None and dispatch.is_one_call(grad):
        through_side = wanted[3] and activated is not None
        mask = wanted[0] + 2 * wanted[1] + 4 * wanted[2] + 8 * through_side
        rest = ops.geometry_text(*ctx.geometry), mask, ctx.absent, ctx.activation, ctx.slope
        grads[:4] = ops.conv_backward(grad, input, weight, activated, *rest)
        if wanted[3]:
            grads[3] = _scaled(grads[3] if through_side else grad, None, ctx.side_scale)
        return grads
    if grad is not None and activated is not None:
        with_bias = wanted[2] and kept_grad is None
        grad, sums = call(ops.epilogue_grad, grad, activated, ctx.activation, ctx.slope, with_bias)
        grads[2] = sums if with_bias else None
    grad = _total(grad, kept_grad)
    if grad is None or grad.shape[1] == 0:
        return ()
    if wanted[2] and grads[2] is None:
        grads[2] = _channel_sum(grad)
    # The scale moves onto the weight, which is small, and the unscaled convolution is never needed.
    if wanted[0]:
        operands = {_OUTPUT: grad, _WEIGHT: _scaled(weight, conv_scales, ctx.conv_scale, axis=0)}
        grads[0] = _pass(_INPUT, operands, ctx.geometry, _layout_for(ctx, input))
    wide = _accumulator(grad.dtype)
    if wanted[1] or wanted[4]:
        plain = _pass(
            _WEIGHT, {_INPUT: input, _OUTPUT: grad}, ctx.geometry, _layout_for(ctx, weight)
        )
        if wanted[1]:
            grads[1] = _scaled(plain, conv_scales, ctx.conv_scale, axis=0)
        if wanted[4]:
            grads[4] = (plain.to(wide) * weight).sum(list(range(conv_scales.dim(), grad.dim())))
    if wanted[3]:
        grads[3] = _scaled(grad, side_scales, ctx.side_scale)
    if wanted[5] and side is not None:
        grads[5] = (grad * side).sum(dtype=wide)
    return grads


def _fused_tangent(ctx: Any, saved: Tensors, *tangents: Any) -> tuple[Tensor, Tensor]:
    activated, input, weight, _, side, conv_scales, side_scales = saved
    _refuse_int8(input)
    d_bias, d_side, d_conv_scales, d_side_scales = tangents[2:6]
    plain = (None, *ctx.geometry)
    terms = [input.new_zeros(())]
    d_conv = _product_tangent(ops.conv, (input, weight), tangents, plain)
    if d_conv is not None:
        terms.append(_scaled(d_conv, conv_scales, ctx.conv_scale))
    if d_conv_scales is not None:
        terms.append(_scaled(ops.conv(input, weight, *plain), d_conv_scales, 1))
    if d_bias is not None:
        terms.append(per_channel(d_bias, input.dim()))
    if d_side is not None:
        terms.append(_scaled(d_side, side_scales, ctx.side_scale))
    if d_side_scales is not None and side is not None:
        terms.append(side * d_side_scales)
    d_argument = _spread(_total(*terms), ctx.shape, input.dtype)
    d_kept = d_argument.clone() if ctx.kept else input.new_zeros(0)
    if ctx.activation == "none":
        return d_argument, d_kept
    if activated is None:  # a call cannot see tangents coming, so it kept no argument
        settings = "none", 0.0, ctx.conv_scale, ctx.side_scale, False, False
        activated = ops.conv_bias_activation(*saved[1:], *ctx.geometry, *settings)[0]
    return ops.epilogue_grad(d_argument, activated, ctx.activation, ctx.slope, False)[0], d_kept


dispatch.register_derivatives(
    ops.conv_bias_activation,
    _save_fused,
    _fused_backward,
    _fused_tangent,
    around=_keep_what_backward_needs,
)


def _save_epilogue_grad(ctx: Any, _: Tensors, grad: Tensor, activated: Any, *rest: Any) -> None:
    ctx.activation, ctx.slope, ctx.summed = rest
    ctx.shape, ctx.dtype = grad.shape, grad.dtype
    ctx.save_for_backward(grad if ctx.activation in activations.CURVATURES else None, activated)
    ctx.save_for_forward(grad, activated)


def _through_slope(ctx: Any, tensor: Tensor, activated: Tensor | None) -> Tensor:
    if activated is None:
        return tensor
    return call(ops.epilogue_grad, tensor, activated, ctx.activation, ctx.slope, False)[0]


def _through_curvature(ctx: Any, tensor: Any, grad: Tensor, activated: Tensor) -> Tensor | None:
    if tensor is None or ctx.activation not in activations.CURVATURES:
        return None
    return tensor * grad * activations.CURVATURES[ctx.activation](activated)


def _epilogue_grad_backward(
    ctx: Any, saved: Tensors, wanted: Sequence[bool], result_grad: Any, sums_grad: Any
) -> Tensors:
    grad, activated = saved
    total = None if activated is None else result_grad
    if ctx.summed and sums_grad is not None:
        spread = per_channel(sums_grad.to(ctx.dtype), len(ctx.shape)).expand(ctx.shape)
        total = _total(total, spread)
    if total is None:
        return ()
    return (
        _through_slope(ctx, total, activated) if wanted[0] else None,
        _through_curvature(ctx, total, grad, activated) if wanted[1] else None,
    )


def _epilogue_grad_tangent(
    ctx: Any, saved: Tensors, d_grad: Any, d_activated: Any, *_: Any
) -> tuple[Tensor, Tensor]:
    grad, activated = saved
    result = _total(
        None if d_grad is None else _through_slope(ctx, d_grad, activated),
        _through_curvature(ctx, d_activated, grad, activated),
    )
    result = torch.zeros_like(grad) if result is None else result
    sums = _channel_sum(result) if ctx.summed else grad.new_zeros(0, dtype=_accumulator(grad.dtype))
    return grad.new_zeros(0) if activated is None else result, sums


dispatch.register_derivatives(
    ops.epilogue_grad, _save_epilogue_grad, _epilogue_grad_backward, _epilogue_grad_tangent
)
