"""What tracing puts in place of some of ATen's ops, to suit the passes and the engine.

A function that returns NotImplemented keeps its op as it is.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from dilconv._passes import nodes, norms, resizing
from dilconv._passes.nodes import aten
from dilconv._runtime import private

_MOST_CLASSES = 1024  # of a one-hot code that is looked up in a square table


def _pad(input: Tensor, pad: list[int], mode: str = "constant", value: Any = None) -> Any:
    """ATen's circular padding is a series of writes in place."""
    if mode != "circular" or any(cells < 0 for cells in pad):
        return private.call_kernel(aten.pad.default, norms.COMPOSITE, input, pad, mode, value)
    for axis, (lo, hi) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        size = input.shape[-axis]
        ends = input.narrow(-axis, size - lo, lo), input.narrow(-axis, 0, hi)
        input = torch.cat([ends[0], input, ends[1]], -axis)
    return input.contiguous()


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """As a convolution of one tap, it gets our gradients, and what lies around folds into it."""
    is_plain = weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1])
    if not (is_plain and nodes.is_native(input) and input.layout == weight.layout == torch.strided):
        return NotImplemented
    if not 2 <= input.dim() <= 5 or nodes.has_data_dependent_size(input) or 0 in input.shape:
        return NotImplemented
    images = input if input.dim() > 2 else input[None]
    rank = images.dim() - 2
    convolve = getattr(torch, f"conv{rank}d")
    result = convolve(images.movedim(-1, 1), weight.reshape(*weight.shape, *[1] * rank), bias)
    return (result.movedim(1, -1) if input.dim() > 2 else result.squeeze(0).t()).contiguous()


def _one_hot(input: Tensor, num_classes: int = -1) -> Any:
    """A look-up checks its indices by itself, where ATen's form needs torch to assert them."""
    if not (input.is_cpu and input.dtype == torch.int64 and 0 < num_classes <= _MOST_CLASSES):
        return private.call_kernel(aten.one_hot.default, norms.COMPOSITE, input, num_classes)
    classes = torch.arange(num_classes, device="cpu")
    return aten.embedding((classes[:, None] == classes).float(), input).long()


def _slice_backward(grad: Tensor, shape: list[int], *place: Any) -> Tensor:
    zeros = torch.full(shape, 0, dtype=grad.dtype, device=grad.device)
    return (aten.slice_scatter if len(place) > 2 else aten.select_scatter)(zeros, grad, *place)


def _whole(*_: Any, **__: Any) -> Any:
    return NotImplemented


# The composite ops that have a native step, and that tracing would take apart.
WHOLE: dict[Any, Any] = dict.fromkeys(
    [
        *(aten.linear.default, aten.stft.default, aten.istft.default),
        *(getattr(aten, name).vec for name in resizing.MODES),
        *(getattr(aten, name).input for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")),
    ],
    _whole,
)
COMPOSITES: dict[Any, Any] = {
    aten.group_norm.default: norms.group_norm,
    aten.instance_norm.default: norms.instance_norm,
    aten.one_hot.default: _one_hot,
    aten.pad.default: _pad,
}
DECOMPOSITIONS: dict[Any, Any] = {
    aten._native_batch_norm_legit_no_training.default: norms.batch_norm_no_training,
    aten._native_batch_norm_legit.no_stats: norms.batch_norm_no_stats,
    aten._native_batch_norm_legit_functional.default: norms.batch_norm_functional,
}

# In training, autograd sees what replaces a composite op, and a decomposition comes after it.
TRAINING_COMPOSITES: dict[Any, Any] = {
    aten.instance_norm.default: norms.instance_norm,
    aten.linear.default: _linear,
    aten.pad.default: _pad,
    **{getattr(aten, n).vec: functools.partial(resizing.as_one_op, n) for n in resizing.MODES},
}
TRAINING_DECOMPOSITIONS: dict[Any, Any] = DECOMPOSITIONS | {
    aten.native_batch_norm_backward.default: norms.batch_norm_backward,
    aten.native_group_norm.default: norms.native_group_norm,
    aten.native_group_norm_backward.default: norms.group_norm_backward,
    aten.native_layer_norm.default: norms.layer_norm,
    aten.native_layer_norm_backward.default: norms.layer_norm_backward,
    aten.select_backward.default: _slice_backward,
    aten.slice_backward.default: _slice_backward,
}
