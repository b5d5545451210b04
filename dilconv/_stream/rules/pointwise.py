"""Functions of each element."""

import math
from collections.abc import Callable
from typing import Any

import torch

from dilconv._stream.builder import Frames
from dilconv._stream.call import Call, rule

_UNARY = (
    *("relu", "abs", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "erf", "tanh"),
    *("floor", "round", "sign", "sigmoid", "silu", "mish", "hardswish", "hardsigmoid"),
)
_BINARY = {
    **{"add": "add", "sub": "subtract", "rsub": "subtract", "mul": "multiply", "div": "divide"},
    **{"maximum": "maximum", "minimum": "minimum", "atan2": "atan2"},
}
_COMPARISONS = {"gt": "greater", "lt": "greater", "ge": "at_least", "le": "at_least"}

Lowering = Callable[[Call], Frames | None]


def _on_wide_types(*names: str) -> Callable[[Lowering], object]:
    """Narrow integers wrap around, so torch computes those."""

    def register(function: Lowering) -> object:
        def lower(call: Call) -> Frames | None:
            is_wide = call.dtype.is_floating_point or call.dtype == torch.int64
            return function(call) if is_wide else None

        return rule(*names)(lower)

    return register


def _truncated(call: Call, x: Frames) -> Frames:
    apply = call.builder.map
    return apply("multiply", apply("floor", apply("abs", x)), apply("sign", x))


def _negated(call: Call, x: Frames) -> Frames:
    return call.builder.map("equal", x, 0)


@rule("_to_copy")
def convert(call: Call) -> Frames | None:
    """Every signal is held in the stream's one floating type, so only a narrowing does anything."""
    x, before, after = call["self"], call.node.arguments["self"].dtype, call.dtype
    if after == torch.bool:
        return _negated(call, _negated(call, x))
    if not before.is_floating_point:
        return x if after in (torch.int64, torch.float32, torch.float64) else None
    if after == torch.int64:
        return _truncated(call, x)
    return x if after.is_floating_point and after.itemsize > before.itemsize else None


@_on_wide_types(*_UNARY)
def unary(call: Call) -> Frames | None:
    return None if call["decimals"] else call.builder.map(call.node.name, call["self"])


@_on_wide_types(*_BINARY, "floor_divide", "remainder")
def binary(call: Call) -> Frames | None:
    builder, name, alpha = call.builder, call.node.name, call["alpha"]
    x, other = (call["other"], call["self"]) if name == "rsub" else (call["self"], call["other"])
    if call["rounding_mode"] or name not in _BINARY:
        is_power_of_two = isinstance(other, int | float) and math.frexp(other)[0] == 0.5
        is_exact = is_power_of_two and other >= 1 and name == "remainder"
        if call.dtype.is_floating_point and not is_exact:
            return None  # the quotient may round to the next integer
        quotient = builder.map("divide", x, other)
        if call["rounding_mode"] == "trunc":
            return _truncated(call, quotient)
        whole = builder.map("floor", quotient)
        if name != "remainder":
            return whole
        return builder.map("subtract", x, builder.map("multiply", whole, other))
    if alpha not in (None, 1):
        other = (
            builder.map("multiply", other, alpha)
            if isinstance(other, Frames)
            else builder.derive(lambda fixed: fixed * alpha, other)
        )
    return builder.map(_BINARY[name], x, other)


@rule(*_COMPARISONS, "eq", "ne")
def compare(call: Call) -> Frames:
    name, edges = call.node.name, call.node.edges()
    dtype = max((edge.dtype for edge in edges), key=lambda t: (t.is_floating_point, t.itemsize))

    def rounded(x: Any) -> Any:  # as torch rounds a number to the tensor's type
        is_real = isinstance(x, float) and dtype.is_floating_point
        return torch.tensor(x, dtype=dtype) if is_real else x

    operands = [rounded(call["self"]), rounded(call["other"])][:: -1 if name[0] == "l" else 1]
    y = call.builder.map(_COMPARISONS.get(name, "equal"), *operands)
    return _negated(call, y) if name == "ne" else y


@rule("bitwise_not", "bitwise_and", "bitwise_or", "logical_not", "logical_and", "logical_or")
def logic(call: Call) -> Frames | None:
    if any(edge.dtype != torch.bool for edge in call.node.edges()) or call.dtype != torch.bool:
        return None
    if call.node.name.endswith("not"):
        return _negated(call, call["self"])
    function = "minimum" if call.node.name.endswith("and") else "maximum"
    return call.builder.map(function, call["self"], call["other"])


@_on_wide_types("where", "masked_fill")
def select(call: Call) -> Frames:
    names = ("mask", "value", "self") if "mask" in call.values else ("condition", "self", "other")
    return call.builder.map("select", *(call[name] for name in names))


@_on_wide_types("neg", "ceil", "trunc", "reciprocal", "log2", "log10")
def derived(call: Call) -> Frames:
    x, name, apply = call["self"], call.node.name, call.builder.map
    if name == "trunc":
        return _truncated(call, x)
    if name == "reciprocal":
        return apply("divide", 1, x)
    if name.startswith("log"):
        return apply("divide", apply("log", x), math.log(int(name[3:])))
    y = apply("multiply", x, -1)
    return y if name == "neg" else apply("multiply", apply("floor", y), -1)


@rule("hypot")
def hypot(call: Call) -> Frames:
    """Through the ratio of the sides, since their squares may leave the type's range."""
    apply = call.builder.map
    sides = [
        apply("abs", x) if isinstance(x, Frames) else call.builder.derive(torch.abs, x)
        for x in (call["self"], call["other"])
    ]
    long, short = apply("maximum", *sides), apply("minimum", *sides)
    ratio = apply("select", apply("equal", short, long), 1, apply("divide", short, long))
    return apply("multiply", apply("sqrt", apply("multiply_add", ratio, ratio, 1)), long)


@rule("pow")
def power(call: Call) -> Frames | None:
    x, exponent, apply = call["self"], call["exponent"], call.builder.map
    if not call.dtype.is_floating_point:
        return None
    if isinstance(exponent, int | float) and exponent in (0.5, 2, 3):
        y = apply("sqrt" if exponent == 0.5 else "square", x)
        return apply("multiply", y, x) if exponent == 3 else y
    return apply("power", x, exponent)


@_on_wide_types("clamp", "clamp_min", "clamp_max", "hardtanh")
def clamp(call: Call) -> Frames | None:
    x, suffix = call["self"], "_val" if call.node.name == "hardtanh" else ""
    if not isinstance(x, Frames):
        return None
    for function, bound in ("maximum", call["min" + suffix]), ("minimum", call["max" + suffix]):
        x = x if bound is None else call.builder.map(function, x, bound)
    return x


@_on_wide_types("leaky_relu", "_prelu_kernel")
def leaky_relu(call: Call) -> Frames:
    slope = call["negative_slope" if call.node.name == "leaky_relu" else "weight"]
    return call.builder.map("leaky_relu", call["self"], slope)


@_on_wide_types("elu", "celu")
def elu(call: Call) -> Frames:
    x, alpha, apply = call["self"], call["alpha"], call.builder.map
    inner, outer = call["input_scale"], call["scale"]
    if call.node.name == "celu":
        inner, outer = 1 / alpha, 1
    if inner == alpha == 1:
        y = apply("elu", x)
    else:
        below = apply("expm1", apply("multiply", apply("minimum", x, 0), inner))
        y = apply("multiply_add", below, alpha, apply("relu", x))
    return y if outer == 1 else apply("multiply", y, outer)


@_on_wide_types("gelu")
def gelu(call: Call) -> Frames:
    return call.builder.map("gelu" if call["approximate"] == "none" else "gelu_tanh", call["self"])


@_on_wide_types("softplus")
def softplus(call: Call) -> Frames:
    x, beta, apply = call["self"], call["beta"], call.builder.map
    # Past its default threshold, softplus is x itself to float32's precision.
    if beta == 1 and call["threshold"] >= 20 and call.dtype != torch.float64:
        return apply("softplus", x)
    scaled = apply("multiply", x, beta)
    smooth = apply("divide", apply("softplus", scaled), beta)
    return apply("select", apply("greater", scaled, call["threshold"]), x, smooth)


@_on_wide_types("glu")
def glu(call: Call) -> Frames | None:
    x, apply = call["self"], call.builder.map
    if call["dim"] % x.cells.dim() == x.axis:
        return None
    value, gate = (x.viewed(cells) for cells in x.cells.chunk(2, call["dim"]))
    return apply("multiply", apply("sigmoid", gate), value)
