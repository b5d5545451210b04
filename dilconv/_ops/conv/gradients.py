"""The backward pass of every convolution op, on every route.

The three passes are bilinear and each one's derivatives are the other two, so this gives every
order.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from dilconv._ops import bound, route
from dilconv._ops.bound import Step
from dilconv._ops.conv import ops
from dilconv._ops.layout import dim_order_of

_INPUT, _WEIGHT, _OUTPUT = range(3)
# What each op's first two arguments and its result are to a forward convolution.
ROLES = {
    "conv": (_INPUT, _WEIGHT, _OUTPUT),
    "conv_transpose": (_OUTPUT, _WEIGHT, _INPUT),
    "conv_input_grad": (_OUTPUT, _WEIGHT, _INPUT),
    "conv_weight_grad": (_INPUT, _OUTPUT, _WEIGHT),
}
# The slots of the tensors that `gradients` takes, and of those that it returns.
_GRAD, _FIRST, _SECOND, _ACTIVATED, _OF_FIRST, _OF_SECOND, _OF_BIAS, _OF_ARGUMENT = range(8)


def overhang(arguments: Sequence[Any]) -> list[int]:
    """For `conv_transpose`: each whole stride of output padding has room for one more input."""
    return [extra // stride for extra, stride in zip(arguments[5], arguments[0], strict=False)]


def _steps(name: str, rest: tuple, layouts: tuple, wanted: tuple, epilogue: Any) -> list[Step]:
    *roles, made = ROLES[name]
    steps, geometry, of_bias = [], rest[:5], _OF_BIAS if wanted[2] else None
    if epilogue:
        writes: tuple = _OF_ARGUMENT, of_bias
        steps.append(Step(ops.epilogue_grad, (*epilogue, wanted[2]), (_GRAD, _ACTIVATED), writes))
    for this, other in ((0, 1), (1, 0)):
        if not wanted[this]:
            continue
        slots = {roles[other]: _FIRST + other, made: _OF_ARGUMENT if epilogue else _GRAD}
        writes = (_OF_FIRST + this,)
        if roles[this] == _OUTPUT:
            steps.append(Step(ops.conv, geometry, (slots[_INPUT], slots[_WEIGHT], None), writes))
            continue
        op = "conv_input_grad" if roles[this] == _INPUT else "conv_weight_grad"
        shape, strides = layouts[2 * this : 2 * this + 2]
        arguments = *geometry, shape, dim_order_of(shape, strides)
        steps.append(Step(getattr(ops, op), arguments, [slots[r] for r in ROLES[op][:2]], writes))
    if wanted[2] and not epilogue:
        steps.append(Step(ops.epilogue_grad, ("none", 0.0, True), (_GRAD, None), (None, of_bias)))
    return steps


@functools.lru_cache(maxsize=1024)
def _handle(*problem: Any) -> Any:
    return bound.bind(*_steps(*problem))


def gradients(
    ctx: Any, wanted: tuple, grad: Tensor, first: Any, second: Any, activated: Any = None
) -> tuple[Any, ...]:
    """Those of the two operands and the bias, as `wanted`, and of an activation's argument.

    `ctx` has `op_name`; `rest`, the op's arguments after its tensors, as tuples; and `layouts`,
    the shape and strides of each operand, which its gradient takes. An operand itself is needed
    only for the other's gradient. With `activated`, `ctx` also has `activation` and `slope`.
    """
    epilogue = None if activated is None else (ctx.activation, ctx.slope)
    if route.binds_gradients(grad):
        handle = _handle(ctx.op_name, ctx.rest, ctx.layouts, wanted, epilogue)
        return bound.run_tuple(grad, first, second, activated, handle.number)
    # An output without channels has none to match the bias's.
    wanted = wanted[0], wanted[1], wanted[2] and bool(grad.shape[1] != 0)
    steps = _steps(ctx.op_name, ctx.rest, ctx.layouts, wanted, epilogue)
    first, second = (each if each is None else each.conj() for each in (first, second))
    return bound.run_as_ops(steps, grad, first, second, activated)
