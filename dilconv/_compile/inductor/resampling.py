"""Interpolation one axis at a time, with a gradient that gathers.

Inductor's own reads every corner of every output through computed indices, and its gradient
scatters with atomic adds. Here each direction is a short weighted sum of whole rows.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dilconv._compile.inductor import lowering
from dilconv._passes import layout, nodes
from dilconv._runtime import private

_MOST_ENTRIES = 1 << 22  # of one axis's matrix, which is built to read ATen's weights off
_MOST_TERMS = 40  # the sum is unrolled
_MODES = {"nearest": "nearest", "bilinear": "linear", "trilinear": "linear"}

Table = tuple[list[list[int]], list[list[float]]]  # by term and result: index, weight


@torch.library.custom_op(layout.RESAMPLE, mutates_args=())
def resample(input: Tensor, indices: Tensor, weights: Tensor, axis: int) -> Tensor:
    """Along `axis`, result `i` is the sum over `t` of `weights[t, i] * input[indices[t, i]]`."""
    terms = input.movedim(axis, -1)[..., indices] * weights
    return _fake_resample(input, indices, weights, axis).copy_(terms.sum(-2).movedim(-1, axis))


@resample.register_fake
def _fake_resample(input: Tensor, indices: Tensor, weights: Tensor, axis: int) -> Tensor:
    shape = (*input.shape[:axis], indices.shape[1], *input.shape[axis + 1 :])
    return torch.empty_permuted(shape, nodes.order(input), dtype=input.dtype, device=input.device)


@lowering.register_lowering(torch.ops.dilconv.resample.default, type_promotion_kind=None)
def _lower_resample(input: Any, indices: Any, weights: Any, axis: int) -> Any:
    ops = private.inductor_virtualized.ops
    stored = lowering.in_memory(
        input, nodes.order(nodes.value(lowering.V.graph.current_node.args[0]))
    )
    load, load_index, load_weight = (each.make_loader() for each in (stored, indices, weights))
    shape, (terms, results) = list(input.get_size()), indices.get_size()

    def compute(position: list[Any]) -> Any:
        total = None
        for term in range(int(terms)):
            entry = [term, position[axis]]
            source = ops.indirect_indexing(load_index(entry), shape[axis], False, False)
            value = load([*position[:axis], source, *position[axis + 1 :]])
            value = ops.mul(value, load_weight(entry))
            total = value if total is None else ops.add(total, value)
        return total

    ranges = [*shape[:axis], results, *shape[axis + 1 :]]
    device, dtype = input.get_device(), input.get_dtype()
    return lowering.ir.Pointwise.create(device=device, dtype=dtype, inner_fn=compute, ranges=ranges)


def _table(matrix: Tensor) -> Table:
    """The non-zero entries of each row. Short rows repeat an index, with weight 0."""
    terms = int((matrix != 0).sum(1).max())
    indices = matrix.abs().topk(terms, 1).indices
    weights = matrix.gather(1, indices)
    return torch.where(weights == 0, indices[:, :1], indices).T.tolist(), weights.T.tolist()


def tables(input: Tensor, result: Tensor, given: dict[str, Any]) -> list[list[Table]] | None:
    """Forward and backward, for each axis of a call of `F.interpolate`. None leaves it alone."""
    sizes: Any = [[nodes.static(n) for n in t.shape[2:]] for t in (input, result)]
    if given["mode"] not in _MODES or given["antialias"] or given["recompute_scale_factor"]:
        return None
    if not (input.is_cpu and input.dtype == result.dtype == torch.float32):
        return None
    if not all(a and b and a <= b and a * b <= _MOST_ENTRIES for a, b in zip(*sizes, strict=True)):
        return None
    factors = nodes.per_axis(given["scale_factor"], len(sizes[0]))
    if not all(factor is None or isinstance(factor, int | float) for factor in factors):
        return None
    found = []
    for size, grown, factor in zip(*sizes, factors, strict=True):
        basis = torch.eye(size, dtype=input.dtype, device="cpu")[None]
        settings = _MODES[given["mode"]], given["align_corners"]
        matrix = F.interpolate(basis, None if factor else grown, factor, *settings)[0]
        found.append([_table(matrix.T), _table(matrix)])
    return found if all(len(back[0]) <= _MOST_TERMS for _, back in found) else None


def _apply(input: Tensor, table: Table, axis: int) -> Tensor:
    indices = torch.tensor(table[0], dtype=torch.int64, device="cpu")
    return resample(input, indices, torch.tensor(table[1], dtype=input.dtype, device="cpu"), axis)


class _Interpolation(torch.autograd.Function):
    """The innermost axis, which cannot be vectorised, goes while the tensor is smallest."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, found: list[list[Table]]) -> Tensor:
        ctx.found = found
        for axis in reversed(range(len(found))):
            input = _apply(input, found[axis][0], axis + 2)
        return input

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        for axis, (_, table) in enumerate(ctx.found):
            grad = _apply(grad, table, axis + 2)
        return grad, None


def interpolate(input: Tensor, found: list[list[Table]], order: list[int]) -> Tensor:
    """`order` is that of the eager result's axes in memory."""
    dense = _Interpolation.apply(input, found).permute(order).contiguous()
    return dense.permute([order.index(axis) for axis in range(len(order))])


@torch.library.custom_op(
    "dilconv::interpolate_in_aten", mutates_args=(), tags=[torch.Tag.needs_exact_strides]
)
def interpolate_in_aten(
    input: Tensor, grad: Tensor | None, factors: list[float], mode: str, align_corners: bool | None
) -> Tensor:
    """Hides from Inductor a resizing that it would round its own way. With `grad`, the gradient."""
    return _in_aten(input, grad, factors, mode, align_corners)


@interpolate_in_aten.register_fake
def _in_aten(
    input: Tensor, grad: Any, factors: list[float], mode: str, align_corners: Any
) -> Tensor:
    if grad is None:
        result = F.interpolate(input, None, factors, mode, align_corners)
    else:
        kind = "_upsample_nearest_exact" if mode == "nearest-exact" else f"upsample_{mode}"
        settings = factors if mode.startswith("nearest") else [bool(align_corners), *factors]
        backward = getattr(nodes.aten, f"{kind}{len(factors)}d_backward")
        result = backward(grad, grad.shape[2:], input.shape, *settings)
    return result.contiguous(memory_format=private.suggest_memory_format(input))


def _save_arguments(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.settings = inputs[2:]


interpolate_in_aten.register_autograd(
    lambda ctx, grad: (interpolate_in_aten(*ctx.saved_tensors, grad, *ctx.settings), *[None] * 4),
    setup_context=_save_arguments,
)
