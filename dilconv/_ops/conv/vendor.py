"""The `vendor` algorithm: each pass on PyTorch's own kernels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dilconv._ops.conv import activations
from dilconv._ops.conv.problems import Epilogue, Problem
from dilconv._ops.layout import pack_quads, per_channel, unpack_quads
from dilconv._runtime.options import options

_HALVES = (torch.bfloat16, torch.float16)


def _has_amx(dtype: torch.dtype) -> bool:
    if dtype == torch.float16:
        return torch.cpu._is_amx_fp16_supported()
    return dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()


def _is_unsound(problem: Problem) -> bool:
    """oneDNN's dilated half-precision weight gradient can crash or return wrong values."""
    return (
        problem.pass_name == "weight_grad"
        and problem.device.type == "cpu"
        and problem.dtype in _HALVES
        and max(problem.descriptor.dilations) > 1
    )


def comes_first(problem: Problem) -> bool:
    """Whether rules prefer `vendor` to the native kernels."""
    if problem.device.type != "cpu":
        return problem.dtype != torch.int8
    return options.isa == "avx512" and _has_amx(problem.dtype) and not _is_unsound(problem)


def _bilinear(problem: Problem, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    """The pass on the two operands that it reads, in the order input, weight, output.

    PyTorch pads both sides alike. Padding more, by whole strides, only adds outputs at the ends,
    so the input is never copied.
    """
    strides, paddings, dilations, leftovers = [], [], [], []
    window = [slice(None), slice(None)]
    margins: list[int] = []
    for size, output, taps, stride, dilation, lo in problem.axes:
        span = (taps - 1) * dilation + 1
        hi = (output - 1) * stride + span - size - lo
        before = -(min(lo - hi, 0) // stride)
        padding = lo + before * stride
        last, leftover = divmod(size + 2 * padding - span, stride)
        strides.append(stride)
        paddings.append(padding)
        dilations.append(dilation)
        leftovers.append(leftover)
        window.append(slice(before, before + output))
        margins = [before, last + 1 - before - output, *margins]
    geometry = strides, paddings, dilations
    zeros, groups = [0] * len(strides), problem.descriptor.groups
    if problem.pass_name == "forward":
        result = torch.convolution(first, second, bias, *geometry, False, zeros, groups)
        return result[tuple(window)] if any(margins) else result
    grad = F.pad(second, margins) if any(margins) else second
    if problem.pass_name == "input_grad":
        return torch.convolution(grad, first, bias, *geometry, True, leftovers, groups)
    weight = torch.empty_permuted(
        problem.weight_shape, problem.result_order, dtype=first.dtype, device=first.device
    )
    return torch.ops.aten.convolution_backward(
        grad, first, weight, None, *geometry, False, zeros, groups, [False, True, False]
    )[1]


def _convolve(problem: Problem, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    if _is_unsound(problem):
        return _bilinear(problem, first.float(), second.float(), None)
    if not first.is_complex():
        return _bilinear(problem, first, second, bias)
    (a, b), (c, d) = (first.real, first.imag), (second.real, second.imag)
    ac, bd, ad, bc = (_bilinear(problem, *pair, None) for pair in ((a, c), (b, d), (a, d), (b, c)))
    result = torch.complex(ac - bd, ad + bc)
    return result if bias is None else result + per_channel(bias, result.dim())


def _fused_int8(problem: Problem, epilogue: Epilogue, operands: Sequence) -> Tensor:
    input, weight, _, bias, side, conv_scale, side_scale = operands
    if problem.vect_c:
        input = unpack_quads(input)
        side = side if side is None else unpack_quads(side)

    def scale(tensor: Tensor | None, number: float) -> Tensor:
        if tensor is None:
            return torch.tensor(number, dtype=torch.float32)
        return per_channel(tensor, input.dim())

    # float64 holds every int32 sum, and the product inside the fused multiply-add, exactly.
    result = _bilinear(problem, input.double(), weight.double(), None).round().float()
    result *= scale(conv_scale, epilogue.conv_scale)
    if side is not None:
        result = (side.double() * scale(side_scale, epilogue.side_scale).double() + result).float()
    if bias is not None:
        result += per_channel(bias, input.dim())
    result = result.round().clamp(0 if epilogue.activation == "relu" else -128, 127)
    return pack_quads(result) if problem.vect_c else result


def compute(problem: Problem, operands: Sequence) -> tuple[Tensor, Tensor | None]:
    """The result and any kept preactivation, in any layout and perhaps a wider dtype.

    `operands` are in the order of a native plan's buffers, with None for the result.
    """
    epilogue = problem.epilogue
    first, second = (tensor for tensor in operands[:3] if tensor is not None)
    if epilogue is None:
        return _convolve(problem, first, second, operands[3]), None
    if problem.dtype == torch.int8:
        return _fused_int8(problem, epilogue, operands), None
    bias, side, conv_scale, side_scale = operands[3:]
    if conv_scale is None and epilogue.conv_scale == 1:
        result = _convolve(problem, first, second, bias if bias is None else bias.to(first.dtype))
    else:
        result = _convolve(problem, first, second, None)
        ndim = result.dim()
        result *= epilogue.conv_scale if conv_scale is None else per_channel(conv_scale, ndim)
        if bias is not None:
            result += per_channel(bias, ndim)
    if side is not None and side_scale is None:
        result.add_(side, alpha=epilogue.side_scale)
    elif side is not None:
        result += side * side_scale
    output = activations.FUNCTIONS[epilogue.activation](result, epilogue.negative_slope)
    if not epilogue.keeps_preactivation:
        return output, None
    return output, result.clone() if output is result else result
