"""XLA's ReduceWindow, and scans."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dilconv._ops import route
from dilconv._ops.arguments import ArgumentError, is_sequence, require_tensor
from dilconv._ops.dispatch import call, overridable, validate
from dilconv._ops.layout import format_of
from dilconv._ops.window import composed, ops, scans, vendor
from dilconv._ops.window.geometry import bounded_integer, window_axes
from dilconv._runtime.library import native

Reducer = str | Callable[[Tensor, Tensor], Tensor]

_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "sum": (torch.add, operator.add),
    "prod": (torch.mul, torch.multiply, operator.mul),
    "max": (torch.maximum, torch.max),
    "min": (torch.minimum, torch.min),
    "and": (torch.bitwise_and, operator.and_),
    "or": (torch.bitwise_or, operator.or_),
}
_DTYPES = {name: [getattr(torch, d) for d in native.reducer_dtypes(name)] for name in _FUNCTIONS}
# On integers these differ from the bitwise reducers.
_BOOLEAN_FUNCTIONS = {"and": (torch.logical_and,), "or": (torch.logical_or,)}


def _native_name(reducer: Reducer, dtype: torch.dtype) -> str | None:
    """None for a callable that has to be composed."""
    if isinstance(reducer, str):
        return reducer.lower()
    if not callable(reducer):
        raise TypeError(f"reducer must be a name or a function of two tensors, got {reducer!r}")
    for name, functions in _FUNCTIONS.items():
        for function in functions + (
            _BOOLEAN_FUNCTIONS.get(name, ()) if dtype == torch.bool else ()
        ):
            if reducer is function and dtype in _DTYPES[name]:
                return name
    return None


def _holds(dtype: torch.dtype, value: Any) -> bool:
    if dtype.is_complex:
        return _holds(dtype.to_real(), value.real) and _holds(dtype.to_real(), value.imag)
    if isinstance(value, complex):
        return False
    if dtype.is_floating_point:
        return abs(value) == math.inf or not abs(value) > torch.finfo(dtype).max
    if dtype == torch.bool:
        return value in (0, 1)
    return torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value == int(value)


def _initial_value(init: Any, operand: Tensor) -> Tensor:
    dtype = operand.dtype
    inexact = dtype.is_floating_point or dtype.is_complex
    if getattr(init, "ndim", 0) > 0:
        raise ArgumentError(f"init must have 0 axes, got {init.ndim}: shape {tuple(init.shape)}")
    if isinstance(init, Tensor) and (
        init.dtype == dtype or (inexact and (dtype.is_complex or not init.is_complex()))
    ):
        return init.to(operand.device, dtype)
    if not isinstance(init, (int, float)) and hasattr(init, "item"):
        init = init.item()
    if not isinstance(init, (int, float, complex)):
        raise TypeError(f"init must be a number or a 0-d tensor, got {init!r}")
    if not _holds(dtype, init):
        limits: Any = None
        if dtype != torch.bool:
            limits = torch.finfo(dtype) if inexact else torch.iinfo(dtype)
        raise ArgumentError(
            f"init is {init}, which {str(dtype).removeprefix('torch.')} cannot hold: it takes "
            f"{'values' if inexact else 'integers'} from {limits.min if limits else 0} to "
            f"{limits.max if limits else 1}"
        )
    value = init * 1.0 if inexact else int(init.real)
    return torch.full((), value, dtype=dtype, device=operand.device)


def _entries(name: str, values: Any, rank: int) -> Sequence[Any]:
    if not is_sequence(values):
        raise TypeError(
            f"{name} needs one entry for each of the operand's {rank} axes, got {values!r}"
        )
    if len(values) != rank:
        raise ArgumentError(
            f"{name} has {len(values)} entries, but the operand has {rank} axes: got {values!r}"
        )
    return values


def _is_absent(values: Any) -> bool:
    return values is None or (is_sequence(values) and len(values) == 0)


def _factors(name: str, values: Any, rank: int) -> list[int]:
    if _is_absent(values):
        return [1] * rank
    return [bounded_integer(name, value) for value in _entries(name, values, rank)]


def _padding(padding: Any, rank: int) -> tuple[list[int], bool]:
    """The amounts, (lo, hi) for each axis in turn, and whether it is "same"."""
    if isinstance(padding, str):
        if padding.lower() not in ("same", "valid"):
            raise ArgumentError(f'padding must be "same", "valid" or pairs, got {padding!r}')
        return [0] * (2 * rank), padding.lower() == "same"
    if _is_absent(padding):
        return [0] * (2 * rank), False
    amounts = []
    for entry in _entries("padding", padding, rank):
        pair = entry if is_sequence(entry) else (entry, entry)
        if len(pair) != 2:
            raise ArgumentError(f"padding needs 2 values per axis, got {len(pair)} in {entry!r}")
        amounts += [bounded_integer("padding", amount) for amount in pair]
    return amounts, False


@overridable
def reduce_window(
    operand: Tensor,
    init: complex | Tensor,
    reducer: Reducer,
    window_dimensions: Sequence[int] | None,
    window_strides: Sequence[int] | None = None,
    base_dilations: Sequence[int] | None = None,
    window_dilations: Sequence[int] | None = None,
    padding: str | Sequence[Sequence[int] | int] | None = None,
) -> Tensor:
    """Folds the real elements of each window into `init`, skipping holes and padding.

    `reducer` is "sum", "prod", "max", "min", "and", "or", or any associative elementwise function
    of two tensors. Each list has one entry per axis of `operand`, and defaults to ones. `padding`
    is "same", "valid" or a `(lo, hi)` pair per axis, where negative values crop.
    """
    require_tensor("operand", operand)
    rank, name = operand.dim(), _native_name(reducer, operand.dtype)
    window: Any = (
        _factors("window_dimensions", window_dimensions, rank),
        _factors("window_strides", window_strides, rank),
        _factors("base_dilations", base_dilations, rank),
        _factors("window_dilations", window_dilations, rank),
        *_padding(padding, rank),
    )
    start = _initial_value(init, operand)
    if name is not None:
        return call(ops.reduce_window, operand, start, name, *window)
    assert callable(reducer)
    stand_in = torch.empty(operand.shape, device="meta")  # any dtype may be composed
    validate(ops.reduce_window, stand_in, stand_in.new_empty(()), "sum", *window)
    return composed.reduce_values(operand, start, window_axes(operand.shape, *window), reducer)


def _scan(reducer: str, input: Tensor, dim: int, exclusive: bool, reverse: bool) -> Tensor:
    require_tensor("input", input)
    dim = bounded_integer("dim", dim)
    args = input, dim, reducer, bool(exclusive), bool(reverse)
    if route.of(input, False) is route.STOCK and input.numel() > 0:
        validate(scans.scan, *args)
        return vendor.scan(*args).contiguous(memory_format=format_of(input))
    return call(scans.scan, *args)


@overridable
def cumsum(input: Tensor, dim: int, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running sums in the input's dtype, without each own element if `exclusive`."""
    return _scan("sum", input, dim, exclusive, reverse)


@overridable
def cumprod(input: Tensor, dim: int, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running products in the input's dtype, without each own element if `exclusive`."""
    return _scan("prod", input, dim, exclusive, reverse)
