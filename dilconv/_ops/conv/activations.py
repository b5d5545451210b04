"""The activations and their derivatives, in torch ops."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dilconv._ops.arguments import ArgumentError

_aten = torch.ops.aten

# Each takes the argument and the negative slope.
FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "none": lambda x, _: x,
    "relu": lambda x, _: F.relu(x),
    "relu6": lambda x, _: F.relu6(x),
    "leaky_relu": F.leaky_relu,
    "elu": lambda x, _: F.elu(x),
    "gelu": lambda x, _: F.gelu(x),
    "silu": lambda x, _: F.silu(x),
    "hardswish": lambda x, _: F.hardswish(x),
    "sigmoid": lambda x, _: torch.sigmoid(x),
    "tanh": lambda x, _: torch.tanh(x),
}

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
    if not isinstance(name, str) or name.lower() not in FUNCTIONS:
        raise ArgumentError(f"activation must be one of {', '.join(FUNCTIONS)}, got {activation!r}")
    return name.lower()
