"""vmap rules. The mapped axis folds into the batch if the weights are shared, else into groups."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dilconv._ops import dispatch
from dilconv._ops.conv import ops

Dims = Sequence[Any]
_BATCH, _CHANNELS = 0, 1


def _fold(tensor: Tensor | None, dim: int | None, count: int, axis: int) -> Tensor | None:
    """Merges the mapped axis, repeating a tensor that has none, into the outside of `axis`."""
    if tensor is None:
        return None
    if dim is None:
        tensor, dim = tensor.expand(count, *tensor.shape), 0
    return tensor.movedim(dim, axis).flatten(axis, axis + 1)


def _unfold(tensor: Tensor, count: int, axis: int) -> tuple[Tensor, int | None]:
    return tensor.unflatten(axis, (count, tensor.shape[axis] // count)), axis


def _unfold_present(
    results: Sequence[Tensor], axes: Sequence[int | None], count: int
) -> tuple[tuple, tuple]:
    """Unfolds each of an op's results. An axis of None marks an empty placeholder."""
    pairs = [
        (result, None) if axis is None else _unfold(result, count, axis)
        for result, axis in zip(results, axes, strict=True)
    ]
    tensors, dims = zip(*pairs, strict=True)
    return tensors, dims


def _fold_arguments(
    count: int, dims: Dims, args: Sequence[Any], is_data: Sequence[bool], groups_at: int
) -> tuple[list[Any], int]:
    """Returns the folded arguments and the axis of the data that took the mapped one.

    `is_data` tells, for each leading tensor, an activation from a per-channel parameter.
    """
    shared = all(data or dim is None for data, dim in zip(is_data, dims, strict=False))
    axis = _BATCH if shared and not all(is_data) else _CHANNELS
    folded = list(args)
    for position, data in enumerate(is_data):
        if data or axis == _CHANNELS:
            folded[position] = _fold(args[position], dims[position], count, axis if data else 0)
    if axis == _CHANNELS:
        folded[groups_at] *= count
    return folded, axis


def _scaled_size(size: Sequence[int], axis: int, count: int) -> list[int]:
    return [n * count if a == axis else n for a, n in enumerate(size)]


def _conv_rule(op: dispatch.Op) -> Callable[..., Any]:
    def rule(count: int, dims: Dims, *args: Any) -> Any:
        folded, axis = _fold_arguments(count, dims, args, (True, False, False), groups_at=6)
        return _unfold(op(*folded), count, axis)

    return rule


def _input_grad_rule(count: int, dims: Dims, *args: Any) -> Any:
    (*folded, size, order), axis = _fold_arguments(count, dims, args, (True, False), groups_at=5)
    return _unfold(
        ops.conv_input_grad(*folded, _scaled_size(size, axis, count), order), count, axis
    )


def _weight_grad_rule(count: int, dims: Dims, *args: Any) -> Any:
    (*folded, size, order), _ = _fold_arguments(count, dims, args, (True, True), groups_at=5)
    return _unfold(ops.conv_weight_grad(*folded, _scaled_size(size, 0, count), order), count, 0)


def _fused_rule(count: int, dims: Dims, *args: Any) -> Any:
    keep = args[-1]
    if dims[5] is not None:  # the kernels take one side scale, so each slice is its own call
        slices = [
            [a.select(d, i) if isinstance(d, int) else a for a, d in zip(args, dims, strict=True)]
            for i in range(count)
        ]
        results = zip(*(ops.conv_bias_activation(*each) for each in slices), strict=True)
        return tuple(map(torch.stack, results)), (0, 0)
    weight, scales = args[1], args[4]
    if scales is not None and scales.dim() == (dims[4] is not None):  # one scale for all channels
        channels = weight.shape[1 if dims[1] == 0 else 0]
        scales = scales.to(weight.device).unsqueeze(-1).expand(*scales.shape, channels)
        args = (*args[:4], scales, *args[5:])
    is_data = True, False, False, True, False
    folded, axis = _fold_arguments(count, dims, args, is_data, groups_at=9)
    return _unfold_present(ops.conv_bias_activation(*folded), (axis, axis if keep else None), count)


def _epilogue_grad_rule(count: int, dims: Dims, grad: Tensor, saved: Any, *rest: Any) -> Any:
    pair = _fold(grad, dims[0], count, _CHANNELS), _fold(saved, dims[1], count, _CHANNELS)
    axes = None if saved is None else _CHANNELS, 0 if rest[-1] else None
    return _unfold_present(ops.epilogue_grad(*pair, *rest), axes, count)


def _register(op: dispatch.Op, rule: Callable[..., Any]) -> None:
    def mapped(info: Any, dims: Dims, *args: Any) -> Any:
        if info.batch_size != 0:
            return rule(info.batch_size, dims, *args)
        # There can be no zero groups: map over one slice of zeros, then drop it.
        ones = [
            a.sum(d, keepdim=True, dtype=a.dtype) if isinstance(d, int) else a
            for a, d in zip(args, dims, strict=True)
        ]
        results, axes = rule(1, dims, *ones)
        if isinstance(results, Tensor):
            return results.narrow(axes, 0, 0), axes
        pairs = zip(results, axes, strict=True)
        return tuple(t if axis is None else t.narrow(axis, 0, 0) for t, axis in pairs), axes

    dispatch.register_vmap(op, mapped)


_register(ops.conv, _conv_rule(ops.conv))
_register(ops.conv_transpose, _conv_rule(ops.conv_transpose))
_register(ops.conv_input_grad, _input_grad_rule)
_register(ops.conv_weight_grad, _weight_grad_rule)
_register(ops.conv_bias_activation, _fused_rule)
_register(ops.epilogue_grad, _epilogue_grad_rule)
