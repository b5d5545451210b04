"""A graph of native steps, built by calling functions on `Value`s.

docs/file-format.md has each step's arguments. Sizes are integers or sympy expressions. Truth values
are held as float32 ones and zeros.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dilconv._runtime import private
from dilconv._runtime.library import native

Size = Any
_FOLDS = ("sum", "mean", "max", "min", "argmax", "argmin")


class UnsupportedError(Exception):
    """Says why an op has no native step."""


def require(holds: Any, reason: str) -> None:
    if not holds:
        raise UnsupportedError(reason)


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """The result of a step, or else an "input" or a "constant". Operators work on each element."""

    kind: str
    shape: Sequence[Size]
    dtype: torch.dtype
    inputs: Sequence[Any] = ()  # Values, None for an absent one, and in a map numbers too
    numbers: Sequence[int] = ()
    sizes: Sequence[Size] = ()
    reals: Sequence[float] = ()
    source: Any = None  # what stands behind an input or a constant: a node, or a tensor
    layer: str | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __add__(self, other: Any) -> "Value":
        return apply("add", self, other)

    def __sub__(self, other: Any) -> "Value":
        return apply("subtract", self, other)

    def __mul__(self, other: Any) -> "Value":
        return apply("multiply", self, other)

    def __truediv__(self, other: Any) -> "Value":
        return apply("divide", self, other)


def constant(tensor: Tensor) -> Value:
    return Value("constant", tuple(tensor.shape), tensor.dtype, source=tensor)


def count(start: Size, length: Size) -> Value:
    """So many integers, from `start` on."""
    return Value("count", (length,), torch.int64, sizes=(start, length))


def filled(number: Any, shape: Sequence[Size], dtype: torch.dtype = torch.float32) -> Value:
    """`number` may be a size too."""
    if isinstance(number, int | float):
        number = bool(number) if dtype == torch.bool else number
        with private.unset_fake_temporarily():
            tensor = torch.tensor(number, dtype=_held_as(dtype), device="cpu")
        return expand(constant(tensor), shape)
    require(dtype != torch.bool, "a size is taken as a truth value")
    return expand(convert(reshape(count(number, 1), ()), dtype), shape)


def _held_as(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.bool else dtype


def convert(x: Value, dtype: torch.dtype) -> Value:
    return x if x.dtype == dtype else Value("convert", x.shape, dtype, [x], [dtype_number(dtype)])


def dtype_number(dtype: torch.dtype) -> int:
    name = str(dtype).removeprefix("torch.")
    require(
        name in native.DTYPES and "16" not in name.replace("int16", ""), f"it has {name} values"
    )
    return native.DTYPES.index(name)


def apply(function: str, *operands: Any) -> Value:
    """One of csrc/core/functions.h's, with broadcasting. An operand is a Value, number or size."""
    inputs = [
        float(x) if isinstance(x, int | float)
        else convert(x, torch.float32) if isinstance(x, Value)
        else filled(x, ())
        for x in operands
    ]  # fmt: skip
    if not any(isinstance(x, Value) for x in inputs):
        inputs[0] = filled(inputs[0], ())
    shapes = [x.shape for x in inputs if isinstance(x, Value)]
    shape = [
        next((s[axis] for s in shapes if len(s) >= -axis and s[axis] != 1), 1)
        for axis in range(-max(map(len, shapes)), 0)
    ]
    return Value("map", tuple(shape), torch.float32, inputs, [native.FUNCTIONS.index(function)])


def fold(reduction: str, x: Value, axes: Sequence[int]) -> Value:
    """The axes stay, with size 1."""
    axes = [axis % x.rank for axis in axes]
    require(all(x.shape[axis] != 0 for axis in axes), "it reduces nothing")
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    numbers = _FOLDS.index(reduction), sum(1 << axis for axis in axes)
    return Value("fold", shape, torch.int64 if "arg" in reduction else x.dtype, [x], numbers)


def permute(x: Value, axes: Sequence[int]) -> Value:
    axes = [axis % x.rank for axis in axes]
    if axes == sorted(axes):
        return x
    return Value("permute", tuple(x.shape[axis] for axis in axes), x.dtype, [x], axes)


def _reshaped(kind: str, x: Value, shape: Sequence[Size]) -> Value:
    require(len(shape) <= native.MOST_RANK, f"it has more than {native.MOST_RANK} axes")
    return x if tuple(shape) == x.shape else Value(kind, tuple(shape), x.dtype, [x], sizes=shape)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    return _reshaped("reshape", x, shape)


def expand(x: Value, shape: Sequence[Size]) -> Value:
    return _reshaped("expand", x, shape)


def with_size(shape: Sequence[Size], axis: int, size: Size) -> tuple[Size, ...]:
    return tuple(size if each == axis % len(shape) else n for each, n in enumerate(shape))


def narrow(x: Value, axis: int, start: Size, length: Size, step: int = 1) -> Value:
    if length == x.shape[axis] and step == 1:
        return x
    shape = with_size(x.shape, axis, length)
    return Value("slice", shape, x.dtype, [x], (axis % x.rank, step), (start, length))


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    filled_parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(filled_parts) == 1:
        return filled_parts[0]
    shape = with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Value("concatenate", shape, parts[0].dtype, filled_parts, [axis % len(shape)])


def ancestors(results: Sequence[Value], is_known: Any = lambda _: False) -> list[Value]:
    """With the results, each after its inputs. The search ends at values that are known."""
    found: dict[Value, None] = {}
    pending = [(value, False) for value in reversed(results)]
    while pending:
        value, is_ready = pending.pop()
        if is_ready:
            found[value] = None
        elif value not in found and not is_known(value):
            pending.append((value, True))
            pending += [(x, False) for x in reversed(value.inputs) if isinstance(x, Value)]
    return list(found)
