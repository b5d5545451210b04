"""`conv_chain`: a convolution with all that the graph passes fold into it. No derivatives."""

from typing import Any

import torch
from torch import Tensor

from dilconv._ops import dispatch
from dilconv._ops.conv import activations, ops
from dilconv._ops.layout import per_channel

_ARGUMENTS = (
    "Tensor input, Tensor weight, Tensor? bias, Tensor? side_input, Tensor? conv_scale, "
    "Tensor? input_scale, Tensor? input_shift, int[] stride, SymInt[] padding, int[] dilation, "
    "int groups, str padding_rule, bool transposed, int[] output_padding, str input_activation, "
    "float input_slope, str activation, float negative_slope, bool side_after_activation, "
    "int[] dim_order, int frozen"
)


def _convolve(input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    *geometry, transposed, output_padding = rest[5:12]
    if transposed:
        return ops.conv_transpose(input, weight, None, *geometry, output_padding)
    return ops.conv(input, weight, None, *geometry)


def _empty(like: Tensor, order: list[int]) -> Tensor:
    return torch.empty_permuted(like.shape, order, dtype=like.dtype, device=like.device)


def _kernel(input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    bias, side, scale, input_scale, input_shift = rest[:5]
    input_activation, input_slope, activation, slope, side_last, order, _ = rest[12:]
    ndim = input.dim()
    if input_scale is not None:
        input = input * per_channel(input_scale, ndim) + per_channel(input_shift, ndim)
    input = activations.FUNCTIONS[input_activation](input, input_slope).to(weight.dtype)
    sums = _convolve(input, weight, *rest)
    total = sums if scale is None else sums * per_channel(scale, ndim)
    total = total if bias is None else total + per_channel(bias, ndim)
    total = total if side is None or side_last else total + side
    total = activations.FUNCTIONS[activation](total, slope)
    return _empty(sums, order).copy_(total + side if side is not None and side_last else total)


def _fake(*args: Any) -> Tensor:
    return _empty(_convolve(*args), args[-2])


conv_chain = dispatch.define(f"conv_chain({_ARGUMENTS}) -> Tensor", _kernel, _fake)
_library = torch.library.Library("dilconv", "FRAGMENT")
_library.define(f"conv_chain.out({_ARGUMENTS}, *, Tensor(a!) out) -> Tensor(a!)")
_library.impl(
    "conv_chain.out", lambda *args, out: out.copy_(_kernel(*args)), "CompositeExplicitAutograd"
)
