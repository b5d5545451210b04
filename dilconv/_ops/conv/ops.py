"""The convolution ops, with autocast and FLOP counts. Their schemas are in csrc/torch/op.cpp."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from dilconv._ops import dispatch
from dilconv._ops.conv import vendor
from dilconv._ops.layout import Sizes, dim_order


def _flops(output: Tensor, weight_shape: Sizes) -> int:
    """Of any pass, with `output` named from the forward convolution's side."""
    return 2 * output.numel() * math.prod(weight_shape[1:])


def _adopt(name: str, count: Callable[..., int], *, autocast: int) -> dispatch.Op:
    """`count` takes the first result and the arguments, and gives the FLOPs."""

    def formula(*args: Any, out_val: Any = None, **_: Any) -> int:
        return count(out_val if isinstance(out_val, Tensor) else out_val[0], *args)

    op = dispatch.adopt(name, getattr(vendor, name))
    dispatch.register_autocast(op, autocast)
    register_flop_formula(op.overloadpacket, get_raw=True)(formula)
    return op


def _of_result(result: Tensor, _: Tensor, weight: Tensor, *rest: Any) -> int:
    return _flops(result, weight.shape)


def _of_first(_: Tensor, first: Tensor, weight: Tensor, *rest: Any) -> int:
    return _flops(first, weight.shape)


def _of_weight_grad(result: Tensor, _: Tensor, grad: Tensor, *rest: Any) -> int:
    return _flops(grad, result.shape)


def _of_chain(result: Tensor, *args: Any) -> int:
    transposed = args[12]
    return (_of_first if transposed else _of_result)(result, *args)


conv = _adopt("conv", _of_result, autocast=3)
conv_transpose = _adopt("conv_transpose", _of_first, autocast=3)
conv_input_grad = _adopt("conv_input_grad", _of_first, autocast=0)
conv_weight_grad = _adopt("conv_weight_grad", _of_weight_grad, autocast=0)
conv_bias_activation = _adopt("conv_bias_activation", _of_result, autocast=4)
conv_chain = _adopt("conv_chain", _of_chain, autocast=0)
chain_weight_grad = _adopt("chain_weight_grad", _of_weight_grad, autocast=0)
epilogue_grad = dispatch.adopt("epilogue_grad", vendor.epilogue_grad)
moments = dispatch.adopt("moments", vendor.moments)


def geometry_text(
    stride: Sizes, padding: Sizes, dilation: Sizes, groups: int, rule: str, extra: Sizes = ()
) -> str:
    """As the next two ops take it. See csrc/torch/eager_conv.h."""
    return " ".join(map(str, (rule, groups, len(stride), *stride, *padding, *dilation, *extra)))


def _parse_text(text: str) -> tuple[tuple, list[int]]:
    """The geometry as the other ops take it, and the output padding."""
    rule, *words = text.split()
    groups, rank, *numbers = map(int, words)
    stride, padding, dilation, extra = (
        numbers[begin * rank : end * rank] for begin, end in ((0, 1), (1, 3), (3, 4), (4, 5))
    )
    return (stride, padding, dilation, groups, rule), extra


def _fake_forward(input: Tensor, weight: Tensor, bias: Any, text: str) -> Tensor:
    geometry, extra = _parse_text(text)
    if extra:
        return conv_transpose(input, weight, bias, *geometry, extra)
    return conv(input, weight, bias, *geometry)


def _fake_backward(grad: Tensor, input: Any, weight: Any, saved: Any, *rest: Any) -> tuple:
    text, wanted, absent, activation, slope = rest
    geometry, transposed = _parse_text(text)

    def layout(operand: Tensor | None) -> tuple:
        if operand is None:
            return absent[: grad.dim()], absent[grad.dim() :]
        return operand.shape, dim_order(operand)

    results: list[Tensor | None] = [None, None]
    argument_grad, sums = epilogue_grad(grad, saved, activation, slope, True)
    grad = grad if saved is None else argument_grad
    if wanted & 1 and transposed:
        results[0] = conv(grad, weight, None, *geometry)
    elif wanted & 1:
        results[0] = conv_input_grad(grad, weight, *geometry, *layout(input))
    if wanted & 2:
        operands = (grad, input) if transposed else (input, grad)
        results[1] = conv_weight_grad(*operands, *geometry, *layout(weight))
    return *results, sums if wanted & 4 else None, grad if wanted & 8 else None


conv_forward = dispatch.adopt_composite("conv_forward", _fake_forward)
conv_backward = dispatch.adopt_composite("conv_backward", _fake_backward)


@register_flop_formula(conv_backward.overloadpacket, get_raw=True)
def _backward_flops(grad: Tensor, input: Any, weight: Any, *rest: Any, out_val: Any) -> int:
    input_grad, weight_grad = out_val[:2]
    _, transposed = _parse_text(rest[1])
    output = grad if not transposed else input_grad if input is None else input
    kernel = weight_grad if weight is None else weight
    return sum(_flops(output, kernel.shape) for g in (input_grad, weight_grad) if g is not None)
