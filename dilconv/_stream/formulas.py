"""Numbers that remember how they follow from the input's length, to stand for a signal's size."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

Known = dict["Formula", Tensor]


@dataclasses.dataclass(eq=False)
class Formula:
    """A function of a survey's point, that rises by `rate` on average and else repeats itself."""

    function: Callable[..., Any]
    operands: tuple[Formula | float, ...]  # without any, the function takes the points
    rate: Fraction
    period: int

    def at(self, points: Tensor, known: Known) -> Tensor:
        """In float64. `known` holds what has been worked out for these points."""
        if self not in known:
            operands = [
                x.at(points, known)
                if isinstance(x, Formula)
                else torch.tensor(x, dtype=points.dtype)
                for x in self.operands
            ]
            known[self] = self.function(*operands or [points]).double()
        return known[self]


def _on_integers(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: function(*(x.long() for x in operands))


COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
ROUNDINGS = {name: getattr(torch, name) for name in ("floor", "ceil", "trunc", "round")}
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv")},
    **{name: getattr(operator, name) for name in ("mod", "pow", "neg", "abs")},
    **{
        n: _on_integers(getattr(operator, f"__{n}__"))
        for n in ("and", "or", "xor", "rshift", "lshift")
    },
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    **ROUNDINGS,
    **COMPARISONS,
}


def _ratio(number: float) -> Fraction:
    return Fraction(number).limit_denominator(1 << 32) if math.isfinite(number) else Fraction(0)


def combined(name: str, *operands: Formula | float) -> Formula:
    """A comparison keeps the rate at which its sides part. What is not linear has a rate of 0."""
    first, last = operands[0], operands[-1]
    rate, other = (x.rate if isinstance(x, Formula) else Fraction(0) for x in (first, last))
    period = math.lcm(*(x.period for x in operands if isinstance(x, Formula)))
    number = next((_ratio(x) for x in operands if not isinstance(x, Formula)), Fraction(0))
    divisor = Fraction(0) if isinstance(last, Formula) else number
    if name in ("rshift", "lshift", "and") and 0 <= number < 1 << 62:
        bits = int(number).bit_length() if name == "and" else min(int(divisor), 62)
        divisor = Fraction(2) ** (-bits if name == "lshift" else bits)
        rate += other if name == "and" else 0
    if name == "add" or name == "sub" or name in COMPARISONS:
        rate += other if name == "add" else -other
    elif name in ("mul", "neg"):
        rate = -rate if name == "neg" else (rate + other) * number
    elif name in ("truediv", "floordiv", "mod", "rshift", "lshift", "and"):
        rate = rate / divisor if divisor else Fraction(0)
    elif name in ("minimum", "maximum", "abs"):
        rate = abs(rate) if name == "abs" else (min if name == "minimum" else max)(rate, other)
    elif name not in ROUNDINGS:
        rate = Fraction(0)
    if name in (*ROUNDINGS, "floordiv", "mod", "rshift", "and"):
        period = math.lcm(period, rate.denominator)
    return Formula(
        FUNCTIONS[name], operands, Fraction(0) if name in ("mod", "and") else rate, period
    )


class Listener:
    """Is told what Python does with a Free number."""

    def decide(self, condition: Formula, outcome: bool) -> bool:
        raise NotImplementedError

    def escape(self, number: Free, way: str) -> None:
        """It becomes a plain number, by the special method of this name."""
        raise NotImplementedError


_UFUNCS = {"subtract": "sub", "multiply": "mul", "divide": "truediv", "floor_divide": "floordiv"}
_UFUNCS |= {"remainder": "mod", "rint": "round", "negative": "neg", "absolute": "abs"}
_UFUNCS |= {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"}
_UFUNCS |= {"equal": "eq", "not_equal": "ne"}


class Free:
    """Its subclasses are torch's symbolic numbers too, since torch takes those for any number."""

    def __init__(self, value: Any, formula: Formula, listener: Listener) -> None:
        self.value, self.formula, self.listener = value, formula, listener

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that isinstance() takes it for what it stands for
        return type(self.value)

    def apply(self, name: str, function: Callable[..., Any], *operands: Any) -> Any:
        """`function` computes the plain result, and FUNCTIONS[name] does the same on tensors."""
        values = [plain(x) for x in operands]
        if any(
            isinstance(x, Tensor | complex) or not hasattr(x, "__float__") for x in values
        ) or any(getattr(x, "ndim", 0) for x in values):
            return NotImplemented
        value = function(*values)
        formula = combined(
            name, *(x.formula if isinstance(x, Free) else float(x) for x in operands)
        )
        if name in COMPARISONS:
            return self.listener.decide(formula, bool(value))
        return free(value, formula, self.listener)

    def _escaped(self, way: str) -> Any:
        self.listener.escape(self, way)
        return self.value

    def __bool__(self) -> bool:
        return self.apply("ne", operator.ne, self, 0)

    def __int__(self) -> int:
        return int(self._escaped("int"))

    def __float__(self) -> float:
        return float(self._escaped("float"))

    def __hash__(self) -> int:
        raise TypeError("a length is looked up in a set, a dict or a cache")

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __pos__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return self.apply("round", round, self)
        return round(self * 10**digits) / 10**digits  # type: ignore[operator]

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other  # type: ignore[operator]

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def is_integer(self) -> bool:
        return self % 1 == 0  # type: ignore[operator]

    def item(self) -> Any:
        return free(self.value.item(), self.formula, self.listener)

    def astype(self, dtype: Any) -> Any:
        value = self.value.astype(getattr(dtype, "original", dtype))
        formula = combined("trunc", self.formula) if hasattr(value, "__index__") else self.formula
        return free(value, formula, self.listener)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        import numpy  # which is what called this

        return numpy.array(self._escaped("array"), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        name = _UFUNCS.get(ufunc.__name__, ufunc.__name__)
        if method == "__call__" and not keywords and name in FUNCTIONS:
            result = self.apply(name, ufunc, *operands)
            if result is not NotImplemented:
                return result
        result = getattr(ufunc, method)(*map(plain, operands), **keywords)
        self._escaped("array" if getattr(result, "ndim", 0) else "ufunc")
        return result


def _add_operators() -> None:
    def method(name: str, function: Callable[..., Any], order: int) -> Callable[..., Any]:
        return lambda *operands: operands[0].apply(name, function, *operands[::order])

    for name in FUNCTIONS.keys() - {"minimum", "maximum", "round"}:
        function = getattr(math, name) if name in ROUNDINGS else getattr(operator, f"__{name}__")
        setattr(Free, f"__{name}__", method(name, function, 1))
        if name not in (*COMPARISONS, *ROUNDINGS, "neg", "abs"):
            setattr(Free, f"__r{name}__", method(name, function, -1))


_add_operators()


class _FreeInteger(Free, torch.SymInt):  # type: ignore[misc]
    def __index__(self) -> int:
        return operator.index(self._escaped("index"))


class _FreeReal(Free, torch.SymFloat):  # type: ignore[misc]
    pass


def free(value: Any, formula: Formula, listener: Listener) -> Free:
    return (_FreeInteger if hasattr(value, "__index__") else _FreeReal)(value, formula, listener)


def plain(value: Any) -> Any:
    return value.value if isinstance(value, Free) else value
