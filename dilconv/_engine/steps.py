"""A graph of native steps, built by calling functions on `Value`s.

docs/file-format.md has each step's arguments. Sizes are integers or sympy expressions. Truth values
are held as float32 ones and zeros. Half types are computed in float32, and rounded where stored.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dilconv._runtime import private
from dilconv._runtime.library import native

Size = Any
_FOLDS = ("sum", "mean", "max", "min", "argmax", "argmin")
VIEWS = ("permute", "slice", "reshape", "expand", "unfold")
HALVES = (torch.bfloat16, torch.float16)
IDENTITY = native.FUNCTIONS.index("none")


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
    is_rounded: bool = False  # a map of a half type whose readers must get it as it is stored
    bound: float = math.inf  # of an integer's magnitude, where it is known
    serial: int = dataclasses.field(default_factory=itertools.count().__next__)

    @property
    def tensors(self) -> list["Value"]:
        return [x for x in self.inputs if isinstance(x, Value)]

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
    is_known = isinstance(start, int) and isinstance(length, int)
    bound = abs(start) + length if is_known else math.inf
    return Value("count", (length,), torch.int64, sizes=(start, length), bound=bound)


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
    if x.dtype == dtype:
        return x
    if not (x.dtype in HALVES or dtype in HALVES):
        return Value("convert", x.shape, dtype, [x], [dtype_number(dtype)])
    require(x.dtype != torch.float64, "it has float64 values")
    mapped = Value("map", x.shape, dtype if dtype in HALVES else torch.float32, [_operand(x)])
    mapped.numbers = [IDENTITY]
    return convert(mapped, dtype)


def dtype_number(dtype: torch.dtype) -> int:
    name = str(dtype).removeprefix("torch.")
    require(name in native.DTYPES, f"it has {name} values")
    return native.DTYPES.index(name)


def _operand(x: Any) -> Any:
    if isinstance(x, Value):
        return x if x.dtype in HALVES else convert(x, torch.float32)
    return float(x) if isinstance(x, int | float) else filled(x, ())


def _broadcast(inputs: Sequence[Any]) -> tuple[Size, ...]:
    shapes = [x.shape for x in inputs if isinstance(x, Value)]
    return tuple(
        next((s[axis] for s in shapes if len(s) >= -axis and s[axis] != 1), 1)
        for axis in range(-max(map(len, shapes)), 0)
    )


def apply(function: str, *operands: Any) -> Value:
    """One of csrc/core/functions.h's, with broadcasting. An operand is a Value, number or size."""
    inputs = [*map(_operand, operands)]
    if not any(isinstance(x, Value) for x in inputs):
        inputs[0] = filled(inputs[0], ())
    small = [x.inputs[0] if getattr(x, "kind", "") == "expand" else x for x in inputs]
    numbers = [native.FUNCTIONS.index(function)]
    return expand(
        Value("map", _broadcast(small), torch.float32, small, numbers), _broadcast(inputs)
    )


def fold(reduction: str, x: Value, axes: Sequence[int]) -> Value:
    """The axes stay, with size 1."""
    require(x.rank, "it reduces a number")
    axes = [axis % x.rank for axis in axes]
    require(all(x.shape[axis] != 0 for axis in axes), "it reduces nothing")
    if x.kind == "permute":  # which would keep it apart from the map before
        return permute(fold(reduction, x.inputs[0], [x.numbers[a] for a in axes]), x.numbers)
    is_stack = x.kind == "concatenate" and len(x.inputs) == x.shape[x.numbers[0]]
    if is_stack and reduction == "sum" and axes == list(x.numbers):
        return sum(x.inputs[1:], x.inputs[0])
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    numbers = _FOLDS.index(reduction), sum(1 << axis for axis in axes)
    source = x if reduction in ("sum", "mean") else convert(x, torch.float32)
    dtype = torch.int64 if "arg" in reduction else torch.float32
    places = math.prod(x.shape[axis] for axis in axes)
    bound = places if "arg" in reduction and isinstance(places, int) else math.inf
    return Value("fold", shape, dtype, [source], numbers, bound=bound)


def bound_of(x: Any) -> float:
    """No magnitude in an integer Value or number is larger."""
    if not isinstance(x, Value):
        return abs(x) if isinstance(x, int | float) else math.inf
    if x.kind in VIEWS:
        return bound_of(x.inputs[0])
    return x.bound if x.dtype.is_floating_point else min(x.bound, 256**x.dtype.itemsize)


def is_sum(value: Value) -> bool:
    """Or a mean."""
    return value.kind == "fold" and _FOLDS[value.numbers[0]] in ("sum", "mean")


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
    """With the results, in the order of their making. The search ends at values that are known."""
    found: set[Value] = set()
    pending = list(results)
    while pending:
        value = pending.pop()
        if value not in found and not is_known(value):
            found.add(value)
            pending += value.tensors
    return sorted(found, key=lambda value: value.serial)
