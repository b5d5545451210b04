"""The window and pool ops, with their vmap rules. Their schemas are in csrc/torch/op.cpp."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dilconv._ops import dispatch
from dilconv._ops.window import vendor


def mapped_first(count: int, dims: Sequence[int | None], tensors: Sequence[Tensor]) -> list[Tensor]:
    """For vmap rules: the tensors with the mapped axis in front, repeating those that lack it."""
    return [
        tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, dims, strict=False)
    ]


def _adopt_reduction(name: str, on_vendor: Callable[..., Any]) -> dispatch.Op:
    op, has_init = dispatch.adopt(name, on_vendor), name.startswith("reduce_window")

    def vmap(info: Any, dims: Sequence[Any], operand: Tensor, *args: Any) -> Any:
        (operand,) = mapped_first(info.batch_size, dims, [operand])
        if has_init and dims[1] is not None:
            results = [op(x, init, *args[1:]) for x, init in zip(operand, args[0], strict=True)]
            if isinstance(results[0], Tensor):
                return torch.stack(results), 0
            return tuple(torch.stack(parts) for parts in zip(*results, strict=True)), (0, 0)
        result = op(operand, *args)
        return result, 0 if isinstance(result, Tensor) else (0, 0)

    dispatch.register_vmap(op, vmap)
    return op


reduce_window = _adopt_reduction("reduce_window", vendor.reduce_window)
reduce_window_with_indices = _adopt_reduction(
    "reduce_window_with_indices", vendor.reduce_window_with_indices
)
max_pool = _adopt_reduction("max_pool", vendor.max_pool)
max_pool_with_indices = _adopt_reduction("max_pool_with_indices", vendor.max_pool_with_indices)
avg_pool = _adopt_reduction("avg_pool", vendor.avg_pool)
avg_pool_backward = _adopt_reduction("avg_pool_backward", vendor.avg_pool_backward)
window_scatter = dispatch.adopt("window_scatter", vendor.window_scatter)


def _vmap_scatter(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Tensor, int]:
    return window_scatter(*mapped_first(info.batch_size, dims, args[:2]), *args[2:]), 0


dispatch.register_vmap(window_scatter, _vmap_scatter)
