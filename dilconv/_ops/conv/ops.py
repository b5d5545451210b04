"""The convolution ops, with autocast and FLOP counts. Their schemas are in csrc/torch/op.cpp."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from dilconv._ops import dispatch
from dilconv._ops.conv import vendor
from dilconv._ops.layout import Sizes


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
