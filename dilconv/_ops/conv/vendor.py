"""The `vendor` algorithm: each convolution op, with its own arguments, on PyTorch's kernels.

Results come in any layout, and perhaps in a wider dtype. The executor converts them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dilconv._ops.conv import activations
from dilconv._ops.descriptor import Geometry, output_size, resolve_pads
from dilconv._ops.layout import Sizes, pack_quads, per_channel, unpack_quads


class _Symmetric:
    """A geometry as PyTorch takes it, with both sides padded alike.

    Padding more, by whole strides, only adds outputs at the ends, so the input is never copied.
    """

    def __init__(self, geometry: Geometry, input: Sizes, kernel: Sizes, output: Sizes) -> None:
        """The sizes are spatial, and named from the forward convolution's side."""
        strides, paddings, dilations, self.leftovers = [], [], [], []
        self.margins: list[int] = []  # as F.pad takes them
        for axis, (lo, hi) in enumerate(resolve_pads(geometry, input, kernel)):
            size = input[axis]
            # A stride or dilation that never applies may be of any size, so it is cut down.
            stride = min(geometry[0][axis], size + lo + hi)
            dilation = geometry[2][axis] if kernel[axis] > 1 else 1
            span = (kernel[axis] - 1) * dilation + 1
            reached = (output[axis] - 1) * stride + span - size - lo
            before = -(min(lo - reached, 0) // stride)
            padding = lo + before * stride
            last, leftover = divmod(size + 2 * padding - span, stride)
            strides.append(stride)
            paddings.append(padding)
            dilations.append(dilation)
            self.leftovers.append(leftover)
            self.margins = [before, last + 1 - before - output[axis], *self.margins]
        self.arguments, self.groups = (strides, paddings, dilations), geometry[3]

    def _widened(self, output: Tensor) -> Tensor:
        return F.pad(output, self.margins) if any(self.margins) else output

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        result = torch.convolution(input, weight, bias, *self.arguments, False, [0], self.groups)
        return F.pad(result, [-cells for cells in self.margins]) if any(self.margins) else result

    def transposed(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.convolution(
            self._widened(input), weight, bias, *self.arguments, True, self.leftovers, self.groups
        )

    def gradient(self, which: int, grad: Tensor, input: Tensor, weight: Tensor) -> Tensor:
        """Of the input (0) or the weight (1), whose values are not read."""
        rest = False, [0], self.groups, [which == 0, which == 1, False]
        return torch.ops.aten.convolution_backward.default(
            self._widened(grad), input, weight, None, *self.arguments, *rest
        )[which]


def _bilinear(product: Callable[..., Tensor], first: Tensor, second: Tensor, *bias: Any) -> Tensor:
    """Extends `product` to complex operands."""
    if not first.is_complex():
        return product(first, second, *bias)
    (a, b), (c, d) = (first.real, first.imag), (second.real, second.imag)
    result = torch.complex(product(a, c) - product(b, d), product(a, d) + product(b, c))
    return result + per_channel(bias[0], result.dim()) if bias and bias[0] is not None else result


def conv(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    sizes = input.shape[2:], weight.shape[2:]
    symmetric = _Symmetric(geometry, *sizes, output_size(geometry, *sizes))
    return _bilinear(symmetric.forward, input, weight, bias)


def conv_transpose(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    geometry, given, kernel = rest[:-1], input.shape[2:], weight.shape[2:]
    extra = rest[-1] if len(rest[-1]) == len(given) else (list(rest[-1]) or [0]) * len(given)
    symmetric = _Symmetric(geometry, output_size(geometry, given, kernel, extra), kernel, given)
    return _bilinear(symmetric.transposed, input, weight, bias)


def _unread(like: Tensor, size: Sizes, order: Sizes) -> Tensor:
    return torch.empty_permuted(size, list(order), dtype=like.dtype, device=like.device)


def conv_input_grad(grad: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    size, order = rest[-2:]
    symmetric = _Symmetric(rest[:-2], size[2:], weight.shape[2:], grad.shape[2:])
    return _bilinear(
        lambda g, w: symmetric.gradient(0, g, _unread(g, size, order), w), grad, weight
    )


def conv_weight_grad(input: Tensor, grad: Tensor, *rest: Any) -> Tensor:
    geometry, (size, order) = rest[:-2], rest[-2:]
    if input.is_cpu and input.dtype in (torch.bfloat16, torch.float16) and max(geometry[2]) > 1:
        input, grad = input.float(), grad.float()  # oneDNN can crash or be wrong on these
    symmetric = _Symmetric(geometry, input.shape[2:], size[2:], grad.shape[2:])
    return _bilinear(lambda x, g: symmetric.gradient(1, g, x, _unread(g, size, order)), input, grad)


def _affine(
    convolve: Callable[[Any], Tensor], dtype: torch.dtype, scale: Any, bias: Tensor | None
) -> Tensor:
    """`scale * convolve(None) + bias`, where the scale is a tensor or a number."""
    if not isinstance(scale, Tensor) and scale == 1:
        return convolve(bias if bias is None else bias.to(dtype))
    result = convolve(None)
    result *= per_channel(scale, result.dim()) if isinstance(scale, Tensor) else scale
    return result if bias is None else result.add_(per_channel(bias, result.dim()))


def _fused_int8(sums: Tensor, bias: Any, side: Any, scales: Sequence[Any], relu: bool) -> Tensor:
    conv_scale, side_scale = (
        per_channel(torch.as_tensor(scale, dtype=torch.float32), sums.dim()) for scale in scales
    )
    result = sums.round().float() * conv_scale
    if side is not None:  # float64 holds the product inside the fused multiply-add exactly
        result = (side.double() * side_scale.double() + result).float()
    if bias is not None:
        result += per_channel(bias, sums.dim())
    return result.round().clamp(0 if relu else -128, 127)


def conv_bias_activation(
    input: Tensor, weight: Tensor, bias: Tensor | None, side: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    conv_scales, side_scales, *geometry, activation, slope, conv_scale, side_scale = rest[:-2]
    vect_c, keeps_argument = rest[-2:]
    conv_scale = conv_scale if conv_scales is None else conv_scales
    side_scale = side_scale if side_scales is None else side_scales
    if side_scales is None and side_scale == 0:
        side = None
    if input.dtype == torch.int8:
        if vect_c:
            input, side = unpack_quads(input), side if side is None else unpack_quads(side)
        sums = conv(input.double(), weight.double(), None, *geometry)  # exact for any int32 sum
        result = _fused_int8(sums, bias, side, (conv_scale, side_scale), activation == "relu")
        return pack_quads(result) if vect_c else result, None
    result = _affine(lambda b: conv(input, weight, b, *geometry), input.dtype, conv_scale, bias)
    if side is not None and side_scales is None:
        result.add_(side, alpha=side_scale)
    elif side is not None:
        result += side * side_scale
    output = activations.apply(activation, result, slope)
    if not keeps_argument:
        return output, None
    return output, result.clone() if output is result else result


def _through_prologue(input: Tensor, activation: str, slope: float, *per_channels: Any) -> Tensor:
    """`per_channels` are the scale, shift, centre, slopes and gains, or the first few of them."""
    scale, shift, centre, slopes, gains = (
        v if v is None else v.reshape(v.shape + (1,) * (input.dim() - 2))
        for v in (*per_channels, *[None] * (5 - len(per_channels)))
    )
    result = input if centre is None else input - centre
    result = result if scale is None else torch.addcmul(shift, result, scale)  # type: ignore[arg-type]
    result = activations.apply(activation, result, slope if slopes is None else slopes, gains)
    return result.to(input.dtype)


def chain_weight_grad(input: Tensor, grad: Tensor, *rest: Any) -> Tensor:
    return conv_weight_grad(_through_prologue(input, *rest[8:]), grad, *rest[:7])


def conv_chain(
    input: Tensor, weight: Tensor, bias: Tensor | None, side: Tensor | None, *rest: Any
) -> Tensor:
    conv_scale, input_scale, input_shift, *geometry, transposed, output_padding = rest[:10]
    input_activation, input_slope, activation, slope, side_comes_last = rest[10:15]
    prologue = input_activation, input_slope, input_scale, input_shift, *rest[17:20]
    input = _through_prologue(input, *prologue)

    def convolve(added: Tensor | None) -> Tensor:
        if transposed:
            return conv_transpose(input, weight, added, *geometry, output_padding)
        return conv(input, weight, added, *geometry)

    result = _affine(convolve, input.dtype, 1 if conv_scale is None else conv_scale, bias)
    if side is not None and not side_comes_last:
        result += side
    slopes = rest[22] if len(rest) > 22 else None
    result = activations.apply(activation, result, slope if slopes is None else slopes)
    return result.add_(side) if side is not None and side_comes_last else result


def moments(input: Tensor, groups: int, per_sample: bool) -> Tensor:
    grouped = input.float().reshape(len(input), groups, -1)
    variance, mean = torch.var_mean(grouped, [2] if per_sample else [0, 2], correction=0)
    return torch.stack([mean, variance]).view(2, -1, groups)


def epilogue_grad(
    grad: Tensor, saved: Tensor | None, activation: str, negative_slope: float, bias_grad: bool
) -> tuple[Tensor | None, Tensor | None]:
    if saved is not None:
        grad = activations.GRADIENTS[activation](grad, saved, negative_slope)
    wide = torch.promote_types(grad.dtype, torch.float32)
    sums = grad.sum([0, *range(2, grad.dim())], dtype=wide) if bias_grad else None
    return None if saved is None else grad, sums
