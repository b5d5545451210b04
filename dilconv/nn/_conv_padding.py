"""The padding that layers work out from their input's size. Each is one node under torch.fx."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dilconv._ops.arguments import ArgumentError, per_axis
from dilconv._ops.descriptor import Padding, PerAxis, parse_geometry, resolve_pads
from dilconv._ops.dispatch import overridable


@overridable
def pad_input(
    input: Tensor, weight: Tensor, stride: PerAxis, padding: Padding, dilation: PerAxis, mode: str
) -> Tensor:
    """A convolution's padding, filled by a `padding_mode` other than zeros."""
    ndims = weight.dim() - 2
    if input.dim() not in (ndims + 1, ndims + 2):
        raise ArgumentError(
            f"input must have {ndims + 1} or {ndims + 2} axes, got shape {tuple(input.shape)}"
        )
    sizes = input.shape[-ndims:]
    pads = resolve_pads(
        parse_geometry(ndims, stride, padding, dilation, 1), sizes, weight.shape[2:]
    )
    # A trace must serve other sizes too.
    wraps_once = (pad <= sizes[axis] for axis in range(ndims) for pad in pads[axis])
    if mode != "circular" or (not torch.jit.is_tracing() and all(wraps_once)):
        return F.pad(input, [pad for pair in pads[::-1] for pad in pair], mode)
    for axis, (lo, hi) in enumerate(pads):  # torch wraps around at most once
        cells = torch.arange(-lo, sizes[axis] + hi, device=input.device) % sizes[axis]
        input = input.index_select(axis - ndims, cells)
    return input


@overridable
def output_padding_for(
    output_size: Sequence[int] | None,
    input: Tensor,
    weight: Tensor,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    default: PerAxis,
) -> PerAxis:
    """The output padding that gives a transposed convolution `output_size`, if that is not None."""
    if output_size is None:
        return default
    ndims = weight.dim() - 2
    if len(output_size) not in (ndims, input.dim()):
        raise ArgumentError(
            f"output_size must have {ndims} or {input.dim()} entries, got {output_size}"
        )
    strides, flat, dilations, _, _ = parse_geometry(ndims, stride, padding, dilation, 1)
    extra = []
    for axis in range(ndims):
        least = (input.shape[axis - ndims] - 1) * strides[axis] + 1
        least += (
            (weight.shape[axis + 2] - 1) * dilations[axis] - flat[2 * axis] - flat[2 * axis + 1]
        )
        extra.append(output_size[axis - ndims] - least)
        if not 0 <= extra[axis] < strides[axis]:
            raise ArgumentError(
                f"output_size {output_size} must be from {least} to {least + strides[axis] - 1} "
                f"on spatial axis {axis}, for input {tuple(input.shape)}"
            )
    return per_axis("output_size", extra, ndims)
