"""Functions of each element."""

import math
from collections.abc import Callable

import torch

from dilconv._stream.builder import Frames
from dilconv._stream.call import Call, rule
from dilconv._stream.steps import Function as F

_UNARY = (
    "abs",
    "sqrt",
    "exp",
    "log",
    "log1p",
    "sin",
    "cos",
    "tanh",
    "sigmoid",
    "silu",
    "hardswish",
)
_BINARY = {
    "add": F.ADD,
    "sub": F.SUBTRACT,
    "rsub": F.SUBTRACT_FROM,
    "mul": F.MULTIPLY,
    "div": F.DIVIDE,
    "maximum": F.MAXIMUM,
    "minimum": F.MINIMUM,
}


def _on_floats(*names: str) -> Callable[[Callable[[Call], Frames | None]], object]:
    def register(function: Callable[[Call], Frames | None]) -> object:
        return rule(*names)(lambda call: function(call) if call.dtype.is_floating_point else None)

    return register


@rule("_to_copy")
def convert(call: Call) -> Frames | None:
    """Every signal is held in the stream's one floating type, so only a narrowing does anything."""
    before, after = call.node.arguments["self"].dtype, call.dtype
    if before.is_floating_point:
        widens = after.is_floating_point and after.itemsize > before.itemsize
    else:
        widens = after in (torch.int64, torch.float32, torch.float64)
    return call["self"] if widens else None


@_on_floats(*_UNARY)
def unary(call: Call) -> Frames:
    return call.builder.map(F[call.node.name.upper()], call["self"])


@rule(*_BINARY)
def binary(call: Call) -> Frames | None:
    if call["rounding_mode"] or not (call.dtype.is_floating_point or call.dtype == torch.int64):
        return None
    builder, name, alpha = call.builder, call.node.name, call["alpha"]
    operands = [call["self"], call["other"]]
    if alpha not in (None, 1):
        x = operands[name != "rsub"]
        operands[name != "rsub"] = (
            builder.map(F.MULTIPLY, x, alpha)
            if isinstance(x, Frames)
            else builder.derive(lambda fixed: fixed * alpha, x)
        )
    return builder.map(_BINARY[name], *operands)


@_on_floats("neg")
def negate(call: Call) -> Frames:
    return call.builder.map(F.MULTIPLY, call["self"], -1)


@_on_floats("reciprocal", "rsqrt")
def reciprocal(call: Call) -> Frames:
    x = call["self"]
    x = call.builder.map(F.SQRT, x) if call.node.name == "rsqrt" else x
    return call.builder.map(F.DIVIDE_INTO, x, 1)


@_on_floats("pow")
def power(call: Call) -> Frames:
    x, exponent, builder = call["self"], call["exponent"], call.builder
    if isinstance(exponent, int | float) and exponent in (0.5, 2, 3):
        y = builder.map(F.SQRT if exponent == 0.5 else F.SQUARE, x)
        return builder.map(F.MULTIPLY, y, x) if exponent == 3 else y
    return builder.map(F.POWER, x, exponent)


@_on_floats("relu")
def relu(call: Call) -> Frames:
    return call.builder.map(F.MAXIMUM, call["self"], 0)


@_on_floats("clamp", "clamp_min", "clamp_max", "hardtanh")
def clamp(call: Call) -> Frames | None:
    x, suffix = call["self"], "_val" if call.node.name == "hardtanh" else ""
    if not isinstance(x, Frames):
        return None
    for function, bound in (F.MAXIMUM, call["min" + suffix]), (F.MINIMUM, call["max" + suffix]):
        x = x if bound is None else call.builder.map(function, x, bound)
    return x


@_on_floats("leaky_relu", "_prelu_kernel")
def leaky_relu(call: Call) -> Frames:
    slope = call["negative_slope" if call.node.name == "leaky_relu" else "weight"]
    return call.builder.map(F.LEAKY_RELU, call["self"], slope)


@_on_floats("elu")
def elu(call: Call) -> Frames | None:
    if call["input_scale"] != 1:
        return None
    y = call.builder.map(F.ELU, call["self"], call["alpha"])
    return y if call["scale"] == 1 else call.builder.map(F.MULTIPLY, y, call["scale"])


@_on_floats("gelu")
def gelu(call: Call) -> Frames:
    x, apply = call["self"], call.builder.map
    if call["approximate"] == "none":
        return apply(F.GELU, x)
    scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(z)) / 2 is sigmoid(2 * z)
    factor = apply(F.ADD, apply(F.MULTIPLY, apply(F.SQUARE, x), 0.044715 * scale), scale)
    return apply(F.MULTIPLY, apply(F.SIGMOID, apply(F.MULTIPLY, factor, x)), x)


@_on_floats("softplus", "mish")
def softplus(call: Call) -> Frames | None:
    x, apply = call["self"], call.builder.map
    # Past its default threshold, softplus is x itself to float32's precision.
    if call.node.name == "softplus" and (
        call["beta"] != 1 or call["threshold"] < 20 or call.dtype == torch.float64
    ):
        return None
    tail = apply(F.LOG1P, apply(F.EXP, apply(F.MULTIPLY, apply(F.ABS, x), -1)))
    y = apply(F.ADD, tail, apply(F.MAXIMUM, x, 0))
    return y if call.node.name == "softplus" else apply(F.MULTIPLY, apply(F.TANH, y), x)


@_on_floats("glu")
def glu(call: Call) -> Frames | None:
    x, apply = call["self"], call.builder.map
    if call["dim"] % x.cells.dim() == x.axis:
        return None
    value, gate = (x.viewed(cells) for cells in x.cells.chunk(2, call["dim"]))
    return apply(F.MULTIPLY, apply(F.SIGMOID, gate), value)
