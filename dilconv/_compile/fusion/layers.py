"""Runs a convolution, a batch norm, a sum and an activation as one op.

A `Chain` reads the model's own layers on every call. `Chain.merged` makes a layer of folded
weights that can replace them.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dilconv import functional, nn
from dilconv._compile.fusion.statistics import RememberedScaleAndShift, scale_and_shift
from dilconv._convert.conversion import FUSED_LAYERS
from dilconv._ops.conv import activations
from dilconv._ops.descriptor import output_size, parse_geometry

_TRANSPOSED_LAYERS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# Each takes the convolution's result and the side input. A sum has its left operand's strides.
SUMS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "conv + side": operator.add,
    "side + conv": lambda result, side: side + result,
    "conv += side": operator.iadd,
}


def fold(conv: Any, norm: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of `norm(conv(x))`, rounded once, in new tensors."""
    weight, bias = conv.weight, conv.bias
    if norm is None:
        return weight.clone(), None if bias is None else bias.clone()
    scale, shift = scale_and_shift(weight, bias, norm)
    if conv.transposed:  # (in channels, out channels of one group, taps...)
        scale = scale.view(conv.groups, 1, -1).expand(-1, len(weight) // conv.groups, -1)
        scale = scale.flatten(0, 1)
    scale = scale.reshape(*scale.shape, *[1] * (weight.dim() - scale.dim()))
    # The weight's strides decide the result's memory format, so they carry over.
    return torch.empty_like(weight).copy_(weight * scale), shift.to(weight.dtype)


def _fits(conv: Any, input: Tensor, weight: Tensor, side: Any, sum: str) -> bool:
    """Whether the sum neither broadcasts nor promotes. A graph has no shapes to tell by."""
    # The tracer of torch.jit gives sizes as tensors, and would bake in the answer.
    if not isinstance(side, Tensor) or side.layout != torch.strided or torch.jit.is_tracing():
        return False
    rank = weight.dim() - 2
    geometry = parse_geometry(rank, conv.stride, conv.padding, conv.dilation, conv.groups)
    size = output_size(geometry, input.shape[-rank:], weight.shape[2:])
    device = input.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return (
        side.shape == (*input.shape[: -rank - 1], weight.shape[0], *size)
        and side.dtype == (torch.get_autocast_dtype(device) if autocast else input.dtype)
        and side.device == input.device
        and (sum != "side + conv" or all(stride != 0 for stride in side.stride()))
    )


def _laid_out_like(result: Tensor, side: Tensor) -> Tensor:
    if result.stride() == side.stride():
        return result
    twin = torch.empty_like(side)
    return result if result.stride() == twin.stride() else twin.copy_(result)


def _convolve(
    conv: Any,
    input: Tensor,
    operands: tuple[Tensor, Tensor | None, Tensor | float],
    side: Any,
    sum: str | None,
    activation: str,
    negative_slope: float,
) -> Tensor:
    """`conv` gives the geometry, and `operands` the weight, the bias and the scale."""
    weight, bias, scale = operands
    is_apart = sum is not None and not _fits(conv, input, weight, side, sum)
    input, padding = conv._padded(input, weight)
    result = functional.conv_bias_activation(
        *(input, weight, bias, conv.stride, padding, conv.dilation, conv.groups),
        activation=None if is_apart else activation,
        negative_slope=negative_slope,
        side_input=None if is_apart else side,
        conv_scale=scale,
    )
    if sum is not None and is_apart:
        return activations.apply(activation, SUMS[sum](result, side), negative_slope)
    return _laid_out_like(result, side) if sum == "side + conv" else result


def _convolve_transposed(conv: Any, input: Tensor, norm: Any) -> Tensor:
    geometry = conv.stride, conv.padding, conv.output_padding, conv.groups, conv.dilation
    return type(conv)._function(input, *fold(conv, norm), *geometry)


def placeholder_keys(weight: Tensor, bias: Tensor | None, prefix: str) -> dict[str, Tensor]:
    """Release 0.1.0 saved a residual layer's weights twice. The second keys stay, but empty."""
    names = ["weight"] if bias is None else ["weight", "bias"]
    return {f"{prefix}plain.{name}": weight.new_empty(0) for name in names}


def _add_placeholders(layer: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    weight = state.get(f"{prefix}conv.weight")
    if weight is not None and not isinstance(weight, torch.nn.Parameter):  # tracers ask for those
        state.update(placeholder_keys(weight, layer.conv.bias, prefix))


def _drop_placeholders(layer: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in ("weight", "bias"):
        state.pop(f"{prefix}plain.{name}", None)


class FusedResidual(torch.nn.Module):
    """`activation(conv(input) + side)`, in one pass when `side` is shaped like the result."""

    sum = "conv + side"

    def __init__(self, conv: Any, sum: str) -> None:
        super().__init__()
        self.conv, self.sum = conv, sum
        self.register_state_dict_post_hook(_add_placeholders)
        self.register_load_state_dict_pre_hook(_drop_placeholders)

    def forward(self, input: Tensor, side: Any) -> Tensor:
        conv, sum = self.conv, self.sum
        if _fits(conv, input, conv.weight, side, sum):
            result = conv(input, side)
            return _laid_out_like(result, side) if sum == "side + conv" else result
        operands = conv.weight, conv.bias, conv.conv_scale
        return _convolve(conv, input, operands, side, sum, conv.activation, conv.negative_slope)


@dataclasses.dataclass(frozen=True)
class Chain:
    """A convolution and what follows it. Any link after the first may be missing."""

    conv: Any
    norm: Any
    sum: str | None  # a key of SUMS
    activation: str
    negative_slope: float
    _scale_and_shift: Any = dataclasses.field(default_factory=RememberedScaleAndShift)

    def __call__(self, input: Tensor, side: Any = None) -> Tensor:
        conv, norm, finish = self.conv, self.norm, (self.activation, self.negative_slope)
        if norm is not None and not self._norm_folds(input):
            total = norm(conv(input))
            total = total if self.sum is None else SUMS[self.sum](total, side)
            return activations.apply(self.activation, total, self.negative_slope)
        if conv.transposed:
            return _convolve_transposed(conv, input, norm)
        weight, bias = conv.weight, conv.bias
        scale, bias = (1.0, bias) if norm is None else self._scale_and_shift(weight, bias, norm)
        return _convolve(conv, input, (weight, bias, scale), side, self.sum, *finish)

    def _norm_folds(self, input: Tensor) -> bool:
        conv, norm = self.conv, self.norm
        # A transposed convolution takes no scale, and a pass over its weight may be the longer one.
        is_eager = not torch.compiler.is_compiling() and not torch.jit.is_tracing()
        if conv.transposed and not (is_eager and conv.weight.numel() <= input.numel()):
            return False
        is_batched = input.dim() == conv._ndims + 2
        return is_batched and not norm.training and norm._buffers["running_mean"] is not None

    def merged(self) -> torch.nn.Module:
        conv = self.conv
        weight, bias = fold(conv, self.norm)
        names = ["stride", "padding", "dilation", "groups", "padding_mode"]
        keywords = {name: getattr(conv, name) for name in names}
        if conv.transposed:
            classes: Any = _TRANSPOSED_LAYERS
            keywords.update(output_padding=conv.output_padding)
        else:
            classes = FUSED_LAYERS
            keywords.update(activation=self.activation, negative_slope=self.negative_slope)
        channels = weight.shape[1] * conv.groups, weight.shape[0]
        layer = classes[weight.dim() - 3](
            *channels[:: -1 if conv.transposed else 1], weight.shape[2:], **keywords, device="meta"
        )
        layer.weight = torch.nn.Parameter(weight, requires_grad=False)
        layer.bias = None if bias is None else torch.nn.Parameter(bias, requires_grad=False)
        return layer if self.sum is None else FusedResidual(layer, self.sum)
