"""Each op in torch ops that torch's ONNX exporters turn into standard operators."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dilconv._ops import dispatch
from dilconv._ops.conv import activations, ops
from dilconv._ops.descriptor import resolve_pads
from dilconv._ops.layout import per_channel
from dilconv._ops.window.geometry import pool_axes
from dilconv._runtime import private

Sizes = Sequence[int]


def _sizes(shape: Sizes) -> Sizes:
    """Fixes sizes that the TorchScript exporter gives as tensors. Spatial ones must stay free."""
    return [int(size) if isinstance(size, Tensor) else size for size in shape]


def _pad(input: Tensor, pads: Sequence[Sequence[int]], value: float = 0) -> Tensor:
    return F.pad(input, [side for pair in reversed(pads) for side in pair], value=value)


def _conv(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    stride, _, dilation, groups, _ = geometry
    pads = resolve_pads(geometry, input.shape[2:], _sizes(weight.shape[2:]))
    padding = [lo for lo, _ in pads]
    if any(not isinstance(lo, int) or lo != hi for lo, hi in pads):
        input, padding = _pad(input, pads), [0] * len(pads)
    convolve = getattr(F, f"conv{len(stride)}d")
    return convolve(input, weight, bias, stride, padding, dilation, groups)


def _conv_transpose(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    stride, flat, dilation, groups, _, output_padding = geometry
    convolve = getattr(F, f"conv_transpose{len(stride)}d")
    even = flat[::2] == flat[1::2]
    if even and all(extra < s for extra, s in zip(output_padding, stride, strict=True)):
        return convolve(input, weight, bias, stride, flat[::2], output_padding, groups, dilation)
    # ONNX Runtime refuses an output padding of a stride or more.
    whole = convolve(input, weight, None, stride, 0, 0, groups, dilation)
    sides = zip(flat[::2], flat[1::2], output_padding, strict=True)
    result = _pad(whole, [(-lo, extra - hi) for lo, hi, extra in sides])
    return result if bias is None else result + per_channel(bias, result.dim())


def _conv_bias_activation(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    side: Tensor | None,
    conv_scales: Tensor | None,
    side_scales: Tensor | None,
    *rest: Any,
) -> tuple[Tensor, Tensor]:
    *geometry, activation, negative_slope, conv_scale, side_scale, vect_c, _ = rest
    if vect_c or not input.is_floating_point():
        raise NotImplementedError("conv_bias_activation has no ONNX form for int8 or NCHW_VECT_C")
    if conv_scales is not None:
        weight = weight * conv_scales.to(weight.dtype).view(-1, *[1] * (weight.dim() - 1))
    elif conv_scale != 1:
        weight = weight * conv_scale
    total = _conv(input, weight, None if bias is None else bias.to(input.dtype), *geometry)
    if side is not None and side_scales is not None:
        total = total + side * side_scales.to(side.dtype)
    elif side is not None and side_scale != 0:
        total = total + (side if side_scale == 1 else side * side_scale)
    return activations.apply(activation, total, negative_slope), total


def _conv_chain(*args: Any) -> Tensor:
    given = dict(
        zip((argument.name for argument in ops.conv_chain._schema.arguments), args, strict=False)
    )
    input, side = given["input"], given["side_input"]
    scale, shift, centre, slopes, gains = (
        v
        if (v := given.get(f"input_{name}")) is None
        else v.reshape(*v.shape, *[1] * (input.dim() - 2))
        for name in ("scale", "shift", "centre", "slopes", "gains")
    )
    result = input if centre is None else input - centre
    result = result if scale is None else result * scale + shift
    slopes = given["input_slope"] if slopes is None else slopes
    result = activations.apply(given["input_activation"], result, slopes, gains).to(input.dtype)
    geometry = [given[name] for name in ("stride", "padding", "dilation", "groups", "padding_rule")]
    if given["transposed"]:
        result = _conv_transpose(result, given["weight"], None, *geometry, given["output_padding"])
    else:
        result = _conv(result, given["weight"], None, *geometry)
    for name, combine in (("conv_scale", torch.mul), ("bias", torch.add)):
        result = (
            result
            if given[name] is None
            else combine(result, per_channel(given[name], input.dim()))
        )
    if side is not None and not given["side_after_activation"]:
        result, side = result + side, None
    slope = given["negative_slope"] if given.get("slope") is None else given["slope"]
    result = activations.apply(given["activation"], result, slope)
    return (result if side is None else result + side).to(input.dtype)


def _moments(input: Tensor, groups: int, per_sample: bool) -> Tensor:
    grouped, axes = input.reshape(input.shape[0], groups, -1), [2] if per_sample else [0, 2]
    mean = grouped.mean(axes, keepdim=True)
    return torch.stack([mean, (grouped - mean).square().mean(axes, keepdim=True)]).squeeze(-1)


def torch_pools_it(kernel: Sizes, padding: Sizes) -> bool:
    """Torch's pools refuse padding of over half the kernel."""
    return all(2 * pad <= taps for taps, pad in zip(kernel, padding, strict=True))


def _drop_late_windows(pooled: Tensor, input: Tensor, *pool: Any) -> Tensor:
    """Once padding is part of the input, `ceil_mode` would add windows that start inside it."""
    if not pool[-1]:
        return pooled
    axes = pool_axes(input.shape, *pool)
    for dim, axis in enumerate(axes, -len(axes)):
        pooled = pooled.narrow(dim, 0, axis.output)
    return pooled


def _max_pool(input: Tensor, *pool: Any, indices: bool = False) -> Any:
    kernel, stride, padding, dilation, ceil_mode = pool
    rank = len(kernel)
    stock = getattr(F, f"max_pool{rank}d")
    if torch_pools_it(kernel, padding):
        return stock(input, *pool, indices)
    pads = [(pad, pad) for pad in padding]
    result = stock(_pad(input, pads, -math.inf), kernel, stride, 0, dilation, ceil_mode, indices)
    if not indices:
        return _drop_late_windows(result, input, *pool)
    size = input.shape[-rank:]
    cells = _pad(torch.arange(math.prod(size), device=input.device).view(size), pads, -1)
    results = result[0], cells.flatten()[result[1]]
    return tuple(_drop_late_windows(each, input, *pool) for each in results)


def _avg_pool(input: Tensor, *arguments: Any) -> Tensor:
    *pool, count_include_pad, divisor = arguments
    kernel, stride, padding, dilation, ceil_mode = pool
    rank = len(kernel)
    if torch_pools_it(kernel, padding) and max(dilation) == 1 and divisor is None and not ceil_mode:
        stock = getattr(F, f"avg_pool{rank}d")
        return stock(input, kernel, stride, padding, ceil_mode, count_include_pad)

    def window_sums(values: Tensor, fill: float) -> Tensor:
        values = _pad(values, [(pad, pad) for pad in padding], fill)
        if ceil_mode:
            values = _pad(values, [(0, s - 1) for s in stride])
        (channels,) = _sizes([values.shape[-rank - 1]])
        ones = values.new_ones(channels, 1, *kernel)
        sums = getattr(F, f"conv{rank}d")(values, ones, None, stride, 0, dilation, channels)
        return _drop_late_windows(sums, input, *pool)

    if divisor is None:
        cells = input.new_ones(1, 1, *input.shape[-rank:])
        divisor = window_sums(cells, float(count_include_pad))[0].clamp(min=1)
    return window_sums(input, 0) / divisor


_LOWERINGS: dict[str, Callable[..., Any]] = {
    "dilconv::conv": _conv,
    "dilconv::conv_transpose": _conv_transpose,
    "dilconv::conv_bias_activation": _conv_bias_activation,
    "dilconv::conv_chain": _conv_chain,
    "dilconv::moments": _moments,
    "dilconv::max_pool": _max_pool,
    "dilconv::max_pool_with_indices": lambda *args: _max_pool(*args, indices=True),
    "dilconv::avg_pool": _avg_pool,
}


def lower(op: torch._ops.OpOverload, *args: Any) -> Any:
    if op.name() not in _LOWERINGS:
        raise NotImplementedError(f"{op.name()} has no ONNX form; {', '.join(_LOWERINGS)} do")
    return _LOWERINGS[op.name()](*args)


dispatch.register_onnx(lower)


def _lower_while_traced(op: Any, *args: Any) -> Any:
    """These ops have no derivatives, which is where the others are lowered."""
    if torch.onnx.is_in_onnx_export():
        return lower(op, *args)
    with private.below_autograd():
        return op(*args)


for _op in (ops.conv_chain, ops.moments):
    _op.py_impl(torch.DispatchKey.Autograd)(functools.partial(_lower_while_traced, _op))
