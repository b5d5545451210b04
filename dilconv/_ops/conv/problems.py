"""Validation, shared by the real and fake kernels.

Each `describe_*` takes an op's arguments and returns what the op computes, or raises.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dilconv._ops.arguments import ArgumentError, require_at_least, require_below_limit
from dilconv._ops.conv import activations
from dilconv._ops.descriptor import ConvolutionDescriptor
from dilconv._ops.layout import channels_last_order, is_channels_last

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
PASSES = ("input_grad", "weight_grad", "forward")  # by the operand that each writes
_MOST_INT8_TERMS = (2**31 - 1) // (128 * 128)

Shape = tuple[int, ...]


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a bias, a scale or a bias gradient meets the kernels."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16, torch.int8) else dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclasses.dataclass(frozen=True)
class Epilogue:
    activation: str
    negative_slope: float
    conv_scale: float
    side_scale: float
    reads_side: bool
    keeps_preactivation: bool


@dataclasses.dataclass(frozen=True)
class Problem:
    """One pass, named from the forward convolution's side: a transposed one is `input_grad`."""

    pass_name: str
    descriptor: ConvolutionDescriptor
    dtype: torch.dtype
    device: torch.device
    input_shape: Shape
    weight_shape: Shape
    output_shape: Shape
    result_order: Shape
    epilogue: Epilogue | None = None
    vect_c: bool = False

    @property
    def written(self) -> int:
        """The result's position among input, weight and output."""
        return PASSES.index(self.pass_name)

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        return self.input_shape, self.weight_shape, self.output_shape

    @property
    def result_shape(self) -> Shape:
        shape = self.shapes[self.written]
        return (shape[0], shape[1] // 4, *shape[2:], 4) if self.vect_c else shape

    @property
    def pads(self) -> tuple[tuple[int, int], ...]:
        return self.descriptor.pads(self.input_shape[2:], self.weight_shape[2:])

    @functools.cached_property
    def axes(self) -> list[tuple[int, int, int, int, int, int]]:
        """Input, output, taps, stride, dilation and leading pad of each axis.

        A stride or dilation that never applies may be of any size, so it is cut down.
        """
        axes = []
        for axis, (lo, hi) in enumerate(self.pads):
            size, taps, output = (shape[axis + 2] for shape in self.shapes)
            stride = min(self.descriptor.strides[axis], size + lo + hi)
            dilation = self.descriptor.dilations[axis] if taps > 1 else 1
            axes.append((size, output, taps, stride, dilation, lo))
        return axes

    def __post_init__(self) -> None:
        require_below_limit("the result's element count", (math.prod(self.result_shape),))

    def __str__(self) -> str:
        def join(values: Sequence[object]) -> str:
            return "x".join(map(str, values))

        def brief(values: Sequence[object]) -> str:
            return join(values[:1] if len(set(values)) == 1 else values)

        geometry = self.descriptor
        words = [
            dtype_name(self.dtype),
            f"n{self.input_shape[0]} c{self.input_shape[1]}>{self.output_shape[1]}",
            f"i{join(self.input_shape[2:])} k{join(self.weight_shape[2:])}",
            f"s{brief(geometry.strides)} d{brief(geometry.dilations)}",
            f"p{brief([lo if lo == hi else f'{lo}+{hi}' for lo, hi in self.pads])}",
            f"g{geometry.groups}",
        ]
        if self.vect_c or self.result_order[-1] == 1:
            words.append("vect_c" if self.vect_c else "channels_last")
        if self.epilogue and self.epilogue.reads_side:
            words.append("+side")
        if self.epilogue and self.epilogue.activation != "none":
            words.append(self.epilogue.activation)
        return " ".join(words)


def _descriptor(
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    padding_rule: str,
    output_padding: Sequence[int] | None = None,
) -> ConvolutionDescriptor:
    ndims = len(stride)
    if len(dilation) != ndims or len(padding) != 2 * ndims:
        raise ArgumentError(
            f"stride {stride} has {ndims} entries, so dilation needs {ndims} and padding "
            f"{2 * ndims}, got dilation {dilation} and padding {padding}"
        )
    if padding_rule not in ("explicit", "same", "causal"):
        raise ArgumentError(
            f"padding_rule must be 'explicit', 'same' or 'causal', got {padding_rule!r}"
        )
    if padding_rule != "explicit" and any(padding):
        raise ArgumentError(f"padding must be zeros with rule {padding_rule!r}, got {padding}")
    pairs = list(zip(padding[::2], padding[1::2], strict=True))
    return ConvolutionDescriptor(
        ndims,
        strides=stride,
        dilations=dilation,
        padding=pairs if padding_rule == "explicit" else padding_rule,
        groups=groups,
        transposed=output_padding is not None,
        output_padding=output_padding or 0,
    )


def _check_like(
    name: str,
    tensor: Tensor | None,
    first_name: str,
    first: Tensor,
    dtypes: Sequence[torch.dtype] = (),
    *,
    any_device: bool = False,
) -> None:
    """`tensor` must be on `first`'s device and have one of `dtypes`, by default `first`'s."""
    if tensor is None:
        return
    for each_name, each in ((first_name, first), (name, tensor)):
        if each.layout != torch.strided:
            raise ArgumentError(f"{each_name} must be a strided tensor, got layout {each.layout}")
    dtypes = dtypes or (first.dtype,)
    if tensor.dtype not in dtypes:
        allowed = " or ".join(dict.fromkeys(map(dtype_name, dtypes)))
        raise ArgumentError(
            f"{name} has dtype {dtype_name(tensor.dtype)}, but must be {allowed} "
            f"for {first_name} of dtype {dtype_name(first.dtype)}"
        )
    if tensor.device != first.device and not any_device:
        raise ArgumentError(
            f"{name} is on device {tensor.device}, but must be on {first.device} like {first_name}"
        )


def _check_shape(name: str, tensor: Tensor | None, *shapes: Shape) -> None:
    if tensor is not None and not any(
        tensor.dim() == len(shape) and tuple(tensor.shape) == shape for shape in shapes
    ):
        allowed = " or ".join(map(str, shapes))
        raise ArgumentError(f"{name} must have shape {allowed}, got {tuple(tensor.shape)}")


def _output_shape(descriptor: ConvolutionDescriptor, input: Shape, weight: Shape) -> Shape:
    groups, ndim = descriptor.groups, descriptor.ndims + 2
    for name, shape in (("weight", weight), ("input", input)):
        if len(shape) != ndim:
            raise ArgumentError(
                f"{name} must have {ndim} axes for a {ndim - 2}D convolution, got shape {shape}"
            )
        require_at_least(f"{name} size", shape, 0)
        require_below_limit(f"{name} size", shape)
        require_below_limit(f"the {name}'s element count", (math.prod(shape),))
    if weight[0] == 0 or weight[0] % groups != 0:
        raise ArgumentError(
            f"the first axis of weight {weight} must be a positive multiple of groups={groups}"
        )
    grouped = weight[1] * groups
    taken, made = (weight[0], grouped) if descriptor.transposed else (grouped, weight[0])
    if input[1] != taken:
        raise ArgumentError(
            f"input {input} must have {taken} channels for weight {weight} and groups={groups}"
        )
    if input[0] != 0 and input[1] != 0 and any(size == 0 for size in input[2:]):
        raise ArgumentError(f"input {input} may be empty only in its batch or channels")
    # Like torch, an input without channels gives an output without channels.
    return (input[0], made if taken != 0 else 0, *descriptor.output_size(input[2:], weight[2:]))


def _activation_order(input: Tensor, weight: Tensor) -> Shape:
    ndim = weight.dim()
    if is_channels_last(weight) or (ndim > 3 and is_channels_last(input)):
        return channels_last_order(ndim)
    return tuple(range(ndim))


def describe_conv(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Problem:
    """`geometry` ends in the output padding for a transposed convolution."""
    descriptor = _descriptor(*geometry)
    given, weight_shape = tuple(input.shape), tuple(weight.shape)
    made = _output_shape(descriptor, given, weight_shape)
    _check_like("weight", weight, "input", input)
    _check_like("bias", bias, "input", input)
    order = _activation_order(input, weight)
    common = descriptor, input.dtype, input.device
    if descriptor.transposed:
        _check_shape("bias", bias, (made[1],))
        return Problem("input_grad", *common, made, weight_shape, given, order)
    _check_shape("bias", bias, weight_shape[:1])
    return Problem("forward", *common, given, weight_shape, made, order)


def _describe_gradient(
    pass_name: str, grad_output: Tensor, input: Shape, weight: Shape, order: Shape, geometry: list
) -> Problem:
    descriptor = _descriptor(*geometry)
    output = _output_shape(descriptor, input, weight)
    _check_shape("grad_output", grad_output, output)
    if sorted(order) != list(range(len(output))):
        raise ArgumentError(f"dim_order must list each of {len(output)} axes once, got {order}")
    dtype, device = grad_output.dtype, grad_output.device
    return Problem(pass_name, descriptor, dtype, device, input, weight, output, order)


def describe_input_grad(grad_output: Tensor, weight: Tensor, *rest: Any) -> Problem:
    *geometry, input_size, order = rest
    _check_like("weight", weight, "grad_output", grad_output)
    return _describe_gradient(
        "input_grad", grad_output, tuple(input_size), tuple(weight.shape), tuple(order), geometry
    )


def describe_weight_grad(input: Tensor, grad_output: Tensor, *rest: Any) -> Problem:
    *geometry, weight_size, order = rest
    _check_like("grad_output", grad_output, "input", input)
    return _describe_gradient(
        "weight_grad", grad_output, tuple(input.shape), tuple(weight_size), tuple(order), geometry
    )


def _check_int8(weight: Shape, activation: str, keep_preactivation: bool) -> None:
    if activation not in ("none", "relu"):
        raise ArgumentError(f"activation must be 'relu' or None for int8, got {activation!r}")
    if keep_preactivation:
        raise ArgumentError("int8 has no gradients, so keep_preactivation must be false")
    if math.prod(weight[1:]) > _MOST_INT8_TERMS:
        raise ArgumentError(
            f"weight {weight} sums {math.prod(weight[1:])} int8 products per output, which could "
            f"overflow int32: the most is {_MOST_INT8_TERMS}"
        )


def _unpacked_shape(input: Tensor, weight: Tensor) -> Shape:
    shape = tuple(input.shape)
    if input.dtype != torch.int8:
        raise ArgumentError(f"vect_c needs int8, got input of dtype {dtype_name(input.dtype)}")
    if len(shape) != weight.dim() + 1 or len(shape) < 4 or shape[-1] != 4:
        raise ArgumentError(f"a VECT_C input must have shape [N, C/4, ..., 4], got {shape}")
    if weight.shape[0] % 4 != 0:
        raise ArgumentError(
            f"VECT_C output channels must be a multiple of 4, got {weight.shape[0]}"
        )
    return (shape[0], shape[1] * 4, *shape[2:-1])


def describe_fused(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    side: Tensor | None,
    conv_scales: Tensor | None,
    side_scales: Tensor | None,
    *rest: Any,
) -> Problem:
    *geometry, activation, slope, conv_scale, side_scale, vect_c, keep_preactivation = rest
    descriptor = _descriptor(*geometry)
    dtype, weight_shape = input.dtype, tuple(weight.shape)
    input_shape = _unpacked_shape(input, weight) if vect_c else tuple(input.shape)
    output_shape = _output_shape(descriptor, input_shape, weight_shape)
    if activation != activations.parse(activation):
        raise ArgumentError(f"the op takes activation in lower case, got {activation!r}")
    if dtype == torch.int8:
        _check_int8(weight_shape, activation, keep_preactivation)
    elif dtype not in FLOATS:
        raise ArgumentError(f"input must have a float dtype or int8, got {dtype_name(dtype)}")
    _check_like("weight", weight, "input", input)
    _check_like("side_input", side, "input", input)
    floats = (torch.float32,) if dtype == torch.int8 else (dtype, accumulator(dtype))
    _check_like("bias", bias, "input", input, floats)
    for name, scale in (("conv_scale", conv_scales), ("side_scale", side_scales)):
        is_host_scalar = scale is not None and scale.is_cpu and scale.dim() == 0
        _check_like(name, scale, "input", input, floats, any_device=is_host_scalar)
    _check_shape("bias", bias, weight_shape[:1])
    _check_shape("conv_scale", conv_scales, (), weight_shape[:1])
    _check_shape("side_scale", side_scales, ())
    reads_side = side is not None and (side_scales is not None or side_scale != 0)
    problem = Problem(
        "forward",
        descriptor,
        dtype,
        input.device,
        input_shape,
        weight_shape,
        output_shape,
        tuple(range(input.dim())) if vect_c else _activation_order(input, weight),
        Epilogue(activation, slope, conv_scale, side_scale, reads_side, keep_preactivation),
        vect_c,
    )
    _check_shape("side_input", side, problem.result_shape)
    return problem


def describe_epilogue_grad(grad: Tensor, saved: Tensor | None, activation: str) -> Shape:
    """Returns the result's dim order."""
    if activation not in activations.FUNCTIONS:
        known = ", ".join(activations.FUNCTIONS)
        raise ArgumentError(f"activation must be one of {known}, got {activation!r}")
    if not 3 <= grad.dim() <= 5:
        raise ArgumentError(f"grad must have 3 to 5 axes, got shape {tuple(grad.shape)}")
    require_below_limit("grad's element count", (grad.numel(),))
    if (saved is None) != (activation == "none"):
        raise ArgumentError(
            f"saved must be given exactly when there is an activation, got {activation!r}"
        )
    _check_like("saved", grad if saved is None else saved, "grad", grad)
    _check_shape("saved", saved, tuple(grad.shape))
    if saved is not None and is_channels_last(saved):
        return channels_last_order(grad.dim())
    return tuple(range(grad.dim()))
