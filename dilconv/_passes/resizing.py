"""Resizing as one op in both directions, and the cases on which ATen's own kernels disagree."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from dilconv._runtime import private

# By ATen's op.
MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest_exact" for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
    "upsample_bicubic2d": "cubic",
}


def is_ambiguous(sizes: Sequence[Any], factors: Sequence[Any] | None) -> bool:
    """Where a fractional factor leaves an axis as long as it was, or twice as long, some kernels
    take it for 1 or 2. Which of them runs depends on the strides, the sizes and the threads.
    """
    return any(
        not isinstance(factor, int | float)
        or (
            1 < factor < 3
            and factor != 2
            and not statically_known_true(size > math.floor(1 / (factor % 1) - 1e-9))
        )
        for size, factor in zip(sizes[::-1], (factors or ())[::-1], strict=False)
        if factor is not None
    )


@torch.library.custom_op(
    "dilconv::interpolate", mutates_args=(), tags=[torch.Tag.needs_exact_strides]
)
def interpolate(
    input: Tensor,
    op: str,
    size: list[int],
    factors: list[float] | None,
    align_corners: bool,
    is_gradient: bool,
) -> Tensor:
    """ATen's `op`, or its gradient, to this size. Tracing would take ATen's own apart."""
    settings = [] if "nearest" in op else [align_corners]
    if is_gradient:
        shapes = input.shape[2:], [*input.shape[:2], *size]
        result = getattr(torch.ops.aten, f"{op}_backward")(
            input, *shapes, *settings, *factors or ()
        )
    else:
        result = getattr(torch.ops.aten, op).vec(
            input, None if factors else size, *settings, factors
        )
    return result.contiguous(memory_format=private.suggest_memory_format(input))


@interpolate.register_fake
def _result(input: Tensor, op: str, size: list[int], *_: Any) -> Tensor:
    settings: Any = {"dtype": input.dtype, "memory_format": private.suggest_memory_format(input)}
    return torch.empty(*input.shape[:2], *size, device=input.device, **settings)


def _keep_arguments(ctx: Any, inputs: Any, output: Tensor) -> None:
    input, op, _, factors, align_corners, is_gradient = inputs
    ctx.arguments = op, list(input.shape[2:]), factors, align_corners, not is_gradient


interpolate.register_autograd(
    lambda ctx, grad: (interpolate(grad, *ctx.arguments), *[None] * 5),
    setup_context=_keep_arguments,
)


def as_one_op(op: str, input: Tensor, size: Any, *rest: Any, if_ambiguous: bool = False) -> Any:
    """Takes the arguments of ATen's `op.vec`."""
    *settings, factors = rest
    if not (input.is_cpu and input.is_floating_point()) or 0 in input.shape:
        return NotImplemented
    if not all(isinstance(factor, int | float) for factor in factors or ()):
        return NotImplemented
    if if_ambiguous and not is_ambiguous(input.shape, factors):
        return NotImplemented
    size = size or [
        n * int(factor) if factor == int(factor) else torch.sym_int(n * factor)
        for n, factor in zip(input.shape[2:], factors, strict=True)
    ]
    return interpolate(input, op, size, factors, any(settings), False)
