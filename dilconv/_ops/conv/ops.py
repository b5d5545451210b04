"""The schemas of the convolution ops, with their fake kernels, autocast and FLOP counts.

Saved programs name these schemas, so each may only gain trailing arguments with defaults.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from dilconv._ops import dispatch
from dilconv._ops.conv import kernels, problems

_GEOMETRY = "int[] stride, int[] padding, int[] dilation, int groups, str padding_rule"


def _define(
    schema: str,
    describe: Callable[..., problems.Problem],
    slots: Sequence[int | None],
    *,
    autocast: int,
    fused: bool = False,
) -> dispatch.Op:
    """`slots` locates a native plan's buffers among the arguments. See `kernels.Launch`."""

    def fake(*args: Any) -> Any:
        problem = describe(*args)
        result = torch.empty_permuted(
            problem.result_shape, problem.result_order, dtype=problem.dtype, device=problem.device
        )
        if problem.epilogue is None:
            return result
        kept = problem.epilogue.keeps_preactivation
        return result, torch.empty_like(result) if kept else result.new_empty(0)

    def count_flops(*args: Any, out_val: Any = None) -> int:
        problem = describe(*args)
        return 2 * math.prod(problem.output_shape) * math.prod(problem.weight_shape[1:])

    op = dispatch.define(schema, kernels.conv_kernel(describe, slots, fused=fused), fake)
    dispatch.register_autocast(op, autocast)
    register_flop_formula(op.overloadpacket, get_raw=True)(count_flops)
    return op


conv = _define(
    f"conv(Tensor input, Tensor weight, Tensor? bias, {_GEOMETRY}) -> Tensor",
    problems.describe_conv,
    (0, 1, None, 2),
    autocast=3,
)
conv_transpose = _define(
    f"conv_transpose(Tensor input, Tensor weight, Tensor? bias, {_GEOMETRY}, "
    "int[] output_padding) -> Tensor",
    problems.describe_conv,
    (None, 1, 0, 2),
    autocast=3,
)
# The gradients take the result's size, and its axes in memory from outermost to innermost.
conv_input_grad = _define(
    f"conv_input_grad(Tensor grad_output, Tensor weight, {_GEOMETRY}, "
    "SymInt[] input_size, int[] dim_order) -> Tensor",
    problems.describe_input_grad,
    (None, 1, 0),
    autocast=0,
)
conv_weight_grad = _define(
    f"conv_weight_grad(Tensor input, Tensor grad_output, {_GEOMETRY}, "
    "SymInt[] weight_size, int[] dim_order) -> Tensor",
    problems.describe_weight_grad,
    (0, None, 1),
    autocast=0,
)
# A scale's tensor replaces its number. The second result is the activation's argument, or empty.
conv_bias_activation = _define(
    "conv_bias_activation(Tensor input, Tensor weight, Tensor? bias, Tensor? side_input, "
    f"Tensor? conv_scale_tensor, Tensor? side_scale_tensor, {_GEOMETRY}, str activation, "
    "float negative_slope, float conv_scale, float side_scale, bool vect_c, "
    "bool keep_preactivation) -> (Tensor, Tensor)",
    problems.describe_fused,
    (0, 1, None, 2, 3, 4, 5),
    autocast=4,
    fused=True,
)


def _fake_epilogue_grad(
    grad: Tensor, saved: Tensor | None, activation: str, negative_slope: float, bias_grad: bool
) -> tuple[Tensor, Tensor]:
    order = problems.describe_epilogue_grad(grad, saved, activation)
    sums = grad.new_empty(grad.shape[1] if bias_grad else 0, dtype=problems.accumulator(grad.dtype))
    if saved is None:
        return grad.new_empty(0), sums
    return torch.empty_permuted(grad.shape, order, dtype=grad.dtype, device=grad.device), sums


# The gradient of the activation's argument, and its sum per channel. The first is empty without
# an activation, since it would be `grad` itself; the second is empty without `bias_grad`.
epilogue_grad = dispatch.define(
    "epilogue_grad(Tensor grad, Tensor? saved, str activation, float negative_slope, "
    "bool bias_grad) -> (Tensor, Tensor)",
    kernels.epilogue_grad,
    _fake_epilogue_grad,
)
