"""What tracing puts in place of some of ATen's ops, to suit the passes and the engine.

A function that returns NotImplemented keeps its op whole.
"""

from typing import Any

import torch
from torch import Tensor

from dilconv._passes import nodes
from dilconv._passes.affine import accumulator
from dilconv._passes.nodes import aten
from dilconv._runtime import private


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.dim() - 2))


def _stored_batch_norm(
    input: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """One scale and shift, as ATen's own kernel has it. They fold, or else take a single pass."""
    wide = accumulator(input.dtype)
    scale = (_per_channel(variance, input).to(wide) + eps).rsqrt()
    if weight is not None:
        scale = scale * _per_channel(weight, input).to(wide)
    shift = -_per_channel(mean, input).to(wide) * scale
    if bias is not None:
        shift = shift + _per_channel(bias, input).to(wide)
    if input.dtype == wide:
        result = torch.addcmul(shift, input, scale)
    else:
        result = (input * scale + shift).to(input.dtype)
    return result, mean.new_empty(0), mean.new_empty(0)


def _has_moments(input: Tensor) -> bool:
    is_known = not nodes.has_data_dependent_size(input) and 3 <= input.dim() <= 5
    return is_known and nodes.is_native(input) and nodes.static(input.numel()) != 0


def _normalised(
    input: Tensor, groups: int, per_sample: bool, weight: Any, bias: Any, eps: float
) -> Tensor:
    """The mean is subtracted first, since it may be far larger than the spread."""
    moments, channels = torch.ops.dilconv.moments(input, groups, per_sample), int(input.shape[1])

    def spread(values: Tensor) -> Tensor:
        each = values[:, :, None].expand(-1, -1, channels // groups)
        return each.reshape(-1, channels, *[1] * (input.dim() - 2))

    centred, scale = input - spread(moments[0]), spread((moments[1] + eps).rsqrt())
    if weight is not None:
        scale = scale * _per_channel(weight, input)
    if bias is None:
        return centred * scale
    return torch.addcmul(_per_channel(bias, input), centred, scale)


def _group_norm(
    input: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    if not _has_moments(input):
        return NotImplemented
    result = _normalised(input, int(groups), True, weight, bias, eps)
    return result.contiguous(memory_format=private.suggest_memory_format(input))


def _instance_norm(
    input: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
) -> Any:
    uses_input, momentum, eps, _ = rest
    if not uses_input:
        return _stored_batch_norm(input, weight, bias, mean, variance, momentum, eps)[
            0
        ].contiguous()
    if mean is not None:  # it updates them, which only its own decomposition shows to a tracer
        return aten.instance_norm.default._op_dk(
            _COMPOSITE, input, weight, bias, mean, variance, *rest
        )
    if not _has_moments(input):
        return NotImplemented
    return _normalised(input, int(input.shape[1]), True, weight, bias, eps).contiguous()


def _batch_norm_of_input(input: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    if not _has_moments(input):
        return NotImplemented
    result = _normalised(input, int(input.shape[1]), False, weight, bias, rest[-1])
    return result, input.new_empty(0), input.new_empty(0)


def _pad(input: Tensor, pad: list[int], mode: str = "constant", value: Any = None) -> Any:
    """ATen's circular padding is a series of writes in place."""
    if mode != "circular" or any(cells < 0 for cells in pad):
        return aten.pad.default._op_dk(_COMPOSITE, input, pad, mode, value)
    for axis, (lo, hi) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        size = input.shape[-axis]
        ends = input.narrow(-axis, size - lo, lo), input.narrow(-axis, 0, hi)
        input = torch.cat([ends[0], input, ends[1]], -axis)
    return input.contiguous()


def _whole(*_: Any, **__: Any) -> Any:
    return NotImplemented


_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_RESIZINGS = (
    *(
        f"{kind}{rank}d"
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in (1, 2, 3)
    ),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
)
# The composite ops that have a native step, and that tracing would take apart.
WHOLE: dict[Any, Any] = dict.fromkeys(
    [
        *(aten.linear.default, aten.stft.default, aten.istft.default),
        *(getattr(aten, name).vec for name in _RESIZINGS),
        *(getattr(aten, name).input for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")),
    ],
    _whole,
)
COMPOSITES: dict[Any, Any] = {
    aten.group_norm.default: _group_norm,
    aten.instance_norm.default: _instance_norm,
    aten.pad.default: _pad,
}
DECOMPOSITIONS: dict[Any, Any] = {
    aten._native_batch_norm_legit_no_training.default: _stored_batch_norm,
    aten._native_batch_norm_legit.no_stats: _batch_norm_of_input,
}
