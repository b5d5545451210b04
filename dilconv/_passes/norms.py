"""Spellings of the norms that suit the other passes. Tracing puts them in place of ATen's."""

import torch
from torch import Tensor

from dilconv._passes.affine import accumulator


def stored_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """A batch norm in eval mode as one scale and shift, which fold or else take a single pass."""
    wide = accumulator(input.dtype)
    scale = (variance.to(wide) + eps).rsqrt()
    if weight is not None:
        scale = scale * weight.to(wide)
    shift = -mean.to(wide) * scale
    if bias is not None:
        shift = shift + bias.to(wide)
    shape = (-1, *[1] * (input.dim() - 2))
    if input.dtype == wide:
        result = torch.addcmul(shift.view(shape), input, scale.view(shape))
    else:
        result = (input * scale.view(shape) + shift.view(shape)).to(input.dtype)
    return result, mean.new_empty(0), mean.new_empty(0)
