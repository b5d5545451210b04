"""Gradients and tangents of the convolution ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dilconv._ops import dispatch
from dilconv._ops.conv import activations, ops
from dilconv._ops.conv.gradients import ROLES, gradients, overhang
from dilconv._ops.dispatch import call
from dilconv._ops.layout import per_channel

Tensors = Sequence[Any]  # each a Tensor or None


def _accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _total(*terms: Tensor | None) -> Any:
    present = [term for term in terms if term is not None]
    return functools.reduce(torch.add, present) if present else None


def _channel_sum(grad: Tensor) -> Tensor:
    return call(ops.epilogue_grad, grad, None, "none", 0.0, True)[1]


def _note_problem(ctx: Any, name: str, first: Tensor, second: Tensor, rest: Sequence) -> None:
    """As `gradients` reads it."""
    ctx.op_name = name
    ctx.rest = tuple([tuple(each) if isinstance(each, list) else each for each in rest])
    ctx.layouts = first.shape, first.stride(), second.shape, second.stride()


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


def _pass_backward(ctx: Any, saved: Tensors, wanted: tuple, grad: Tensor) -> Tensors:
    first, second = saved
    cells = overhang(ctx.rest) if ctx.op_name == "conv_transpose" else []
    if not any(cells):
        return gradients(ctx, wanted, grad, first, second)[:3]
    if first is not None:
        first = F.pad(first, [side for count in cells[::-1] for side in (0, count)])
    of_first, *others = gradients(ctx, wanted, grad, first, second)[:3]
    return of_first[tuple(map(slice, ctx.layouts[0]))] if wanted[0] else None, *others


def _register_pass(name: str) -> None:
    op, biased = getattr(ops, name), name in ("conv", "conv_transpose")

    def save(ctx: Any, output: Tensor, first: Tensor, second: Tensor, *rest: Any) -> None:
        needs = ctx.needs_input_grad
        ctx.save_for_backward(first if needs[1] else None, second if needs[0] else None)
        ctx.save_for_forward(first, second)
        ctx.shape = output.shape
        _note_problem(ctx, name, first, second, rest[1:] if biased else rest)

    def tangent(ctx: Any, saved: Tensors, *tangents: Any) -> Tensor:
        result = _product_tangent(op, saved, tangents, (None, *ctx.rest) if biased else ctx.rest)
        if not biased or tangents[2] is None:
            return result
        shape = ctx.shape
        return _spread(_total(result, per_channel(tangents[2], len(shape))), shape, saved[0].dtype)

    dispatch.register_derivatives(op, save, _pass_backward, tangent)


for _name in ROLES:
    _register_pass(_name)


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
    *geometry, ctx.activation, ctx.slope, ctx.conv_scale, ctx.side_scale, _, ctx.kept = rest
    ctx.shape = outputs[0].shape
    activated = None
    if activations.needs_argument(ctx.activation, ctx.slope):
        activated = outputs[1] if ctx.kept else None
    elif ctx.activation != "none":
        activated = outputs[0]
    needs = ctx.needs_input_grad
    keeps_input, keeps_weight = needs[1] or needs[4], needs[0] or needs[4]
    _note_problem(ctx, "conv", input, weight, geometry)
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
    if ctx.kept and kept_grad is not None:
        grad = _total(None if grad is None else _through_slope(ctx, grad, activated), kept_grad)
        activated = None
    if grad is None or grad.shape[1] == 0:
        return ()
    # The scale moves onto the weight, which is small, and the unscaled convolution is never needed.
    scaled = _scaled(weight, conv_scales, ctx.conv_scale, axis=0) if wanted[0] else None
    passes = wanted[0], wanted[1] or wanted[4], wanted[2]
    of_input, plain, of_bias, of_argument = gradients(ctx, passes, grad, input, scaled, activated)
    grad = grad if activated is None else of_argument
    grads = [of_input, None, of_bias, None, None, None]
    if wanted[1]:
        grads[1] = _scaled(plain, conv_scales, ctx.conv_scale, axis=0)
    if wanted[4]:
        products = plain.to(_accumulator(grad.dtype)) * weight
        grads[4] = products.sum(list(range(conv_scales.dim(), grad.dim())))
    if wanted[3]:
        grads[3] = _scaled(grad, side_scales, ctx.side_scale)
    if wanted[5] and side is not None:
        grads[5] = (grad * side).sum(dtype=_accumulator(grad.dtype))
    return grads


def _fused_tangent(ctx: Any, saved: Tensors, *tangents: Any) -> tuple[Tensor, Tensor]:
    activated, input, weight, _, side, conv_scales, side_scales = saved
    _refuse_int8(input)
    d_bias, d_side, d_conv_scales, d_side_scales = tangents[2:6]
    plain = (None, *ctx.rest)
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
        activated = ops.conv_bias_activation(*saved[1:], *ctx.rest, *settings)[0]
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
