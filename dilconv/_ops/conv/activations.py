"""The activations and their derivatives, in torch ops."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dilconv._ops.arguments import ArgumentError

_aten = torch.ops.aten

# csrc/core/functions.h's, by name. The first ones are those that the fused op takes.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": lambda x, b: x.where(x > 0, x * b) if torch.is_tensor(b) else F.leaky_relu(x, b),
    "elu": F.elu,
    "gelu": F.gelu,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "hardsigmoid": F.hardsigmoid,
    "mish": F.mish,
    "softplus": F.softplus,
    "snake": lambda x, b, c: x + c * (b * x).sin().square(),
}
PUBLIC = tuple(FUNCTIONS)[:10]


def apply(activation: str, x: Tensor, slope: Any, gain: Any = None) -> Tensor:
    operands = {"leaky_relu": (slope,), "snake": (slope, gain)}.get(activation, ())
    return FUNCTIONS[activation](x, *operands)


# Each takes the gradient, the saved tensor (see `needs_argument`) and the negative slope.
GRADIENTS: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "relu": lambda g, y, _: _aten.threshold_backward(g, y, 0),
    "relu6": lambda g, y, _: _aten.hardtanh_backward(g, y, 0, 6),
    "leaky_relu": lambda g, x, slope: _aten.leaky_relu_backward(g, x, slope, False),
    "elu": lambda g, y, _: _aten.elu_backward(g, 1, 1, 1, True, y),
    "gelu": lambda g, x, _: _aten.gelu_backward(g, x),
    "silu": lambda g, x, _: _aten.silu_backward(g, x),
    "hardswish": lambda g, x, _: _aten.hardswish_backward(g, x),
    "sigmoid": lambda g, y, _: _aten.sigmoid_backward(g, y),
    "tanh": lambda g, y, _: _aten.tanh_backward(g, y),
}


def _silu_curvature(x: Tensor) -> Tensor:
    gate = torch.sigmoid(x)
    return gate * (1 - gate) * (2 + x * (1 - 2 * gate))


# How the activation's slope changes with the saved tensor, for those that are not piecewise linear.
CURVATURES: dict[str, Callable[[Tensor], Tensor]] = {
    "elu": lambda y: (y <= 0).to(y.dtype),
    "gelu": lambda x: torch.exp(-x * x / 2) * (2 - x * x) / math.sqrt(2 * math.pi),
    "silu": _silu_curvature,
    "hardswish": lambda x: (x.abs() < 3).to(x.dtype) / 3,
    "sigmoid": lambda y: 1 - 2 * y,
    "tanh": lambda y: -2 * y,
}


def needs_argument(activation: str, negative_slope: float) -> bool:
    """Whether the activation's value fails to determine its derivative."""
    if activation == "leaky_relu":
        return negative_slope < 0
    return activation in ("gelu", "silu", "hardswish")


def parse(activation: Any) -> str:
    name = "none" if activation is None else activation
    if not isinstance(name, str) or name.lower() not in PUBLIC:
        raise ArgumentError(f"activation must be one of {', '.join(PUBLIC)}, got {activation!r}")
    return name.lower()
