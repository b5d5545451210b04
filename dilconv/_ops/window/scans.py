"""The scan ops of `torch.ops.dilconv` and their derivatives.

A running product's derivatives are linear recurrences, as are those of a linear recurrence. So
every order takes linear time, and none divides by an element.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dilconv._ops import dispatch
from dilconv._ops.dispatch import call
from dilconv._ops.window import vendor
from dilconv._ops.window.composed import Element, shift, widen
from dilconv._ops.window.ops import mapped_first

scan = dispatch.adopt("scan", vendor.scan)
linear_recurrence = dispatch.adopt("linear_recurrence", vendor.linear_recurrence)


def _register_vmap(op: dispatch.Op, count: int) -> None:
    def rule(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Tensor, int]:
        tensors = mapped_first(info.batch_size, dims, args[:count])
        shape = tensors[0].shape
        dispatch.validate(op, *[t.new_empty(shape[1:]) for t in tensors], *args[count:])
        if len(shape) == 1:
            tensors = [tensor[:, None] for tensor in tensors]
        dim = args[count] % (tensors[0].dim() - 1) + 1
        return op(*tensors, dim, *args[count + 1 :]).reshape(shape), 0

    dispatch.register_vmap(op, rule)


_register_vmap(scan, 1)
_register_vmap(linear_recurrence, 2)


def _previous(ctx: Any, tensor: Tensor) -> Tensor:
    return shift(tensor, ctx.dim, 0, -1 if ctx.reverse else 1)


def _following(ctx: Any, tensor: Tensor) -> Tensor:
    return shift(tensor, ctx.dim, 0, 1 if ctx.reverse else -1)


def _recur_backwards(ctx: Any, factors: Tensor, grad: Tensor) -> Tensor:
    return call(linear_recurrence, _following(ctx, factors).conj(), grad, ctx.dim, not ctx.reverse)


def _scan_save(ctx: Any, output: Tensor, input: Tensor, *args: Any) -> None:
    ctx.dim, ctx.reducer, ctx.exclusive, ctx.reverse = args
    if ctx.reducer == "prod":
        ctx.save_for_backward(input)
        ctx.save_for_forward(input)


def _scan_backward(ctx: Any, saved: Element, wanted: Any, grad: Tensor) -> list[Tensor]:
    if ctx.reducer == "sum":
        return [call(scan, grad, ctx.dim, "sum", ctx.exclusive, not ctx.reverse)]
    input, later = widen(saved[0]), widen(_following(ctx, grad) if ctx.exclusive else grad)
    before = call(scan, input, ctx.dim, "prod", True, ctx.reverse)
    return [(before.conj() * _recur_backwards(ctx, input, later)).to(grad.dtype)]


def _scan_tangent(ctx: Any, saved: Element, tangent: Tensor, *_: None) -> Tensor:
    if ctx.reducer == "sum":
        return scan(tangent, ctx.dim, "sum", ctx.exclusive, ctx.reverse)
    input = widen(saved[0])
    before = scan(input, ctx.dim, "prod", True, ctx.reverse)
    result = linear_recurrence(input, before * tangent, ctx.dim, ctx.reverse).to(tangent.dtype)
    return _previous(ctx, result) if ctx.exclusive else result


def _recurrence_save(ctx: Any, output: Tensor, factors: Tensor, terms: Tensor, *args: Any) -> None:
    ctx.dim, ctx.reverse = args
    ctx.save_for_backward(factors, output)
    ctx.save_for_forward(factors, output)


def _recurrence_backward(ctx: Any, saved: Element, wanted: Any, grad: Tensor) -> list[Any]:
    terms = _recur_backwards(ctx, saved[0], grad)
    return [terms * _previous(ctx, saved[1]).conj() if wanted[0] else None, terms]


def _recurrence_tangent(ctx: Any, saved: Element, factors: Any, terms: Any, *_: None) -> Tensor:
    if factors is not None:
        carried = factors * _previous(ctx, saved[1])
        terms = carried if terms is None else terms + carried
    return linear_recurrence(saved[0], terms, ctx.dim, ctx.reverse)


dispatch.register_derivatives(scan, _scan_save, _scan_backward, _scan_tangent)
dispatch.register_derivatives(
    linear_recurrence, _recurrence_save, _recurrence_backward, _recurrence_tangent
)
