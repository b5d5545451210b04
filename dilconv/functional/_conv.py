"""Convolutions with the signatures of `torch.nn.functional`, and the fused one."""

from numbers import Real
from typing import Any

from torch import Tensor

from dilconv._ops.arguments import ArgumentError, per_axis, require_tensor
from dilconv._ops.conv import activations, eager, ops
from dilconv._ops.descriptor import Padding, PerAxis, parse_geometry
from dilconv._ops.dispatch import Op, call, overridable


def _convolve(
    op: Op, ndims: int, input: Tensor, weight: Tensor, bias: Any, *geometry: Any
) -> Tensor:
    require_tensor("input", input)
    require_tensor("weight", weight)
    if bias is not None:
        require_tensor("bias", bias)
    if input.dim() == ndims + 1:
        return _convolve(op, ndims, input.unsqueeze(0), weight, bias, *geometry).squeeze(0)
    result = eager.convolve(input, weight, bias, eager.from_arguments, geometry)
    return call(op, input, weight, bias, *geometry) if result is None else result


@overridable
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv1d`, with the extra `padding` forms of `conv2d`."""
    geometry = parse_geometry(1, stride, padding, dilation, groups)
    return _convolve(ops.conv, 1, input, weight, bias, *geometry)


@overridable
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`, with more forms of `padding`.

    It may also be one `(lo, hi)` pair per axis, "same" at any stride, or "causal", which pads the
    first spatial axis only before its start and the others as "same".
    """
    geometry = parse_geometry(2, stride, padding, dilation, groups)
    return _convolve(ops.conv, 2, input, weight, bias, *geometry)


@overridable
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv3d`, with the extra `padding` forms of `conv2d`."""
    geometry = parse_geometry(3, stride, padding, dilation, groups)
    return _convolve(ops.conv, 3, input, weight, bias, *geometry)


@overridable
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose1d`."""
    geometry = parse_geometry(1, stride, padding, dilation, groups)
    extra = per_axis("output_padding", output_padding, 1)
    return _convolve(ops.conv_transpose, 1, input, weight, bias, *geometry, extra)


@overridable
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`."""
    geometry = parse_geometry(2, stride, padding, dilation, groups)
    extra = per_axis("output_padding", output_padding, 2)
    return _convolve(ops.conv_transpose, 2, input, weight, bias, *geometry, extra)


@overridable
def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose3d`."""
    geometry = parse_geometry(3, stride, padding, dilation, groups)
    extra = per_axis("output_padding", output_padding, 3)
    return _convolve(ops.conv_transpose, 3, input, weight, bias, *geometry, extra)


def _number(name: str, value: Any) -> float:
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    return float(value)


def _split_scale(name: str, scale: Any) -> tuple[Tensor | None, float]:
    return (scale, 1.0) if isinstance(scale, Tensor) else (None, _number(name, scale))


def fused_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    side_input: Tensor | None,
    geometry: tuple,
    activation: str | None,
    negative_slope: float,
    conv_scale: float | Tensor,
    side_scale: float | Tensor,
    *,
    vect_c: bool = False,
) -> Tensor:
    """The fused op on batched tensors and parsed geometry."""
    if bias is not None:
        require_tensor("bias", bias)
    conv_scales, conv_number = _split_scale("conv_scale", conv_scale)
    side_scales, side_number = _split_scale("side_scale", side_scale)
    tensors = input, weight, bias, side_input, conv_scales, side_scales
    finish = activations.parse(activation), _number("negative_slope", negative_slope)
    return call(
        ops.conv_bias_activation,
        *tensors,
        *geometry,
        *finish,
        conv_number,
        side_number,
        vect_c,
        False,
    )[0]


@overridable
def conv_bias_activation(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: str | None = "relu",
    negative_slope: float = 0.01,
    side_input: Tensor | None = None,
    conv_scale: float | Tensor = 1.0,
    side_scale: float | Tensor = 1.0,
) -> Tensor:
    """`activation(conv_scale * conv(input, weight) + side_scale * side_input + bias)` in one pass.

    The weight's shape gives the number of spatial axes. `conv_scale` may hold one value per output
    channel. int8 tensors, with float32 bias and scales, give a rounded and clamped int8 result.
    """
    require_tensor("input", input)
    require_tensor("weight", weight)
    if side_input is not None:
        require_tensor("side_input", side_input)
    if not 3 <= weight.dim() <= 5:
        raise ArgumentError(f"weight must have 3 to 5 axes, got shape {tuple(weight.shape)}")
    geometry = parse_geometry(weight.dim() - 2, stride, padding, dilation, groups)
    unbatched = input.dim() == weight.dim() - 1
    if unbatched:
        input = input.unsqueeze(0)
        side_input = None if side_input is None else side_input.unsqueeze(0)
    finish = activation, negative_slope, conv_scale, side_scale
    output = fused_conv(input, weight, bias, side_input, geometry, *finish)
    return output.squeeze(0) if unbatched else output
