"""TensorFlow's convolution conventions on torch tensors, as views over the same kernels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, int8

from dilconv._ops.arguments import (
    ArgumentError,
    integer,
    is_sequence,
    require_at_least,
    require_tensor,
)
from dilconv._ops.conv import activations, ops
from dilconv._ops.descriptor import Geometry, PerAxis, parse_geometry
from dilconv._ops.dispatch import call, overridable
from dilconv._ops.layout import pack_quads, unpack_quads
from dilconv.functional._conv import fused_conv

__all__ = [
    "conv2d",
    "conv2d_backprop_filter",
    "conv2d_backprop_input",
    "conv3d",
    "conv3d_backprop_filter",
    "conv3d_backprop_input",
    "from_vect_c",
    "fused_conv2d_bias_activation",
    "to_vect_c",
]

_Padding = str | Sequence[Sequence[int]]
_Sizes = Sequence[int] | Tensor
_DATA_FORMATS = {2: ("NHWC", "NCHW"), 3: ("NDHWC", "NCDHW")}


def _one_of(name: str, value: Any, known: Sequence[str]) -> str:
    if not isinstance(value, str) or value.upper() not in known:
        raise ArgumentError(f"{name} must be one of {', '.join(known)}, got {value!r}")
    return value.upper()


class _Axes:
    """Where a format keeps torch's axes: `order[i]` is the position of torch's axis `i`."""

    def __init__(self, order: tuple[int, ...]) -> None:
        self.order = order
        self.inverse = tuple(order.index(axis) for axis in range(len(order)))

    def to_torch(self, name: str, tensor: Tensor) -> Tensor:
        require_tensor(name, tensor)
        if tensor.dim() != len(self.order):
            raise ArgumentError(
                f"{name} must have {len(self.order)} axes, got shape {tuple(tensor.shape)}"
            )
        return tensor.permute(self.order)

    def from_torch(self, tensor: Tensor) -> Tensor:
        return tensor.permute(self.inverse)

    def reorder(self, name: str, values: Any) -> list[Any]:
        if not is_sequence(values) or len(values) != len(self.order):
            raise ArgumentError(f"{name} must have {len(self.order)} entries, got {values}")
        values = values.tolist() if hasattr(values, "tolist") else values
        return [values[axis] for axis in self.order]


def _data_axes(ndims: int, data_format: str) -> _Axes:
    last = _one_of("data_format", data_format, _DATA_FORMATS[ndims]).endswith("C")
    return _Axes((0, ndims + 1, *range(1, ndims + 1)) if last else tuple(range(ndims + 2)))


def _filter_axes(ndims: int) -> _Axes:
    return _Axes((ndims + 1, ndims, *range(ndims)))


def _steps(name: str, value: Any, data: _Axes) -> tuple[int, ...]:
    """Strides or dilations for the spatial axes."""
    ndims = len(data.order) - 2
    given = value if is_sequence(value) else [1 if value is None else value]
    steps = tuple(integer(name, step) for step in given)
    require_at_least(name, steps, 1)
    if len(steps) in (1, ndims):
        return steps * (ndims // len(steps))
    if len(steps) != ndims + 2:
        raise ArgumentError(f"{name} must have 1, {ndims} or {ndims + 2} entries, got {value}")
    batch, channel, *spatial = data.reorder(name, steps)
    if batch != 1 or channel != 1:
        raise ArgumentError(f"{name} must be 1 on the batch and channel axes, got {value}")
    return tuple(spatial)


def _padding(padding: Any, data: _Axes) -> Any:
    if isinstance(padding, str):
        return _one_of("padding", padding, ("SAME", "VALID"))
    pairs = data.reorder("padding", padding)
    if not all(is_sequence(pair) and len(pair) == 2 for pair in pairs):
        raise ArgumentError(f"padding must hold one (before, after) pair per axis, got {padding}")
    if any(cells != 0 for pair in pairs[:2] for cells in pair):
        raise ArgumentError(f"padding must be 0 on the batch and channel axes, got {padding}")
    require_at_least("padding", tuple(cells for pair in pairs for cells in pair), 0)
    return pairs[2:]


def _geometry(
    input: Sequence[int], filters: Sequence[int], data: _Axes, *spelling: Any
) -> tuple[Geometry, list[int]]:
    """The ops' geometry and the output's shape. All shapes are in torch's order."""
    strides, padding, dilations = spelling
    depth, filter_depth = input[1], filters[1]
    if filter_depth == 0:
        raise ArgumentError("the filter depth must be at least 1, got 0")
    if depth == 0 or depth % filter_depth != 0:
        raise ArgumentError(
            f"input depth {depth} must be a positive multiple of filter depth {filter_depth}"
        )
    groups = depth // filter_depth
    if filters[0] % groups != 0:
        raise ArgumentError(f"the output depth {filters[0]} must be divisible by {groups} groups")
    require_at_least("the filter's spatial size", tuple(filters[2:]), 1)
    steps = _steps("strides", strides, data), _steps("dilations", dilations, data)
    geometry = parse_geometry(len(input) - 2, steps[0], _padding(padding, data), steps[1], groups)
    output = [input[0], filters[0]]
    for axis, (stride, dilation) in enumerate(zip(*steps, strict=True)):
        padded = input[axis + 2] + sum(geometry[1][2 * axis : 2 * axis + 2])
        span = 1 if geometry[4] == "same" else (filters[axis + 2] - 1) * dilation + 1
        if span > padded + stride:
            raise ArgumentError(
                f"the dilated filter spans {span} cells of spatial axis {axis}, "
                f"which exceeds the padded input size {padded}"
            )
        output.append((padded - span + stride) // stride)
    return geometry, output


def _is_empty(*shapes: Sequence[int]) -> bool:
    """TensorFlow allows empty tensors that torch does not, so none goes on to the ops."""
    return any(size == 0 for shape in shapes for size in shape)


def _zeros(shape: Sequence[int], first: Tensor, *others: Any) -> Tensor:
    """Zeros that autograd ties to the operands, as a kernel's result would be."""
    zeros = first.new_zeros(shape)
    for operand in (first, *others):
        if isinstance(operand, Tensor) and operand.requires_grad:
            zeros = zeros + operand.unsqueeze(0)[:0].sum().to(first.dtype)
    return zeros


def _conv(ndims: int, input: Tensor, filters: Tensor, data_format: str, *spelling: Any) -> Tensor:
    data = _data_axes(ndims, data_format)
    input, weight = data.to_torch("input", input), _filter_axes(ndims).to_torch("filters", filters)
    geometry, output = _geometry(input.shape, weight.shape, data, *spelling)
    if _is_empty(input.shape, output):
        return data.from_torch(_zeros(output, input, weight))
    return data.from_torch(call(ops.conv, input, weight, None, *geometry))


def _check_backprop(grad: Tensor, shape: list[int], data: _Axes) -> None:
    if list(grad.shape) != shape:
        expected, got = tuple(shape[a] for a in data.inverse), tuple(data.from_torch(grad).shape)
        raise ArgumentError(f"out_backprop must have shape {expected}, got {got}")


def _backprop_input(
    ndims: int, sizes: Any, filters: Tensor, grad: Tensor, data_format: str, *spelling: Any
) -> Tensor:
    data = _data_axes(ndims, data_format)
    grad, weight = (
        data.to_torch("out_backprop", grad),
        _filter_axes(ndims).to_torch("filters", filters),
    )
    shape = data.reorder("input_sizes", sizes)
    geometry, output = _geometry(shape, weight.shape, data, *spelling)
    _check_backprop(grad, output, data)
    if _is_empty(shape, output):
        return data.from_torch(_zeros(shape, grad, weight))
    return data.from_torch(call(ops.conv_input_grad, grad, weight, *geometry, shape, data.inverse))


def _backprop_filter(
    ndims: int, input: Tensor, sizes: Any, grad: Tensor, data_format: str, *spelling: Any
) -> Tensor:
    data, filters = _data_axes(ndims, data_format), _filter_axes(ndims)
    input, grad = data.to_torch("input", input), data.to_torch("out_backprop", grad)
    shape = filters.reorder("filter_sizes", sizes)
    geometry, output = _geometry(input.shape, shape, data, *spelling)
    _check_backprop(grad, output, data)
    if _is_empty(input.shape, output):
        return filters.from_torch(_zeros(shape, input, grad))
    result = call(ops.conv_weight_grad, input, grad, *geometry, shape, filters.inverse)
    return filters.from_torch(result)


@overridable
def conv2d(
    input: Tensor,
    filters: Tensor,
    strides: PerAxis,
    padding: _Padding,
    data_format: str = "NHWC",
    dilations: PerAxis | None = None,
) -> Tensor:
    """`tf.nn.conv2d`. Filters are `[height, width, in_channels / groups, out_channels]`."""
    return _conv(2, input, filters, data_format, strides, padding, dilations)


@overridable
def conv3d(
    input: Tensor,
    filters: Tensor,
    strides: PerAxis,
    padding: _Padding,
    data_format: str = "NDHWC",
    dilations: PerAxis | None = None,
) -> Tensor:
    """`tf.nn.conv3d`. Filters are `[depth, height, width, in_channels / groups, out_channels]`."""
    return _conv(3, input, filters, data_format, strides, padding, dilations)


@overridable
def conv2d_backprop_input(
    input_sizes: _Sizes,
    filters: Tensor,
    out_backprop: Tensor,
    strides: PerAxis,
    padding: _Padding,
    data_format: str = "NHWC",
    dilations: PerAxis | None = None,
) -> Tensor:
    """The gradient of `conv2d` with respect to an input of shape `input_sizes`."""
    spelling = data_format, strides, padding, dilations
    return _backprop_input(2, input_sizes, filters, out_backprop, *spelling)


@overridable
def conv3d_backprop_input(
    input_sizes: _Sizes,
    filters: Tensor,
    out_backprop: Tensor,
    strides: PerAxis,
    padding: _Padding,
    data_format: str = "NDHWC",
    dilations: PerAxis | None = None,
) -> Tensor:
    """The gradient of `conv3d` with respect to an input of shape `input_sizes`."""
    spelling = data_format, strides, padding, dilations
    return _backprop_input(3, input_sizes, filters, out_backprop, *spelling)


@overridable
def conv2d_backprop_filter(
    input: Tensor,
    filter_sizes: _Sizes,
    out_backprop: Tensor,
    strides: PerAxis,
    padding: _Padding,
    data_format: str = "NHWC",
    dilations: PerAxis | None = None,
) -> Tensor:
    """The gradient of `conv2d` with respect to filters of shape `filter_sizes`."""
    spelling = data_format, strides, padding, dilations
    return _backprop_filter(2, input, filter_sizes, out_backprop, *spelling)


@overridable
def conv3d_backprop_filter(
    input: Tensor,
    filter_sizes: _Sizes,
    out_backprop: Tensor,
    strides: PerAxis,
    padding: _Padding,
    data_format: str = "NDHWC",
    dilations: PerAxis | None = None,
) -> Tensor:
    """The gradient of `conv3d` with respect to filters of shape `filter_sizes`."""
    spelling = data_format, strides, padding, dilations
    return _backprop_filter(3, input, filter_sizes, out_backprop, *spelling)


def _check_packed(name: str, packed: Tensor) -> None:
    require_tensor(name, packed)
    if packed.dim() != 5 or packed.shape[-1] != 4:
        raise ArgumentError(f"{name} must have shape [N, C/4, H, W, 4], got {tuple(packed.shape)}")


@overridable
def to_vect_c(nchw: Tensor) -> Tensor:
    """NCHW as NCHW_VECT_C, `[N, C/4, H, W, 4]`. Also OIHW as OIHW_VECT_I."""
    require_tensor("nchw", nchw)
    if nchw.dim() != 4 or nchw.shape[1] % 4 != 0:
        raise ArgumentError(
            f"VECT_C needs 4 axes and channels that are a multiple of 4, got {tuple(nchw.shape)}"
        )
    return pack_quads(nchw).contiguous()


@overridable
def from_vect_c(packed: Tensor) -> Tensor:
    """The inverse of `to_vect_c`."""
    _check_packed("packed", packed)
    return unpack_quads(packed).contiguous()


def _fused_weight(filter: Tensor, filter_format: str) -> Tensor:
    filter_format = _one_of("filter_format", filter_format, ("HWIO", "OIHW", "OIHW_VECT_I"))
    if filter_format == "OIHW_VECT_I":
        _check_packed("filter", filter)
        return unpack_quads(filter)
    axes = _filter_axes(2) if filter_format == "HWIO" else _Axes((0, 1, 2, 3))
    return axes.to_torch("filter", filter)


def _side_input(side: Tensor | None, scale: float | Tensor) -> Tensor | None:
    """The side input if it is to be read."""
    if side is not None:
        require_tensor("side_input", side)
    if side is not None and side.numel() != 0:
        return side if isinstance(scale, Tensor) or scale != 0 else None
    if scale != 0:
        raise ArgumentError(f"side_input_scale is {scale}, which needs a side_input")
    return None


@overridable
def fused_conv2d_bias_activation(
    conv_input: Tensor,
    filter: Tensor,
    bias: Tensor | None,
    strides: PerAxis | None = None,
    padding: _Padding = "VALID",
    conv_input_scale: float | Tensor = 1.0,
    side_input_scale: float | Tensor = 0.0,
    side_input: Tensor | None = None,
    activation_mode: str | None = "Relu",
    data_format: str = "NHWC",
    filter_format: str = "HWIO",
    dilations: PerAxis | None = None,
) -> Tensor:
    """`activation(conv_input_scale * conv + side_input_scale * side_input + bias)` in one pass."""
    data_format = _one_of("data_format", data_format, ("NHWC", "NCHW", "NCHW_VECT_C"))
    data, packed = _data_axes(2, data_format[:4]), data_format == "NCHW_VECT_C"
    weight, activation = _fused_weight(filter, filter_format), activations.parse(activation_mode)
    if packed:
        _check_packed("conv_input", conv_input)
        if weight.shape[0] % 4 != 0:
            raise ArgumentError(
                f"VECT_C output channels must be a multiple of 4, got {weight.shape[0]}"
            )
        input = conv_input
        shape: Sequence[int] = (input.shape[0], 4 * input.shape[1], *input.shape[2:4])
    else:
        input = data.to_torch("conv_input", conv_input)
        shape = input.shape
    geometry, sizes = _geometry(shape, weight.shape, data, strides, padding, dilations)
    if _is_empty(sizes):
        output = _zeros(sizes, input, weight, bias, side_input, conv_input_scale, side_input_scale)
        return to_vect_c(output) if packed else data.from_torch(output)

    side = _side_input(side_input, side_input_scale)
    if side is not None and packed:
        _check_packed("side_input", side)
    elif side is not None:
        side = data.to_torch("side_input", side)
    in_place = packed and input.dtype == int8  # only the int8 kernels address quads
    if packed and not in_place:
        input, side = from_vect_c(input), None if side is None else from_vect_c(side)
    finish = activation, 0.01, conv_input_scale, side_input_scale
    output = fused_conv(input, weight, bias, side, geometry, *finish, vect_c=in_place)
    if packed:
        return output if in_place else to_vect_c(output)
    return data.from_torch(output)
