"""Norms and their gradients, spelled with `moments`, sums and pointwise ops.

Each function takes the arguments of the ATen op that it is named for, and returns NotImplemented to
keep that op whole. A mean is subtracted first, since it may be far larger than the spread. Half
types are computed in float32, to which each op with a statistic promotes them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dilconv._passes import nodes
from dilconv._passes.affine import accumulator
from dilconv._passes.nodes import aten
from dilconv._runtime import private

COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.dim() - 2))


def _spread(values: Tensor, like: Tensor) -> Tensor:
    """From samples by groups, to one for each channel of each sample."""
    channels, groups = int(like.shape[1]), int(values.shape[-1])
    if 1 < groups < channels:
        values = values.reshape(-1, groups, 1).expand(-1, -1, channels // groups)
    return values.reshape(-1, channels if groups > 1 else 1, *[1] * (like.dim() - 2))


def _narrowed(result: Tensor, like: Tensor) -> Tensor:
    """Unlike `to`, this cast lets the engine skip the rounding."""
    same = result.dtype == like.dtype
    return result if same else nodes.prims.convert_element_type(result, like.dtype)


def _finished(result: Tensor, input: Tensor) -> Tensor:
    return _narrowed(result, input).contiguous(memory_format=private.suggest_memory_format(input))


def _has_moments(input: Tensor) -> bool:
    is_known = not nodes.has_data_dependent_size(input) and 3 <= input.dim() <= 5
    return is_known and nodes.is_computed(input) and nodes.static(input.numel()) != 0


def _normalised(
    input: Tensor, groups: int, per_sample: bool, weight: Any, bias: Any, eps: float
) -> tuple[Tensor, ...]:
    """With the means, the inverse deviations and the variances, as samples by groups."""
    moments = torch.ops.dilconv.moments(input, int(groups), per_sample)
    mean, variance = moments[0], moments[1]
    inverse = (variance + eps).rsqrt()
    centred, scale = input - _spread(mean, input), _spread(inverse, input)
    if weight is not None:
        scale = scale * _per_channel(weight, input)
    if bias is None:
        result = centred * scale
    else:
        result = torch.addcmul(_per_channel(bias, input), centred, scale)
    return _finished(result, input), mean, inverse, variance


def _gradients(
    grad: Tensor, input: Tensor, mean: Tensor, inverse: Tensor, weight: Any, **kind: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the input, the weight and the bias. One read takes both sums; a second uses them."""
    axes = [*range(2, input.dim())] if kind["per_sample"] else [0, *range(2, input.dim())]
    channels, groups = int(input.shape[1]), int(mean.shape[-1])
    centre, inverse = _spread(mean, input), _spread(inverse, input)
    plain = grad.sum(axes, keepdim=True, dtype=torch.float32)
    along = (grad * (input - centre)).sum(axes, keepdim=True) * inverse
    scale = inverse if weight is None else inverse * _per_channel(weight, input)

    def averaged(sums: Tensor) -> Tensor:
        sums = sums * scale
        if groups < channels:
            sums = _spread(sums.reshape(-1, groups, channels // groups).sum(2), input)
        return sums / -(math.prod(input.shape[axis] for axis in axes) * (channels // groups))

    if kind["uses_input"]:
        shift = torch.addcmul(averaged(plain), input - centre, averaged(along) * inverse)
        result = torch.addcmul(shift, grad, scale)
    else:
        result = grad * scale
    like = input if weight is None else weight
    weights = (x.sum(0) if kind["per_sample"] else x for x in (along, plain))
    return _narrowed(result, input), *(_narrowed(x.reshape(channels), like) for x in weights)  # type: ignore[return-value]


def _wanted(gradients: Sequence[Tensor], mask: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(x if is_wanted else None for x, is_wanted in zip(gradients, mask, strict=True))


def batch_norm_no_training(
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
    result = _finished(torch.addcmul(shift, input, scale), input)
    return result, mean.new_empty(0), mean.new_empty(0)


def batch_norm_no_stats(input: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    if not _has_moments(input):
        return NotImplemented
    result, mean, inverse, _ = _normalised(input, input.shape[1], False, weight, bias, rest[-1])
    return result, mean[0], inverse[0]


def batch_norm_functional(input: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    *running, is_training, momentum, eps = rest
    if not (is_training and _has_moments(input)):
        return NotImplemented
    result, mean, inverse, variance = _normalised(input, input.shape[1], False, weight, bias, eps)
    count = input.numel() // input.shape[1]
    mean, unbiased = mean[0], variance[0] * count / (count - 1)
    updated = (
        _narrowed(torch.add(new * momentum, old, alpha=1 - momentum), old)
        for old, new in zip(running, (mean, unbiased), strict=True)
    )
    return result, mean, inverse[0], *updated


def batch_norm_backward(grad: Tensor, input: Tensor, weight: Any, *rest: Any) -> Any:
    running_mean, running_variance, mean, inverse, is_training, eps, mask = rest
    if not _has_moments(input):
        return NotImplemented
    if not is_training:
        mean, inverse = running_mean.float(), (running_variance.float() + eps).rsqrt()
    found = _gradients(grad, input, mean, inverse, weight, per_sample=False, uses_input=is_training)
    return _wanted(found, mask)


def native_group_norm(input: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    *_, groups, eps = rest
    if not _has_moments(input):
        return NotImplemented
    return _normalised(input, groups, True, weight, bias, eps)[:3]


def group_norm_backward(grad: Tensor, input: Tensor, *rest: Any) -> Any:
    if not _has_moments(input):
        return NotImplemented
    return _wanted(_gradients(grad, input, *rest[:3], per_sample=True, uses_input=True), rest[-1])


def group_norm(
    input: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    found = native_group_norm(input, weight, bias, groups, eps)
    return found if found is NotImplemented else found[0]


def instance_norm(input: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    """ATen's merges batch and channels into one axis, which channels-last data cannot have."""
    mean, variance, uses_input, momentum, eps, _ = rest
    if not uses_input:
        stored = batch_norm_no_training(input, weight, bias, mean, variance, momentum, eps)
        return stored[0].contiguous()
    if mean is not None:  # it updates them, which only its own decomposition shows to a tracer
        return private.call_kernel(
            aten.instance_norm.default, COMPOSITE, input, weight, bias, *rest
        )
    if not _has_moments(input):
        return NotImplemented
    return torch.group_norm(input, int(input.shape[1]), weight, bias, eps).contiguous()


def _suits_layer_norm(input: Tensor) -> bool:
    is_known = not nodes.has_data_dependent_size(input)
    return is_known and nodes.is_computed(input) and nodes.static(input.numel()) != 0


def layer_norm(input: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    if not _suits_layer_norm(input):
        return NotImplemented
    axes = [*range(-len(shape), 0)]
    mean = input.mean(axes, keepdim=True, dtype=torch.float32)
    variance = (input - mean).square().sum(axes, keepdim=True) / math.prod(shape)
    inverse = (variance + eps).rsqrt()
    result = (input - mean) * inverse
    result = result if weight is None else result * weight
    return _narrowed(result if bias is None else result + bias, input).contiguous(), mean, inverse


def layer_norm_backward(grad: Tensor, input: Tensor, shape: list[int], *rest: Any) -> Any:
    mean, inverse, weight, bias, mask = rest
    if not _suits_layer_norm(input):
        return NotImplemented
    axes, count = [*range(-len(shape), 0)], math.prod(shape)

    def operands() -> tuple[Tensor, Tensor]:
        """Each pass computes its own, so that they are never stored."""
        return (input - mean) * inverse, grad if weight is None else grad * weight

    normed, weighted = operands()
    plain, along = (x.sum(axes, True, dtype=torch.float32) for x in (weighted, weighted * normed))
    own = [
        _narrowed(x.sum_to_size(shape), like) if like is not None else x
        for x, like in ((grad * normed, weight), (grad, bias))
    ]
    normed, weighted = operands()
    result = (weighted + torch.addcmul(plain / -count, normed, along / -count)) * inverse
    return _wanted([_narrowed(result, input), *own], mask)
