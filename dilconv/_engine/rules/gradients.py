"""The ops of a backward pass."""

from collections.abc import Callable
from typing import Any

from dilconv._engine import steps
from dilconv._engine.rules.arithmetic import register_formula, where_positive
from dilconv._engine.rules.table import Type, known, require_computed, require_floats, rule
from dilconv._engine.steps import Size, Value, apply, fold, narrow, require, reshape
from dilconv._runtime.library import native


def _through(activation: str, grad: Value, saved: Value, *slope: Any) -> Value:
    """`saved` is as csrc/core/functions.h says."""
    if activation == "relu" and saved.kind == "map":  # its argument has the same sign
        saved = saved.inputs[0] if native.FUNCTIONS[saved.numbers[0]] == "relu" else saved
    return apply(f"{activation}_grad", saved, grad, *slope)


def _threshold(grad: Value, x: Value, limit: float) -> Value:
    return _through("relu", grad, x if limit == 0 else x - limit)


def _hardtanh(grad: Value, x: Value, least: float, most: float) -> Value:
    if (least, most) == (0, 6):
        return _through("relu6", grad, x)
    return _threshold(_through("relu", grad, apply("subtract", most, x)), x, least)


def _elu(grad: Value, alpha: float, scale: float, input_scale: float, *saved: Any) -> Value:
    is_result, x = saved
    if is_result and (alpha, scale, input_scale) == (1, 1, 1):
        return _through("elu", grad, x)
    below = x + alpha * scale if is_result else apply("exp", x * input_scale) * (alpha * scale)
    return grad * where_positive(x, scale, below * input_scale)


def _softplus(grad: Value, x: Value, beta: float, threshold: float) -> Value:
    if (beta, threshold) == (1, 20):
        return _through("softplus", grad, x)
    return where_positive(x * beta - threshold, grad, _through("softplus", grad, x * beta))


def _plain(activation: str) -> Callable[..., Value]:
    return lambda grad, saved: _through(activation, grad, saved)


# Each takes the op's arguments in the order of its schema.
_FORMULAS: dict[str, Callable[..., Value]] = {
    **{n: _plain(n) for n in ("silu", "hardswish", "hardsigmoid", "mish", "sigmoid", "tanh")},
    "threshold": _threshold,
    "hardtanh": _hardtanh,
    "leaky_relu": lambda grad, x, slope, _: _through("leaky_relu", grad, x, slope),
    "elu": _elu,
    "gelu": lambda grad, x, form: _through("gelu" if form == "none" else "gelu_tanh", grad, x),
    "softplus": _softplus,
    "native_dropout": lambda grad, mask, scale: grad * mask * scale,
}
for _name, _formula in _FORMULAS.items():
    register_formula(f"{_name}_backward", _formula)


@rule("_prelu_kernel_backward")
def _prelu(grad_output: Value, self: Value, weight: Value, **_: Any) -> list[Value]:
    require_computed(grad_output, self, weight)
    return [
        _through("leaky_relu", grad_output, self, weight),
        _through("relu", self * grad_output, self * -1),
    ]


@rule("glu_backward")
def _glu(grad_output: Value, self: Value, dim: int, result: Type) -> Value:
    require_computed(result)
    half = grad_output.shape[dim]
    gate = apply("sigmoid", narrow(self, dim, half, half))
    gated = _through("sigmoid", grad_output * narrow(self, dim, 0, half), gate)
    return steps.concatenate([grad_output * gate, gated], dim)


def _with_added(x: Value, axis: int, parts: list[tuple[Size, Value]]) -> Value:
    """Each part is added from its position on. They are in order, and do not overlap."""
    pieces, end = [], 0
    for start, part in parts:
        pieces.append(narrow(x, axis, end, start - end))
        pieces.append(narrow(x, axis, start, part.shape[axis]) + part)
        end = start + part.shape[axis]
    return steps.concatenate([*pieces, narrow(x, axis, end, x.shape[axis] - end)], axis)


def _register_padding(kind: str) -> None:
    @rule(*(f"{kind}_pad{rank}d_backward" for rank in (1, 2, 3)))
    def lower(grad_output: Value, padding: list[Size], result: Type, **_: Any) -> Value:
        require_floats(result)
        require(min(known(padding)) >= 0, "it crops")
        x = grad_output
        for number, (lo, hi) in enumerate(zip(padding[::2], padding[1::2], strict=True)):
            axis = x.rank - 1 - number
            size, parts = result.shape[axis], []
            for start, count, is_last in (0, lo, False), (lo + size, hi, True):
                if count and kind == "reflection":
                    mirrored = narrow(x, axis, start + count - 1, count, -1)
                    parts.append((size - 1 - count if is_last else 1, mirrored))
                elif count:
                    total = fold("sum", narrow(x, axis, start, count), [axis])
                    parts.append((size - 1 if is_last else 0, total))
            x = narrow(x, axis, lo, size)
            are_apart = isinstance(size, int) and size >= lo + hi + 2
            for some in [parts] if are_apart else [[part] for part in parts]:
                x = _with_added(x, axis, some)
        return x


for _kind in ("reflection", "replication"):
    _register_padding(_kind)


@rule("epilogue_grad")
def _epilogue(grad: Value, saved: Any, activation: str, result: list[Type], **given: Any) -> Any:
    require_computed(grad)
    if saved:
        slope = [given["negative_slope"]] if activation == "leaky_relu" else []
        grad = _through(activation, grad, saved, *slope)
    sums = fold("sum", grad, [0, *range(2, grad.rank)])
    return [saved and grad, reshape(sums, result[1].shape) if given["bias_grad"] else None]


@rule("_softmax_backward_data")
def _softmax(grad_output: Value, output: Value, dim: int, result: Type, **_: Any) -> Value:
    require_computed(result)
    return output * (grad_output - fold("sum", grad_output * output, [dim]))


@rule("_log_softmax_backward_data")
def _log_softmax(grad_output: Value, output: Value, dim: int, result: Type, **_: Any) -> Value:
    require_computed(result)
    return grad_output - apply("exp", output) * fold("sum", grad_output, [dim])


@rule("_weight_norm_interface_backward")
def _weight_norm(result: list[Type], **given: Any) -> list[Value]:
    grad, v, g, norms, dim = given.values()
    require_computed(grad, v, g, norms)
    along = fold("sum", grad * v, [axis for axis in range(v.rank) if axis != dim % v.rank])
    norms = reshape(norms, along.shape)
    gain, along = reshape(g, norms.shape) / norms, along / norms
    return [
        apply("multiply_add", v, gain * along / norms * -1, grad * gain),
        reshape(along, result[1].shape),
    ]
