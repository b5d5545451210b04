"""The window and pool ops of `torch.ops.dilconv`, with their fake kernels and vmap rules.

Geometry describes the last axes of a tensor; any before them are a batch. An index counts through
the described axes in row-major order, and is -1 where no element won.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dilconv._ops import dispatch
from dilconv._ops.window import kernels, problems
from dilconv._ops.window.geometry import Sizes, result_shape
from dilconv._ops.window.problems import Reduction

# `padding` is (lo, hi) for each axis in turn.
_WINDOW = (
    "SymInt[] window_dimensions, SymInt[] window_strides, int[] base_dilations, "
    "int[] window_dilations, SymInt[] padding"
)
_REDUCE = f"(Tensor operand, Tensor init, str reducer, {_WINDOW}, bool same)"
_POOL = "SymInt[] kernel_size, SymInt[] stride, SymInt[] padding, int[] dilation, bool ceil_mode"
_AVERAGE = f"{_POOL}, bool count_include_pad, int? divisor_override"


def empty_result(like: Tensor, shape: Sizes, channels_last: bool) -> Tensor:
    return like.new_empty_strided(shape, problems.result_strides(shape, channels_last))


def mapped_first(count: int, dims: Sequence[int | None], tensors: Sequence[Tensor]) -> list[Tensor]:
    """For vmap rules: the tensors with the mapped axis in front, repeating those that lack it."""
    return [
        tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, dims, strict=False)
    ]


def _define_reduction(schema: str, describe: Callable[..., Reduction]) -> dispatch.Op:
    name, has_init = schema.partition("(")[0], "Tensor init" in schema

    def split(operand: Tensor, args: Sequence[Any]) -> tuple[Tensor | None, Sequence[Any]]:
        if not has_init:
            return None, args
        problems.require_alike("init", args[0], (), operand.dtype, operand)
        return args[0], args[1:]

    def kernel(operand: Tensor, *args: Any) -> Any:
        if name == "avg_pool" and not operand.is_floating_point():
            return kernels.integer_average(operand, args)
        return kernels.reduce(name, describe, operand, *split(operand, args))

    def fake(operand: Tensor, *args: Any) -> Any:
        problem = describe(operand, *split(operand, args)[1])
        shape = result_shape(operand.shape, problem.axes)
        result = empty_result(operand, shape, problem.channels_last)
        if not problem.with_indices:
            return result
        return result, result.new_empty_strided(shape, result.stride(), dtype=torch.int64)

    def vmap(info: Any, dims: Sequence[Any], operand: Tensor, *args: Any) -> Any:
        (operand,) = mapped_first(info.batch_size, dims, [operand])
        if has_init and dims[1] is not None:
            results = [op(x, init, *args[1:]) for x, init in zip(operand, args[0], strict=True)]
            if isinstance(results[0], Tensor):
                return torch.stack(results), 0
            return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), (0, 0)
        result = op(operand, *args)
        return result, 0 if isinstance(result, Tensor) else (0, 0)

    op = dispatch.define(schema, kernel, fake)
    dispatch.register_vmap(op, vmap)
    return op


reduce_window = _define_reduction(f"reduce_window{_REDUCE} -> Tensor", problems.reduce_window)
reduce_window_with_indices = _define_reduction(
    f"reduce_window_with_indices{_REDUCE} -> (Tensor, Tensor)", problems.reduce_window_with_indices
)
max_pool = _define_reduction(f"max_pool(Tensor input, {_POOL}) -> Tensor", problems.max_pool)
max_pool_with_indices = _define_reduction(
    f"max_pool_with_indices(Tensor input, {_POOL}) -> (Tensor, Tensor)",
    problems.max_pool_with_indices,
)
avg_pool = _define_reduction(f"avg_pool(Tensor input, {_AVERAGE}) -> Tensor", problems.avg_pool)
avg_pool_backward = _define_reduction(
    "avg_pool_backward(Tensor grad, SymInt[] input_size, bool channels_last, "
    f"{_AVERAGE}) -> Tensor",
    problems.avg_pool_backward,
)


def _fake_scatter(values: Tensor, indices: Tensor, input_size: Sizes, *window: Sizes) -> Tensor:
    axes = problems.window_scatter(values, indices, input_size, *window)
    shape = (*values.shape[: values.dim() - len(axes)], *input_size)
    return empty_result(values, shape, problems.prefers_channels_last(indices))


def _vmap_scatter(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Tensor, int]:
    return window_scatter(*mapped_first(info.batch_size, dims, args[:2]), *args[2:]), 0


# Adds each value to the input cell that its index names: the gradient of max and min.
window_scatter = dispatch.define(
    f"window_scatter(Tensor values, Tensor indices, SymInt[] input_size, {_WINDOW}) -> Tensor",
    kernels.scatter,
    _fake_scatter,
)
dispatch.register_vmap(window_scatter, _vmap_scatter)
