"""Turns arguments as users spell them into plain integers."""

from operator import index
from typing import Any

from torch import Tensor

from dilconv._runtime.host import ArgumentError

# As in csrc/core/validation/checks.h. A larger integer may not even fit an op's schema.
SIZE_LIMIT = 1 << 48


def is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) > 0


def integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__") or is_sequence(value):
        raise TypeError(f"{name} takes integers, got {value!r}")
    return index(value)


def per_axis(name: str, value: Any, ndims: int) -> tuple[int, ...]:
    """An integer, or a sequence of 1 or `ndims` of them, as one integer per axis."""
    if type(value) is int:
        return (value,) * ndims
    if type(value) is not tuple and not is_sequence(value):
        return (integer(name, value),) * ndims
    values = tuple([item if type(item) is int else integer(name, item) for item in value])
    if len(values) == ndims:
        return values
    if len(values) != 1:
        raise ArgumentError(
            f"{name} needs one value, or one for each of {ndims} spatial axes, got {values}"
        )
    return values * ndims


def require_at_least(name: str, values: tuple[int, ...], least: int) -> None:
    if any(value < least for value in values):
        raise ArgumentError(f"{name} must be at least {least}, got {values}")


def require_below_limit(name: str, values: tuple[int, ...]) -> None:
    # Comparing a symbolic size would add a guard; the real kernel checks it later.
    for value in values:
        if isinstance(value, int) and value >= SIZE_LIMIT:
            raise ArgumentError(f"{name} would overflow: it must be below 2^48, got {values}")


def require_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}")
